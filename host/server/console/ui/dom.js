// Builds and updates elements. A string only ever becomes a text node or an attribute's value,
// so nothing that a session says can become markup.

/**
 * An element. `key` names it for `patch`, and `style` is an object of properties. An attribute or
 * child that is null or false is left out.
 */
export function h(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [attribute, value] of Object.entries(attributes ?? {})) {
    if (attribute === "key" || attribute.startsWith("on")) element[attribute] = value;
    else if (attribute === "style") Object.assign(element.style, value);
    else if (value === true) element.setAttribute(attribute, "");
    else if (value != null && value !== false) element.setAttribute(attribute, value);
  }
  element.append(...nodes(children));
  return element;
}

/**
 * Update `parent` to hold `children`. Nodes are reused, so that focus and selection stay. An element
 * that has `patchFrom(fresh)` updates itself.
 */
export function patch(parent, ...children) {
  const focused = document.activeElement;
  patchChildren(parent, nodes(children));
  if (focused !== document.activeElement && focused?.isConnected) {
    focused.focus({ preventScroll: true }); // moving an element blurs it
  }
}

/** A click handler that passes over the rest of a double click, which was aimed at what is gone. */
export const singleClick = (act) => (event) => void (event.detail < 2 && act(event));

const TYPING_MS = 200;
const PAINT_GAP = 40;

/** An input handler that calls `act` once the typing pauses. */
export function afterTyping(act) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(act, TYPING_MS);
  };
}

/** Returns a throttled `paint`, which leaves time for input however often it is called. */
export function batched(paint) {
  let wanted = false;
  let notBefore = 0;
  const run = () => {
    const start = performance.now();
    wanted = false;
    paint();
    const end = performance.now();
    notBefore = end + Math.max(PAINT_GAP, 4 * (end - start));
  };
  return () => {
    if (wanted) return;
    wanted = true;
    setTimeout(() => requestAnimationFrame(run), notBefore - performance.now());
  };
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

function byKey(siblings) {
  const found = new Map();
  const counts = new Map();
  for (const node of siblings) {
    const kind = `${node.nodeName} ${node.className} ${node.key}`;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    found.set(`${counts.get(kind)} ${kind}`, node);
  }
  return found;
}

function patchChildren(parent, children) {
  const present = byKey(parent.childNodes);
  const wanted = byKey(children);
  for (const [key, node] of present) if (!wanted.has(key)) node.remove();
  let place = parent.firstChild;
  for (const [key, fresh] of wanted) {
    const node = present.get(key) ?? fresh;
    if (node !== fresh) patchNode(node, fresh);
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
  }
}

function patchNode(node, fresh) {
  if (node instanceof Text) {
    if (node.data === fresh.data) return;
    if (fresh.data.startsWith(node.data)) node.appendData(fresh.data.slice(node.length));
    else node.data = fresh.data;
    return;
  }
  if (node.patchFrom) return node.patchFrom(fresh);
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const name of fresh.getAttributeNames()) {
    const value = fresh.getAttribute(name);
    if (name === "open" || node.getAttribute(name) === value) continue;
    if (name === "style")
      node.style.cssText = value; // the page's policy forbids the attribute
    else node.setAttribute(name, value);
  }
  node.onclick = fresh.onclick;
  patchChildren(node, [...fresh.childNodes]);
}

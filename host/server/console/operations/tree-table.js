// The supervision tree as a table whose branches fold.

import { h } from "../ui/dom.js";
import { whole } from "../ui/format.js";
import { badge, sessionLink } from "../ui/widgets.js";

const MOST_CHILDREN = 100;
const HIDDEN = /^([^$]+\$\$:)?\$\$/; // a ledger or shared memory, which has no page
const COLUMNS = ["Actor", "Kind", "State", "Restarts", "Mailbox"];

/** `folded` is a set that the caller keeps, and `stuck` says the state of sessions by their id. */
export function treeTable(root, { folded, stuck, repaint }) {
  function rows(node, above) {
    const path = [...above, node.name];
    const key = JSON.stringify(path);
    const children = node.children ?? [];
    const open = !folded.has(key);
    const unlisted = children.length - MOST_CHILDREN;
    const isSession = node.kind === "SessionActor" && !HIDDEN.test(node.name);
    const onclick = () => {
      if (!folded.delete(key)) folded.add(key);
      repaint();
    };
    const name = children.length
      ? h("button.fold", { "aria-expanded": String(open), onclick }, node.name)
      : h("span.leaf", null, isSession ? sessionLink(node.name) : node.name);
    const indents = above.map(() => h("span.indent"));
    const state = node.running ? badge("Running", "good") : badge("Down", "bad");
    return [
      h(
        "tr",
        { key },
        h("th", { scope: "row" }, h("div", null, indents, name)),
        h("td.faint", null, node.kind, unlisted > 0 && ` (${whole(unlisted)} children not shown)`),
        h(
          "td",
          null,
          isSession && stuck.has(node.name) ? badge(stuck.get(node.name), "bad") : state,
        ),
        amount(node.restarts),
        amount(node.mailbox),
      ),
      open && children.slice(0, MOST_CHILDREN).map((child) => rows(child, path)),
    ];
  }

  const names = COLUMNS.map((name) => h("th", { scope: "col" }, name));
  return h(
    "table.tree",
    null,
    h("thead", null, h("tr", null, names)),
    h("tbody", null, rows(root, [])),
  );
}

const amount = (number) => h(number ? "td.some" : "td.faint", null, whole(number));

/** The node of the sessions already counts all of them, listed or not. */
export function total(node, field) {
  const children = node.kind === "Activations" ? [] : (node.children ?? []);
  return children.reduce((sum, child) => sum + total(child, field), node[field]);
}

/** The failures of a runtime and of its shards, latest first. Each has its `host`. */
export function failuresIn(root) {
  return [root, ...root.children]
    .flatMap((node) => node.failures.map((failure) => ({ ...failure, host: node.name })))
    .sort((a, b) => new Date(b.at) - new Date(a.at));
}

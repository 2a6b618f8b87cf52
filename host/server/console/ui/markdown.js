// Markdown as elements. markdown-it only parses: its tokens become nodes through `h`, so no HTML
// is ever made from a model's text, and nothing that the text names is fetched.

import MarkdownIt from "../vendor/markdown-it.js";
import { h, patch } from "./dom.js";

const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
const OPEN_BLOCKS = 2; // more text can change the last block, or join it to the one before

const parser = new MarkdownIt({ html: false, breaks: true, linkify: true });
parser.disable("entity"); // like the rest of HTML, it stays text
parser.validateLink = (url) => SAFE_LINK.test(url);
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // setup.py is not a web site

/** `text`, rendered. While it is `growing`, a patch parses only its last blocks again. */
export function markdown(text, growing = false) {
  return Object.assign(h("mark-down.text"), { wanted: { text, growing } });
}

class Markdown extends HTMLElement {
  #text = null;
  #finished = ""; // the start of the text, whose blocks no longer change
  #open = h("div");

  connectedCallback() {
    this.patchFrom(this);
  }

  patchFrom({ wanted }) {
    this.wanted = wanted;
    if (wanted.text === this.#text) return;
    this.#text = wanted.text;
    const text = wanted.text.replace(/\r\n?/g, "\n");
    if (!this.#open.parentNode || !text.startsWith(this.#finished)) {
      this.#finished = "";
      this.replaceChildren(this.#open);
    }
    const rest = text.slice(this.#finished.length);
    const tokens = parser.parse(rest, {});
    const firstOpen = tokens.filter(({ level, map }) => level === 0 && map).at(-OPEN_BLOCKS);
    const done = wanted.growing && firstOpen ? tokens.splice(0, tokens.indexOf(firstOpen)) : [];
    if (done.length) {
      this.#finished += `${rest.split("\n", firstOpen.map[0]).join("\n")}\n`;
      this.#open.before(h("div", null, elements(done)));
    }
    patch(this.#open, elements(tokens));
  }
}
customElements.define("mark-down", Markdown);

/** The nodes for a flat list of tokens, in which `nesting` opens and closes elements. */
function elements(tokens) {
  const open = [{ children: [] }];
  for (const token of tokens) {
    if (token.hidden) continue; // the paragraphs of a tight list
    if (token.nesting > 0) open.push({ token, children: [] });
    else {
      const node = token.nesting < 0 ? container(open.pop()) : leaf(token);
      open.at(-1).children.push(node);
    }
  }
  return open[0].children;
}

function container({ token, children }) {
  const { tag } = token;
  if (tag === "a") return link(token.attrGet("href"), children);
  if (tag === "table") return h("div.wide", { tabindex: 0 }, h(tag, null, children));
  const align = token.attrGet("style")?.replace("text-align:", "");
  return h(tag, { start: token.attrGet("start"), "data-align": align }, children);
}

function leaf(token) {
  const { type, content } = token;
  if (type === "inline") return elements(token.children);
  if (type === "code_inline") return h("code", null, content);
  if (type === "fence" || type === "code_block")
    return h("pre.wide", { tabindex: 0 }, h("code", null, content));
  if (type === "image") return link(token.attrGet("src"), `Image: ${content || "no description"}`);
  return token.tag ? h(token.tag) : content;
}

function link(href, children) {
  if (!SAFE_LINK.test(href)) return children;
  return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
}

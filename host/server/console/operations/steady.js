// Keeps rows in their places while someone points at one, or has the keyboard's focus in one.

import { h } from "../ui/dom.js";
import { whole } from "../ui/format.js";

/** Whether the pointer or the keyboard's focus is in one of the `rows` (a selector) of `root`. */
export function isAimedAt(root, rows) {
  return root.querySelector(`${rows}:hover, ${rows} :focus-visible`) !== null;
}

/** Call `repaint` whenever the pointer or the focus may have left the rows of `root`. */
export function onAimChange(root, rows, repaint) {
  let wasAimed = false;
  const check = () => {
    const isAimed = isAimedAt(root, rows);
    if (wasAimed && !isAimed) repaint();
    wasAimed = isAimed;
  };
  for (const type of ["pointerover", "pointerleave", "focusin", "focusout"]) {
    root.addEventListener(type, () => setTimeout(check)); // by then the next element has the focus
  }
}

/** Says how many rows are not shown yet. */
export function withheldNote(count) {
  const title = "They appear when the pointer and the focus leave the rows";
  return count > 0 && h("span.withheld", { title }, `${whole(count)} new`);
}

/** The order in which one list was last shown. */
export class SteadyOrder {
  #keyOf;
  #shown = null;

  constructor(keyOf) {
    this.#keyOf = keyOf;
  }

  /** Let the next `arrange` follow its items, even if it is `held`. */
  release() {
    this.#shown = null;
  }

  /**
   * The `rows` to show, each `{key, item, gone}`, and how many items are `withheld`.
   * While `held`, a row whose item has gone stays, and a new item gets no row.
   */
  arrange(items, held) {
    const fresh = new Map(items.map((item) => [this.#keyOf(item), item]));
    const places = held && this.#shown ? this.#shown : fresh;
    this.#shown = new Map([...places].map(([key, item]) => [key, fresh.get(key) ?? item]));
    return {
      rows: [...this.#shown].map(([key, item]) => ({ key, item, gone: !fresh.has(key) })),
      withheld: [...fresh.keys()].filter((key) => !places.has(key)).length,
    };
  }
}

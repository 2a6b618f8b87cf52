// The body of a view that reads from the server at intervals, and the tables in it.

import { coalesced } from "../client/refresh.js";
import { h, patch } from "../ui/dom.js";
import { empty, failure, sessionLink } from "../ui/widgets.js";
import { isAimedAt, onAimChange, SteadyOrder, withheldNote } from "./steady.js";

const ROWS = ".listing tbody";

export class Sheet {
  element = h("div.sheet", null, h("p.empty", null, "Loading…"));
  #draw;
  #data = null;
  #orders = new Map();
  #held = false;

  /** Shows `draw(await read())`, and reads again `every` so many ms until `signal` aborts. */
  constructor({ what, read, draw, every, signal }) {
    this.#draw = draw;
    this.refresh = coalesced(async () => {
      try {
        this.#data = await read();
      } catch (error) {
        return this.#fail(what, error);
      }
      this.paint();
    }, signal);
    onAimChange(this.element, ROWS, () => this.paint());
    const timer = setInterval(() => document.hidden || this.refresh(), every);
    signal.addEventListener("abort", () => clearInterval(timer));
    this.refresh();
  }

  paint() {
    if (this.#data === null) return;
    this.#held = isAimedAt(this.element, ROWS); // in any table, since one above would push it
    patch(this.element, this.#draw(this.#data));
  }

  /**
   * A titled table for `draw`. `cells(item)` gives one value for each of `columns`, and
   * `actions(item)` the row's buttons as `[label, onclick]`. `none` is said if there is no row.
   */
  table({ title, columns, items, keyOf, cells, actions, none, more }) {
    if (!this.#orders.has(title)) this.#orders.set(title, new SteadyOrder(keyOf));
    const { rows, withheld } = this.#orders.get(title).arrange(items, this.#held);
    const names = [...columns, ...(actions ? ["Actions"] : [])];
    const head = h(
      "tr",
      null,
      names.map((name) => h("th", { scope: "col" }, name)),
    );
    const body = rows.map(({ key, item, gone }) => {
      const buttons = actions ? [actions(item).map((each) => button(each, gone))] : [];
      const values = [...cells(item), ...buttons];
      const tds = values.map((value, at) =>
        h("td", { "data-name": names[at] }, h("div", null, value)),
      );
      return h("tr", { key, "data-gone": gone }, tds);
    });
    return h(
      "section.listing",
      { key: title, "aria-label": title },
      h("header", null, h("h2", null, title), h("span.faint", null, more), withheldNote(withheld)),
      rows.length
        ? h("table", null, h("thead", null, head), h("tbody", null, body))
        : h("p.faint", null, none),
    );
  }

  /** A lost connection has a banner of its own, and leaves what was read on the page. */
  #fail(what, error) {
    if (!error.status && this.#data !== null) return;
    this.#data = null;
    patch(
      this.element,
      error.status === 403
        ? empty("This token may not see it", `The server said: ${error.message}.`)
        : failure(`${what} did not load`, error, this.refresh),
    );
  }
}

/** A button of a row that has gone does nothing. It is not `disabled`, which would drop the focus. */
function button([label, onclick], gone) {
  return h("button", { "aria-disabled": gone && "true", onclick: gone ? null : onclick }, label);
}

/** A link to a session. Titles repeat, across tenants too, so its id stands below. */
export function sessionCell({ session_id, title }) {
  return [sessionLink(session_id, title || session_id), title && h("p.faint", null, session_id)];
}

export function figures(values) {
  const figure = ([name, value]) => h("div", null, h("dt", null, name), h("dd", null, value));
  return h("dl.figures", null, Object.entries(values).map(figure));
}

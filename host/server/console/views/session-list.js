// The list of sessions: one page at a time, or the best matches of a search.

import * as api from "../client/api.js";
import { coalesced, onRefresh } from "../client/refresh.js";
import { createSession } from "../session/session-actions.js";
import { h, patch } from "../ui/dom.js";
import { ago, cost, counted, nameOf, tokensOf } from "../ui/format.js";
import { sessionHref } from "../ui/routes.js";
import { empty, failure, stateBadge, time } from "../ui/widgets.js";

const PAGE = 50;
const TYPING_MS = 150;
const HOLD_MS = 1200; // rows are not reordered for this long after the operator points at one

export class SessionList {
  #search = h("input", {
    type: "search",
    placeholder: "Search sessions",
    "aria-label": "Search sessions",
  });
  #tabs = h("div.tabs");
  #rows = h("div.rows");
  #pager = h("footer.pager");
  #archived = false;
  #cursors = [];
  #page = null;
  #error = null;
  #asked = 0;
  #heldUntil = 0;
  #selected = null;
  #refresh = coalesced(() => this.#load());

  constructor(root) {
    const create = h(
      "button.primary",
      { onclick: createSession, "aria-label": "New session" },
      "New",
    );
    root.append(h("header", null, this.#search, create), this.#tabs, this.#rows, this.#pager);
    let typing;
    this.#search.oninput = () => {
      clearTimeout(typing);
      typing = setTimeout(() => this.#turnTo([]), TYPING_MS);
    };
    root.onkeydown = (event) => this.#onKey(event);
    this.#rows.onpointermove = () => this.#hold();
    this.#rows.onpointerleave = this.#rows.onclick = () => (this.#heldUntil = 0);
    onRefresh(this.#refresh);
    this.#refresh();
  }

  select(id) {
    this.#selected = id;
    this.#paint();
  }

  focusSearch() {
    this.#search.focus();
    this.#search.select();
  }

  /** Move the focus down the list, or up for a negative `step`. */
  move(step) {
    const links = [...this.#rows.querySelectorAll("a")];
    const focused = links.indexOf(document.activeElement);
    const typing = document.activeElement === this.#search;
    const from = focused >= 0 || typing ? focused : links.findIndex((link) => link.ariaCurrent);
    if (from + step < 0) this.#search.focus();
    else links[Math.min(from + step, links.length - 1)]?.focus();
    this.#hold();
  }

  get #query() {
    return this.#search.value.trim();
  }

  #hold() {
    this.#heldUntil = performance.now() + HOLD_MS;
  }

  #onKey(event) {
    const enters = event.key === "Enter" && event.target === this.#search;
    const step = enters ? 1 : { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step || event.isComposing) return;
    event.preventDefault();
    this.move(step);
  }

  async #turnTo(cursors, archived = this.#archived) {
    this.#cursors = cursors;
    this.#archived = archived;
    this.#heldUntil = 0;
    this.#page &&= { ...this.#page, cursor: null, stale: true };
    await this.#load();
    this.#rows.scrollTop = 0;
  }

  async #load() {
    const asked = ++this.#asked;
    const query = this.#query;
    const place = { archived: this.#archived, cursor: this.#cursors.at(-1), limit: PAGE };
    const reading = query ? api.searchSessions(query, PAGE) : api.listSessions(place);
    const [page, error] = await reading.then(
      (page) => [page, null],
      (error) => [null, error],
    );
    if (asked !== this.#asked) return;
    const current = this.#page && !this.#page.stale;
    if (current && performance.now() < this.#heldUntil) return void this.#refresh();
    if (page || !current || error.status) [this.#page, this.#error] = [page, error];
    this.#paint();
  }

  #paint() {
    const sessions = this.#page?.sessions ?? [];
    const tabStop = sessions.find((info) => info.id === this.#selected) ?? sessions[0];
    const rows = sessions.map((info) => row(info, info.id === this.#selected, info === tabStop));
    patch(this.#rows, rows.length ? h("ul", null, rows) : this.#nothing());
    patch(this.#tabs, this.#query ? this.#matches(sessions.length) : this.#kinds());
    patch(this.#pager, !this.#query && this.#pages());
  }

  #nothing() {
    if (this.#error) return failure("The list did not load", this.#error, this.#refresh);
    if (!this.#page) return h("p.empty", null, "Loading…");
    if (this.#query)
      return empty("No match", "Search finds whole words of titles and messages, and ids.");
    if (this.#cursors.length)
      return empty("Nothing older", "These sessions have moved up the list.");
    if (this.#archived)
      return empty("Nothing is archived", "Archived sessions are kept read-only.");
    return empty("No sessions yet", "They appear here as soon as they are made.");
  }

  #matches(count) {
    return h(
      "span",
      null,
      count < PAGE ? `${counted(count, "session")} found` : `The first ${PAGE} found`,
    );
  }

  #kinds() {
    return [false, true].map((archived) => {
      const pressed = String(archived === this.#archived);
      const attributes = { "aria-pressed": pressed, onclick: () => this.#turnTo([], archived) };
      return h("button.quiet", attributes, archived ? "Archived" : "Current");
    });
  }

  #pages() {
    const cursors = this.#cursors;
    const next = this.#page?.cursor;
    if (!next && !cursors.length) return null;
    const button = (label, possible, to) =>
      h("button.quiet", { disabled: !possible, onclick: () => this.#turnTo(to) }, label);
    return [
      button("Newer", cursors.length, cursors.slice(0, -1)),
      h("span", null, `Page ${cursors.length + 1}`),
      button("Older", next, [...cursors, next]),
    ];
  }
}

function row(info, selected, tabStop) {
  const notes = [info.agent, info.archived && "archived", info.incognito && "incognito"];
  const link = {
    href: sessionHref(info.id),
    "aria-current": selected && "page",
    tabindex: tabStop ? 0 : -1,
  };
  return h(
    "li",
    { key: info.id },
    h(
      "a.row",
      link,
      h("span.name", null, nameOf(info)),
      time(info.updated_at, ago(info.updated_at)),
      h("span.about", null, stateBadge(info), h("span", null, notes.filter(Boolean).join(" · "))),
      h(
        "span.spent",
        null,
        tokensOf(info.usage) > 0 && info.usage.cost != null && cost(info.usage),
      ),
    ),
  );
}

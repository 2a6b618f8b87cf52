// The list of sessions: one page at a time, or the best matches of a search.

import * as api from "../client/api.js";
import { coalesced, onRefresh } from "../client/refresh.js";
import { SessionFilters } from "../operations/session-filters.js";
import { isAimedAt, onAimChange, SteadyOrder, withheldNote } from "../operations/steady.js";
import { createSession } from "../session/session-actions.js";
import { afterTyping, h, patch } from "../ui/dom.js";
import { ago, cost, counted, nameOf, tokensOf } from "../ui/format.js";
import { sessionHref } from "../ui/routes.js";
import { empty, failure, stateBadge, time } from "../ui/widgets.js";

const PAGE = 50;

export class SessionList {
  #search = h("input", {
    type: "search",
    placeholder: "Search sessions",
    "aria-label": "Search sessions",
  });
  #filters = new SessionFilters(() => this.#turnTo([]));
  #tabs = h("div.tabs");
  #rows = h("div.rows");
  #pager = h("footer.pager");
  #archived = false;
  #cursors = [];
  #page = null;
  #error = null;
  #asked = 0;
  #order = new SteadyOrder((info) => info.id);
  #selected = null;
  #refresh = coalesced(() => this.#load());

  constructor(root) {
    const create = h(
      "button.primary",
      { onclick: createSession, "aria-label": "New session" },
      "New",
    );
    const header = h("header", null, this.#search, create);
    root.append(header, this.#filters.element, this.#tabs, this.#rows, this.#pager);
    this.#search.oninput = afterTyping(() => this.#turnTo([]));
    header.onkeydown = this.#rows.onkeydown = (event) => this.#onKey(event);
    onAimChange(this.#rows, "li", () => this.#paint());
    onRefresh(this.#refresh);
    this.#refresh();
  }

  select(id) {
    this.#selected = id;
    this.#paint();
  }

  /** List all the current sessions, or all those of `tenant`. */
  startOver(tenant) {
    this.#search.value = "";
    this.#filters.reset(tenant);
    this.#turnTo([], false);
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
  }

  get #query() {
    return this.#search.value.trim();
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
    this.#page &&= { ...this.#page, cursor: null, stale: true };
    await this.#load();
    this.#rows.scrollTop = 0;
  }

  async #load() {
    const asked = ++this.#asked;
    const query = this.#query;
    const place = { archived: this.#archived, cursor: this.#cursors.at(-1), limit: PAGE };
    const reading = query
      ? api.searchSessions(query, PAGE)
      : api.listSessions({ ...place, ...this.#filters.query });
    const [page, error] = await reading.then(
      (page) => [page, null],
      (error) => [null, error],
    );
    if (asked !== this.#asked) return;
    const current = this.#page && !this.#page.stale;
    if (!current) this.#order.release();
    if (page) this.#filters.findAgents();
    if (page || !current || error.status) [this.#page, this.#error] = [page, error];
    this.#paint();
  }

  #paint() {
    const sessions = this.#page?.sessions ?? [];
    const { rows, withheld } = this.#order.arrange(sessions, isAimedAt(this.#rows, "li"));
    const tabStop = rows.find(({ key }) => key === this.#selected) ?? rows[0];
    const items = rows.map(({ key, item, gone }) =>
      row(item, { selected: key === this.#selected, tabStop: key === tabStop.key, gone }),
    );
    patch(this.#rows, items.length ? h("ul", null, items) : this.#nothing());
    patch(
      this.#tabs,
      this.#query ? this.#matches(sessions.length) : this.#kinds(),
      withheldNote(withheld),
    );
    this.#filters.element.hidden = Boolean(this.#query); // a search covers every session
    patch(this.#pager, !this.#query && this.#pages());
  }

  #nothing() {
    if (this.#error) return failure("The list did not load", this.#error, this.#refresh);
    if (!this.#page) return h("p.empty", null, "Loading…");
    if (this.#query)
      return empty("No match", "Search finds whole words of titles and messages, and ids.");
    if (this.#cursors.length)
      return empty("Nothing older", "These sessions have moved up the list.");
    if (Object.keys(this.#filters.query).length) {
      const clear = h("button", { onclick: () => this.startOver() }, "Clear the filters");
      return empty("None fits", "No session fits all of these filters.", clear);
    }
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

function row(info, { selected, tabStop, gone }) {
  const notes = [
    info.tenant,
    info.agent,
    info.archived && "archived",
    info.incognito && "incognito",
  ];
  const link = {
    href: sessionHref(info.id),
    "aria-current": selected && "page",
    tabindex: tabStop ? 0 : -1,
  };
  return h(
    "li",
    { key: info.id, "data-gone": gone },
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

// The view of one session: its header, transcript, approvals, questions, waits, composer and facts.

import * as api from "../client/api.js";
import { parse } from "../client/json.js";
import { coalesced, onRefresh } from "../client/refresh.js";
import { follow, readFirst, readRange } from "../client/stream.js";
import { isDamaged, isHeld, obstacle, waitBanners } from "../session/banners.js";
import { Composer } from "../session/composer.js";
import { Deck } from "../session/deck.js";
import { PAGE } from "../session/event-window.js";
import {
  addSchedule,
  command,
  fork,
  remove,
  rename,
  sendSignal,
} from "../session/session-actions.js";
import { sessionFacts } from "../session/session-facts.js";
import { Transcript } from "../session/transcript.js";
import { attempt } from "../ui/dialogs.js";
import { h, patch, singleClick } from "../ui/dom.js";
import { nameOf, whole } from "../ui/format.js";
import { badge, empty, failure, isRunning, sessionLink, stateBadge } from "../ui/widgets.js";

const MOST_CHILDREN = 20;
const MOST_CARDS = 20; // of each kind
const POLL_MS = 2000;

export function showConversation(root, { id }, signal) {
  new Conversation(root, id, signal);
}

class Conversation {
  #header = h("header.heading");
  #dock = h("div.dock");
  #facts = h("aside.facts", { "aria-label": "About this session", tabindex: 0 });
  #ended = new AbortController();
  #known = {
    info: null,
    status: null,
    approvals: [],
    questions: [],
    timers: [],
    children: null,
    readError: null,
    streamError: null,
  };
  #statusIsStale = true;
  #factsWanted = false;
  #root;
  #id;
  #signal;
  #refresh;
  #transcript;
  #deck;
  #composer;

  constructor(root, id, signal) {
    this.#root = root;
    this.#id = id;
    this.#signal = AbortSignal.any([signal, this.#ended.signal]);
    this.#refresh = coalesced(
      () => this.#load().catch((error) => this.#fail(error, "readError")),
      this.#signal,
    );
    root.append(h("p.empty", null, "Loading…"));
    onRefresh(this.#refresh, this.#signal);
    const timer = setInterval(() => this.#poll(), POLL_MS);
    this.#signal.addEventListener("abort", () => clearInterval(timer));
    this.#refresh();
  }

  /** No event says that a model is silent or being retried, so a turn's status is asked for. */
  #poll() {
    const { info } = this.#known;
    if (document.hidden || !info || !isRunning(info)) return;
    this.#statusIsStale ||= info.state === "streaming";
    this.#refresh();
  }

  async #load() {
    const id = this.#id;
    const known = this.#known;
    const info = await api.sessionInfo(id);
    if (this.#signal.aborted) return;
    known.info = info;
    if (!this.#transcript) this.#open(info);
    // Asking for the status activates a session, so skip it for one that is only being viewed.
    // What a sub-agent waits for is in the status, but in none of this session's events.
    const [running, hasChildren] = [isRunning(info), known.children?.sessions.length];
    const stale = this.#statusIsStale || (running && hasChildren);
    this.#statusIsStale = false;
    [known.status, known.timers, known.approvals, known.questions, known.children] =
      await Promise.all([
        stale ? api.sessionStatus(id).catch(() => this.#noStatus()) : known.status,
        stale ? api.sessionTimers(id).catch(() => known.timers) : known.timers,
        running || hasChildren ? api.sessionApprovals(id) : [],
        running || hasChildren ? api.sessionQuestions(id) : [],
        api.listSessions({ parent: id, limit: MOST_CHILDREN }),
      ]);
    known.readError = null;
    if (this.#signal.aborted) return;
    this.#paint();
    if (known.status) await this.#transcript.showQueue(known.status);
  }

  #noStatus() {
    this.#statusIsStale = true;
    return null;
  }

  #open(info) {
    const signal = this.#signal;
    const path = api.eventsPath(info.id);
    this.#transcript = new Transcript({
      agent: info.agent,
      readRange: (after, through) => readRange(path, after, through, signal),
      readInput: (turn) => readFirst(api.turnEventsPath(info.id, turn), signal),
      fork: (through) => fork(this.#known.info, through),
      withdraw: (turn) => attempt("withdraw the message", api.cancelTurn(info.id, turn)),
      signal,
    });
    this.#composer = new Composer(info, () => this.#transcript.skipToEnd());
    const originOf = ({ session_id }) => session_id !== info.id && "Asked by a sub-agent";
    this.#deck = new Deck({ originOf, yieldsRoom: true, signal });
    const below = [this.#dock, this.#deck.element, this.#composer.element];
    const talk = h("div.talk", null, this.#transcript.element, below);
    this.#root.replaceChildren(this.#header, h("div.conversation", null, talk, this.#facts));
    this.#paint();
    if (!info.message_count && !document.activeElement.matches("input")) this.#composer.focus();
    follow(path, {
      lastId: Math.max(0, info.seq - PAGE),
      signal,
      onOpen: () => this.#transcript.resume(),
      onFrame: (frame) => this.#take(parse(frame.data)),
    }).catch((error) => this.#fail(error, "streamError"));
  }

  #take(event) {
    const own = event.session_id === this.#id;
    if (own && event.topic === "session.deleted")
      return this.#end("This session was deleted", this.#id);
    if (own) this.#transcript.add(event);
    if (own && !event.seq) return;
    this.#statusIsStale = true;
    this.#refresh();
  }

  #fail(error, source) {
    if (this.#signal.aborted) return;
    if (error.status === 404) this.#end("No such session", error.message);
    else if (!this.#transcript)
      patch(this.#root, failure("The session did not load", error, this.#refresh));
    else if (error.status) {
      this.#known[source] = error.message;
      this.#paint();
    }
  }

  #end(title, text) {
    this.#ended.abort();
    this.#root.replaceChildren(empty(title, text));
  }

  #toggles() {
    const toggle = (kind, label, isOn, set) => {
      const onclick = () => {
        set(!isOn);
        this.#paint();
      };
      return h(kind, { "aria-pressed": String(isOn), onclick }, label);
    };
    const transcript = this.#transcript;
    return [
      toggle(
        "button.quiet",
        "Timeline",
        transcript.asTimeline,
        (on) => (transcript.asTimeline = on),
      ),
      toggle(
        "button.quiet.facts-toggle",
        "Details",
        this.#factsWanted,
        (on) => (this.#factsWanted = on),
      ),
    ];
  }

  #paint() {
    const { info, status, approvals, questions } = this.#known;
    const waits = (status ?? info).waiting_for ?? [];
    const stuck = isDamaged(status) ? "Damaged" : isHeld(status) && "Held";
    const state = approvals.length ? "awaiting_approval" : info.state;
    const mark = stuck ? badge(stuck, "bad") : stateBadge({ state, waiting_for: waits });
    const asking = approvals.length + questions.length;
    patch(this.#header, header(info, mark, this.#toggles()));
    patch(
      this.#dock,
      obstacle(this.#known),
      waitBanners(info.id, waits),
      asking > 1 && h("p.faint", null, `${whole(asking)} wait for an answer`),
    );
    patch(this.#facts, sessionFacts(this.#known));
    this.#composer.element.hidden = info.archived || info.state === "closed" || isDamaged(status);
    this.#composer.turn = status?.turn_id ?? null;
    this.#composer.steerable = status?.model !== null;
    this.#transcript.thinking = info.state === "streaming" && !stuck && !this.#statusIsStale;
    this.#deck.show([...approvals.slice(0, MOST_CARDS), ...questions.slice(0, MOST_CARDS)]);
  }
}

function header(info, mark, toggles) {
  const button = (label, act) =>
    h("button.quiet", { key: label, onclick: singleClick(act) }, label);
  return [
    h(
      "div.title",
      null,
      info.parent && h("span.parent", null, sessionLink(info.parent, "Parent session"), " /"),
      h("h1", { title: nameOf(info) }, info.title || (info.parent ? info.agent : info.id)),
      h("span", { role: "status" }, mark),
    ),
    h(
      "div.actions",
      null,
      toggles,
      button("Rename", () => rename(info)),
      button("Fork", () => fork(info)),
      !info.archived && button("Signal", () => sendSignal(info.id)),
      !info.archived && button("Schedule", () => addSchedule(info.id)),
      !info.archived && button("Archive", () => command(info.id, "archive")),
      button("Delete", () => remove(info)),
    ),
  ];
}

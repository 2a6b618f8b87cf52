// The view of one session: its header, transcript, approvals, questions, waits, composer and facts.

import * as api from "../client/api.js";
import { parse } from "../client/json.js";
import { coalesced, onRefresh } from "../client/refresh.js";
import { follow, readRange } from "../client/stream.js";
import { approvalCard } from "../session/approval-card.js";
import { Composer } from "../session/composer.js";
import { questionCard } from "../session/question-card.js";
import { command, fork, remove, rename, sendSignal } from "../session/session-actions.js";
import { sessionFacts } from "../session/session-facts.js";
import { PAGE } from "../session/timeline.js";
import { Transcript } from "../session/transcript.js";
import { attempt } from "../ui/dialogs.js";
import { h, patch } from "../ui/dom.js";
import { nameOf, waitText } from "../ui/format.js";
import { badge, empty, failure, sessionLink, stateBadge } from "../ui/widgets.js";

const RUNNING = ["streaming", "tool_exec", "awaiting_approval"];
const MOST_CHILDREN = 20;
const MOST_CARDS = 20; // of each kind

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
    const [running, hasChildren] = [RUNNING.includes(info.state), known.children?.sessions.length];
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
    if (!this.#signal.aborted) this.#paint();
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
      fork: (through) => fork(this.#known.info, through),
      withdraw: (turn) => attempt("withdraw the message", api.cancelTurn(info.id, turn)),
      signal,
    });
    this.#composer = new Composer(info.id, () => this.#transcript.skipToEnd());
    const talk = h("div.talk", null, this.#transcript.element, this.#dock, this.#composer.element);
    this.#root.replaceChildren(this.#header, h("div.conversation", null, talk, this.#facts));
    this.#paint();
    if (!info.message_count && !document.activeElement.matches("input")) this.#composer.focus();
    follow(path, {
      lastId: Math.max(0, info.seq - PAGE),
      signal,
      onOpen: () => this.#transcript.dropDraft(), // the server starts again with the text so far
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

  #factsToggle() {
    const onclick = () => {
      this.#factsWanted = !this.#factsWanted;
      this.#paint();
    };
    return h(
      "button.quiet.facts-toggle",
      { "aria-pressed": String(this.#factsWanted), onclick },
      "Details",
    );
  }

  #paint() {
    const { info, status, approvals, questions } = this.#known;
    const cards = (card, requests) =>
      requests
        .slice(0, MOST_CARDS)
        .map((each) => card(each, each.session_id !== info.id && "Asked by a sub-agent"));
    const waits = (status ?? info).waiting_for ?? [];
    const held = status?.problem && status.turn_id;
    const state = approvals.length ? "awaiting_approval" : info.state;
    const mark = held ? badge("Held", "bad") : stateBadge({ state, waiting_for: waits });
    patch(this.#header, header(info, mark, this.#factsToggle()));
    patch(
      this.#dock,
      obstacle(this.#known),
      cards(approvalCard, approvals),
      cards(questionCard, questions),
      waitBanners(info.id, waits),
      waits.filter(({ kind }) => kind === "model").slice(0, 1).map(modelBanner),
    );
    patch(this.#facts, sessionFacts(this.#known));
    this.#composer.element.hidden = info.archived || info.state === "closed";
    this.#composer.busy = RUNNING.includes(info.state);
    this.#composer.steerable = status?.model !== null;
    this.#transcript.thinking = info.state === "streaming" && !held && !this.#statusIsStale;
  }
}

function header(info, mark, factsToggle) {
  const button = (label, onclick) => h("button.quiet", { onclick }, label);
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
      button("Rename", () => rename(info)),
      button("Fork", () => fork(info)),
      !info.archived && button("Signal", () => sendSignal(info.id)),
      !info.archived && button("Archive", () => command(info.id, "archive")),
      button("Delete", () => remove(info)),
      factsToggle,
    ),
  ];
}

/** The signals and sleeps among `waits`. Approvals and questions have cards. */
function waitBanners(id, waits) {
  return waits
    .filter(({ kind }) => kind === "signal" || kind === "sleep")
    .slice(0, MOST_CARDS)
    .map(({ name, until }) =>
      h(
        "p.banner.wait",
        null,
        h("span", null, waitText(name, until)),
        name && h("button", { onclick: () => sendSignal(id, name) }, "Send signal"),
      ),
    );
}

function modelBanner({ name, since, error }) {
  const why = error ?? "All its slots are in use.";
  const start = new Date(since).toLocaleTimeString();
  return h("p.banner.wait", null, h("span", null, `Waiting for ${name} since ${start}. ${why}`));
}

/** Why the session takes no input, and the action that fixes it. */
function obstacle({ info, status, readError, streamError }) {
  const banner = (kind, text, label) =>
    h(
      kind,
      null,
      h("span", null, text),
      label && h("button", { onclick: () => command(info.id, label.toLowerCase()) }, label),
    );
  if (info.archived)
    return banner("p.banner", "This session is archived and read-only.", "Unarchive");
  if (info.state === "closed") return banner("p.banner", "This session is closed.", "Restore");
  const problem = status?.problem ?? streamError ?? readError;
  return (
    problem && banner("p.banner.bad", problem, problem.startsWith("quarantined") && "Unquarantine")
  );
}

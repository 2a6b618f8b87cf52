// The view of one session: its header, transcript, approvals, composer and facts.

import * as api from "../client/api.js";
import { coalesced, onRefresh } from "../client/refresh.js";
import { follow, readRange } from "../client/stream.js";
import { approvalCard } from "../session/approval-card.js";
import { Composer } from "../session/composer.js";
import { command, fork, remove, rename } from "../session/session-actions.js";
import { sessionFacts } from "../session/session-facts.js";
import { PAGE } from "../session/timeline.js";
import { Transcript } from "../session/transcript.js";
import { attempt } from "../ui/dialogs.js";
import { h, patch } from "../ui/dom.js";
import { nameOf } from "../ui/format.js";
import { empty, failure, sessionLink, stateBadge } from "../ui/widgets.js";

const RUNNING = ["streaming", "tool_exec", "awaiting_approval"];
const MOST_CHILDREN = 20;
const MOST_APPROVALS = 20;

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
    const stale = this.#statusIsStale;
    this.#statusIsStale = false;
    [known.status, known.approvals, known.children] = await Promise.all([
      stale ? api.sessionStatus(id).catch(() => this.#noStatus()) : known.status,
      RUNNING.includes(info.state) || known.children?.sessions.length
        ? api.sessionApprovals(id)
        : [],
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
      onFrame: (frame) => this.#take(JSON.parse(frame.data)),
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
    const { info, approvals } = this.#known;
    const cards = approvals
      .slice(0, MOST_APPROVALS)
      .map((approval) =>
        approvalCard(approval, approval.session_id !== info.id && "Asked by a sub-agent"),
      );
    patch(
      this.#header,
      header(info, approvals.length ? "awaiting_approval" : info.state, this.#factsToggle()),
    );
    patch(this.#dock, cards, obstacle(this.#known));
    patch(this.#facts, sessionFacts(this.#known));
    this.#composer.element.hidden = info.archived || info.state === "closed";
    this.#composer.busy = RUNNING.includes(info.state);
    this.#transcript.thinking = info.state === "streaming" && !this.#statusIsStale;
  }
}

function header(info, state, factsToggle) {
  const button = (label, onclick) => h("button.quiet", { onclick }, label);
  return [
    h(
      "div.title",
      null,
      info.parent && h("span.parent", null, sessionLink(info.parent, "Parent session"), " /"),
      h("h1", { title: nameOf(info) }, info.title || (info.parent ? info.agent : info.id)),
      h("span", { role: "status" }, stateBadge(state)),
    ),
    h(
      "div.actions",
      null,
      button("Rename", () => rename(info)),
      button("Fork", () => fork(info)),
      !info.archived && button("Archive", () => command(info.id, "archive")),
      button("Delete", () => remove(info)),
      factsToggle,
    ),
  ];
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

// The scrolling conversation. It follows the end until the reader scrolls up, and then keeps
// what they are reading in place, whatever is added or dropped around it.

import { attempt } from "../ui/dialogs.js";
import { batched, h, patch } from "../ui/dom.js";
import { empty } from "../ui/widgets.js";
import { read } from "./entries.js";
import { draftView, entryView, waitingView } from "./entry-views.js";
import { Timeline } from "./timeline.js";

const AT_END_PX = 24;
const LOAD_AHEAD_PX = 400;

export class Transcript {
  #top = h("div.edge");
  #entries = h("div.entries");
  #end = h("div.entries");
  #scroller = h(
    "div.transcript",
    { tabindex: 0, role: "region", "aria-label": "Conversation" },
    this.#top,
    this.#entries,
    this.#end,
  );
  #jump = h("button.jump", { hidden: true, onclick: () => this.skipToEnd() }, "Jump to latest");
  element = h("div.stage", null, this.#scroller, this.#jump);

  #timeline;
  #view;
  #draft = { text: "", reasoning: "" };
  #waiting = [];
  #thinking = false;
  #following = true;
  #loading = false;
  #changed = true;
  #scrolledTo = 0;
  #repaint = batched(() => this.#paint());

  constructor({ agent, readRange, fork, withdraw, signal }) {
    this.#timeline = new Timeline(readRange);
    const expanded = new Set();
    const expand = (key) => {
      expanded.add(key);
      this.#following = false;
      this.#change();
    };
    this.#view = { agent, fork, withdraw, expanded, expand, progress: new Map() };
    this.#scroller.onscroll = () => this.#onScroll();
    const resizes = new ResizeObserver(() => this.#following && this.#scrollToEnd());
    resizes.observe(this.#scroller);
    signal.addEventListener("abort", () => resizes.disconnect());
  }

  /** Take one of the session's own events, stored or live. */
  add(event) {
    const { topic, data } = event;
    if (topic === "turn.delta") {
      this.#draft.text += data.text ?? "";
      this.#draft.reasoning += data.reasoning ?? "";
      return this.#repaint();
    }
    const answered = topic === "message.added" && data.role === "assistant";
    if (answered || ["turn.reset", "turn.resumed", "turn.finished"].includes(topic))
      this.dropDraft();
    if (answered || topic === "turn.finished") this.#thinking = false;
    if (topic === "tool.progress") this.#view.progress.set(data.call_id, data.text);
    if (topic === "tool.finished") this.#view.progress.delete(data.call_id);
    if (event.seq) this.#timeline.add(event, this.#following);
    this.#change();
  }

  dropDraft() {
    this.#draft = { text: "", reasoning: "" };
    this.#repaint();
  }

  /** Whether the model has been asked, so that there is something to wait for. */
  set thinking(thinking) {
    this.#thinking = thinking;
    this.#repaint();
  }

  skipToEnd() {
    this.#timeline.skipToEnd();
    this.#following = true;
    this.#change();
  }

  #change() {
    this.#changed = true;
    this.#repaint();
  }

  #onScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    const below = scrollHeight - scrollTop - clientHeight;
    const upwards = scrollTop < this.#scrolledTo;
    const { hasEarlier, hasLater } = this.#timeline;
    this.#scrolledTo = scrollTop;
    if (below < AT_END_PX) this.#following = !hasLater;
    else if (upwards) this.#following = false;
    this.#jump.hidden = this.#following;
    if (this.#following) return;
    if (upwards && hasEarlier && scrollTop < LOAD_AHEAD_PX) this.#load("loadEarlier");
    else if (!upwards && hasLater && below < LOAD_AHEAD_PX) this.#load("loadLater");
  }

  async #load(which) {
    if (this.#loading) return;
    this.#loading = true;
    this.#following = false;
    await attempt("load more of the conversation", this.#timeline[which]());
    this.#loading = false;
    this.#change();
  }

  #paint() {
    const { hasEarlier, hasLater } = this.#timeline;
    const more = (which, label) => h("button.quiet", { onclick: () => this.#load(which) }, label);
    const anchors = this.#following ? [] : this.#entriesInView();
    if (this.#changed) {
      this.#changed = false;
      const { entries, waiting } = read(this.#timeline.events);
      const blank = this.#timeline.events.length > 0 && !entries.length && !waiting.length;
      this.#waiting = waiting;
      patch(
        this.#entries,
        entries.map((entry) => entryView(entry, this.#view)),
      );
      patch(
        this.#top,
        hasEarlier
          ? more("loadEarlier", "Load earlier messages")
          : blank &&
              empty("No messages yet", "What is said in this session appears here as it happens."),
      );
    }
    const writing = this.#thinking || this.#draft.text || this.#draft.reasoning;
    patch(
      this.#end,
      hasLater
        ? h("div.edge", null, more("loadLater", "Load later messages"))
        : [
            writing && draftView(this.#draft, this.#view),
            this.#waiting.map((input) => waitingView(input, this.#view)),
          ],
    );
    this.#jump.hidden = this.#following;
    const { entry, top, scrollTop } = anchors.find(({ entry }) => entry.isConnected) ?? {};
    if (this.#following) this.#scrollToEnd();
    else if (entry && entry.offsetTop !== top) this.#scrollTo(scrollTop + entry.offsetTop - top);
  }

  #entriesInView() {
    const { scrollTop } = this.#scroller;
    const seen = [...this.#entries.children].filter(
      (entry) => entry.offsetTop + entry.offsetHeight > scrollTop,
    );
    return seen.slice(0, 3).map((entry) => ({ entry, top: entry.offsetTop, scrollTop }));
  }

  #scrollToEnd() {
    this.#scrollTo(this.#scroller.scrollHeight);
  }

  #scrollTo(top) {
    this.#scroller.scrollTop = top;
    this.#scrolledTo = this.#scroller.scrollTop;
  }
}

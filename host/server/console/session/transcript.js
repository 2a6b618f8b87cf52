// The scrolling conversation. It follows the end until the reader scrolls up, and then keeps
// what they are reading in place, whatever is added or dropped around it.

import { attempt, ignoreHeldEnter } from "../ui/dialogs.js";
import { batched, h, patch } from "../ui/dom.js";
import { counted } from "../ui/format.js";
import { empty } from "../ui/widgets.js";
import { read } from "./entries.js";
import { draftView, entryView, waitingView } from "./entry-views.js";
import { EventWindow } from "./event-window.js";
import { readTurns } from "./spans.js";
import { turnView } from "./timeline-view.js";

const AT_END_PX = 24;
const LOAD_AHEAD_PX = 400;
const MOST_EARLIER_INPUTS = 20;

const isInput = ({ topic, built_in }) => built_in && topic === "input.accepted";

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

  #window;
  #view;
  #draft = { text: "", reasoning: "" };
  #draftIsStale = false;
  #waiting = [];
  #queue = { turns: [], count: 0 };
  #earlierInputs = new Map(); // the events of queued turns from before the window, by turn
  #readInput;
  #asTimeline = false;
  #thinking = false;
  #following = true;
  #loading = false;
  #changed = true;
  #scrolledTo = 0;
  #repaint = batched(() => this.#paint());

  constructor({ agent, readRange, readInput, fork, withdraw, signal }) {
    this.#window = new EventWindow(readRange);
    this.#readInput = readInput;
    const toggle = (keys, key) => {
      if (!keys.delete(key)) keys.add(key);
      this.#following = false;
      this.#change();
    };
    const [expanded, asSource, progress] = [new Set(), new Set(), new Map()];
    this.#view = { agent, fork, withdraw, expanded, asSource, toggle, progress };
    this.#scroller.onkeydown = ignoreHeldEnter;
    this.#scroller.onscroll = () => this.#onScroll();
    const resizes = new ResizeObserver(() => this.#following && this.#scrollToEnd());
    resizes.observe(this.#scroller);
    signal.addEventListener("abort", () => resizes.disconnect());
  }

  /** Take one of the session's own events, stored or live. */
  add(event) {
    const { topic, data } = event;
    if (topic === "turn.delta") {
      if (this.#draftIsStale) this.#dropDraft();
      this.#draft.text += data.text ?? "";
      this.#draft.reasoning += data.reasoning ?? "";
      return this.#repaint();
    }
    const answered = topic === "message.added" && data.role === "assistant";
    // What was being read as it streamed stays as open as it was.
    if (answered && (this.#draft.text || this.#draft.reasoning))
      this.#view.expanded.add(event.seq).add(`${event.seq}r`);
    if (topic === "turn.reset" && this.#draftIsStale) return;
    if (answered || ["turn.reset", "turn.resumed", "turn.finished"].includes(topic))
      this.#dropDraft();
    if (answered || topic === "turn.finished") this.#thinking = false;
    if (topic === "tool.progress") this.#view.progress.set(data.call_id, data.text);
    if (topic === "tool.finished") this.#view.progress.delete(data.call_id);
    if (event.seq) this.#window.add(event, this.#following);
    this.#change();
  }

  /** The stream has begun again, and will bring the text so far. Until then the old text stays. */
  resume() {
    this.#draftIsStale = true;
  }

  /** Take the session's status, and fetch those of its queued inputs that the page lacks. */
  async showQueue({ queued_turns: turns, queued_inputs: count }) {
    const { events, hasEarlier, hasLater } = this.#window;
    const inWindow = new Set(events.map((event) => event.turn_id));
    const accepted = new Set(events.filter(isInput).map((event) => event.turn_id));
    const lacking = hasEarlier && !hasLater ? turns.filter((turn) => !accepted.has(turn)) : [];
    for (const turn of this.#earlierInputs.keys()) {
      if (!turns.includes(turn) && !inWindow.has(turn)) this.#earlierInputs.delete(turn);
    }
    for (const turn of lacking.slice(0, MOST_EARLIER_INPUTS)) {
      if (!this.#earlierInputs.has(turn))
        this.#earlierInputs.set(turn, await this.#readInput(turn));
    }
    const isSame = count === this.#queue.count && turns.join() === this.#queue.turns.join();
    this.#queue = { turns, count };
    if (!isSame || lacking.length || this.#asTimeline) this.#change();
  }

  get asTimeline() {
    return this.#asTimeline;
  }

  set asTimeline(asTimeline) {
    this.#asTimeline = asTimeline;
    this.skipToEnd();
  }

  /** Whether the model has been asked, so that there is something to wait for. */
  set thinking(thinking) {
    this.#thinking = thinking;
    this.#repaint();
  }

  skipToEnd() {
    this.#window.skipToEnd();
    this.#following = true;
    this.#change();
  }

  #dropDraft() {
    this.#draft = { text: "", reasoning: "" };
    this.#draftIsStale = false;
  }

  #change() {
    this.#changed = true;
    this.#repaint();
  }

  #onScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    const below = scrollHeight - scrollTop - clientHeight;
    const upwards = scrollTop < this.#scrolledTo;
    const { hasEarlier, hasLater } = this.#window;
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
    await attempt("load more of the conversation", this.#window[which]());
    this.#loading = false;
    this.#change();
  }

  #paint() {
    const { hasEarlier, hasLater } = this.#window;
    const more = (which, label) => h("button.quiet", { onclick: () => this.#load(which) }, label);
    const anchors = this.#following ? [] : this.#entriesInView();
    if (this.#changed) {
      this.#changed = false;
      const { events } = this.#window;
      const earlier = [...this.#earlierInputs.values()].filter(({ seq }) => seq < events[0]?.seq);
      const { entries, waiting } = read([...earlier, ...events]);
      const blank = events.length > 0 && !entries.length && !waiting.length;
      this.#waiting = waiting;
      patch(
        this.#entries,
        this.#asTimeline
          ? readTurns([...earlier, ...events]).map(turnView)
          : entries.map((entry) => entryView(entry, this.#view)),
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
    const unseen = this.#queue.count - this.#waiting.filter(({ due }) => !due).length;
    patch(
      this.#end,
      hasLater
        ? h("div.edge", null, more("loadLater", "Load later messages"))
        : [
            writing && !this.#asTimeline && draftView(this.#draft, this.#view),
            this.#waiting.map((input) => waitingView(input, this.#view)),
            hasEarlier &&
              unseen > 0 &&
              h("p.note", null, `${counted(unseen, "more message")} queued`),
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

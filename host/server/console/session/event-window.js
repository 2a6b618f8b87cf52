// The range of a session's stored events that is on the page.
//
// `events` has no gaps and a bounded length. It grows at one end and is trimmed at the other.
// `#tail` always holds the newest events, so jumping to the end needs no request.

export const PAGE = 150;
const MOST = 4 * PAGE;

export class EventWindow {
  events = [];
  #tail = [];
  #read;

  /** `read(after, through)` resolves to the events in that range of `seq`. */
  constructor(read) {
    this.#read = read;
  }

  get hasEarlier() {
    return this.#first > 1;
  }

  get hasLater() {
    return this.#last < this.#newest;
  }

  /** Take the next event. Older ones make room only for a reader who is `following` the end. */
  add(event, following) {
    if (!this.hasLater && (following || this.events.length < MOST)) {
      if (this.events.push(event) > MOST) this.events.splice(0, PAGE);
    }
    if (this.#tail.push(event) > PAGE) this.#tail.shift();
  }

  async loadEarlier() {
    const first = this.#first;
    const page = await this.#read(Math.max(0, first - 1 - PAGE), first - 1);
    if (first === this.#first) this.events = [...page, ...this.events].slice(0, MOST);
  }

  async loadLater() {
    const last = this.#last;
    const page = await this.#read(last, Math.min(last + PAGE, this.#newest));
    if (last !== this.#last) return;
    const end = page.at(-1).seq;
    const rest = this.#tail[0].seq <= end + 1 ? this.#tail.filter((event) => event.seq > end) : [];
    this.events = [...this.events, ...page, ...rest].slice(-MOST);
  }

  skipToEnd() {
    if (this.hasLater) this.events = [...this.#tail];
  }

  get #first() {
    return this.events[0]?.seq ?? 0;
  }

  get #last() {
    return this.events.at(-1)?.seq ?? 0;
  }

  get #newest() {
    return this.#tail.at(-1)?.seq ?? 0;
  }
}

// Refuses a press on a card that cannot have been read.
//
// A card's buttons work only once all of it has been on the screen, and it has stood still for a
// moment. A card that came to lie under a resting pointer also waits for the pointer to move. The
// check is made when a press begins and again when it ends, and a refused press restarts the wait,
// so that steady clicking never gets through. A form that is being filled in has been read.

import { ignoreHeldEnter, notify } from "../ui/dialogs.js";

/** Longer than the slowest usual double click. */
export const SETTLE_MS = 700;
const JITTER_PX = 4;
const DRIFT_PX = 20; // less than a button's height, so no other button can have taken its place
const REFUSALS = {
  moving: "Nothing was done: this card has only just come here. Read it, then press again.",
  unread: "Nothing was done: scroll through the whole card first.",
  unaimed: "Nothing was done: this card came under the pointer. Move the pointer, then click.",
};

export class PressGuard {
  #box;
  #sightings = new WeakMap();
  #pointer = null; // where the mouse is
  #press = null;

  /** Guards the buttons of each `.approval` in `box`, which scrolls. */
  constructor(box, signal) {
    this.#box = box;
    const options = { capture: true, signal };
    const track = ({ pointerType, clientX: x, clientY: y }) => {
      this.#pointer = pointerType === "mouse" ? { x, y } : null;
    };
    addEventListener("pointermove", track, options);
    addEventListener("pointerdown", track, options);
    box.addEventListener("pointerdown", (event) => this.#onPress(event), options);
    box.addEventListener("click", (event) => this.#onClick(event), options);
    box.addEventListener("keydown", (event) => this.#onKey(event), options);
    box.addEventListener("focusin", (event) => this.#onFocus(event), options);
    box.addEventListener("scroll", () => this.look(), options);
    document.addEventListener("visibilitychange", () => this.#restartAll(), options);
  }

  /** Note where each card is now. Call it several times a second. */
  look() {
    const cards = this.#box.querySelectorAll(".approval");
    if (!cards.length) return;
    const now = performance.now();
    const frame = this.#box.getBoundingClientRect();
    const isCovered = document.hidden || document.querySelector("dialog[open]");
    for (const card of cards) {
      const { top, bottom, left } = card.getBoundingClientRect();
      const seen = this.#sightings.get(card) ?? {};
      this.#sightings.set(card, seen);
      const place = top + this.#box.scrollTop;
      const isStill = near(seen.top, top) && near(seen.left, left);
      const isShown = !isCovered && bottom > frame.top && top < frame.bottom;
      const wasScrolled = near(seen.place, place) && near(seen.left, left);
      if (!isStill && !wasScrolled) seen.pointer = this.#pointer;
      if (!isStill || !isShown) seen.since = now;
      if (!isStill || !wasScrolled) Object.assign(seen, { top, left, place });
      seen.head ||= isShown && top >= frame.top - card.firstChild.offsetHeight;
      seen.foot ||= isShown && bottom <= frame.bottom + card.firstChild.offsetHeight * 2;
    }
    for (const card of cards) {
      const isEarly = String(now - this.#sightings.get(card).since < SETTLE_MS);
      for (const button of card.querySelectorAll("button")) {
        if (button.ariaDisabled !== isEarly) button.ariaDisabled = isEarly;
      }
    }
  }

  #refusal(card, byPointer) {
    this.look();
    const { since, head, foot, pointer: then } = this.#sightings.get(card);
    if (performance.now() - since < SETTLE_MS) return REFUSALS.moving;
    if (!head || !foot) return REFUSALS.unread;
    const now = byPointer && this.#pointer;
    const hasRested = now && then && Math.hypot(now.x - then.x, now.y - then.y) < JITTER_PX;
    return hasRested ? REFUSALS.unaimed : null;
  }

  #restart(card) {
    Object.assign(this.#sightings.get(card) ?? {}, { since: performance.now() });
    this.look();
  }

  #restartAll() {
    for (const card of this.#box.querySelectorAll(".approval")) this.#restart(card);
  }

  #onPress(event) {
    const card = cardOfButton(event);
    this.#press = card && {
      card,
      isFilling: isBeingFilled(card),
      refusal: this.#refusal(card, true),
    };
  }

  #onClick(event) {
    const [card, press] = [cardOfButton(event), this.#press];
    this.#press = null;
    const byPointer = event.detail > 0;
    const isFilling =
      card && (byPointer ? press?.isFilling && press.card === card : isBeingFilled(card));
    if (!card || isFilling) return;
    const atStart = byPointer && (press?.card === card ? press.refusal : REFUSALS.moving);
    const refusal = atStart || this.#refusal(card, false);
    if (!refusal && event.detail < 2) return;
    event.preventDefault();
    event.stopPropagation();
    if (!refusal) return;
    this.#restart(card);
    notify(refusal);
  }

  /** Words typed outside a box can hold the key that goes to a card, and then a space. */
  #onKey(event) {
    ignoreHeldEnter(event);
    const card = cardOfButton(event);
    if (card && /^\S$/u.test(event.key)) this.#restart(card);
  }

  #onFocus(event) {
    const card = cardOfButton(event);
    if (card && this.#press?.card !== card && !card.contains(event.relatedTarget))
      this.#restart(card);
  }
}

const near = (before, now) => Math.abs(before - now) < DRIFT_PX;
const isBeingFilled = (card) => card.querySelector(":is(input, select, textarea):focus") !== null;
const cardOfButton = ({ target }) => target.closest("button")?.closest(".approval");

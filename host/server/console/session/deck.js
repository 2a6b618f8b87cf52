// A scrolling list of approval and question cards, in which nothing moves under the operator.
//
// While the pointer or the keyboard's focus is in it, the deck is held. It then keeps its size and its place
// on the screen, a card that stops waiting stays as a spent one of the same height, and new cards
// join at the end. It is put in order once it is let go. `PressGuard` covers the moves that remain,
// such as scrolling.

import { refreshViews } from "../client/refresh.js";
import { h, patch } from "../ui/dom.js";
import { approvalCard } from "./approval-card.js";
import { showDetails, spend } from "./card.js";
import { PressGuard } from "./press-guard.js";
import { questionCard } from "./question-card.js";

const TICK_MS = 100;
const LINGER_MS = 600; // a pointer that strays for less than this has not left
const SPENT_MS = 1500;
const MOST_HELD = 300;

const keyOf = (request) =>
  JSON.stringify([request.session_id, request.call_id ?? request.id, request.requested_at]);

export class Deck {
  element = h("div.deck", { tabindex: -1, role: "group", "aria-label": "Waiting for an answer" });

  #slots = new Map(); // `{request, card, spentAt}` by key, in the order on the page
  #requests = new Map();
  #answered = new Set(); // here, though a reply that was on its way may still list them
  #originOf;
  #yieldsRoom;
  #guard;
  #isPointedAt = false;
  #pointedUntil = 0;
  #heldAt = null; // the top of the deck on the screen, while it is held
  #shift = 0;
  #resizes = new ResizeObserver(() => this.#stayInPlace());

  /**
   * `originOf(request)` names the session that asks, if that needs saying. A deck that `yieldsRoom`
   * empties soon after its last card is spent, even if it is held. So does one that is full.
   */
  constructor({ originOf, yieldsRoom = false, signal }) {
    this.#originOf = originOf;
    this.#yieldsRoom = yieldsRoom;
    this.#guard = new PressGuard(this.element, signal);
    const point = (isInside) => () => {
      this.#isPointedAt = isInside;
      this.#pointedUntil = performance.now() + LINGER_MS;
      if (isInside) this.#hold();
    };
    this.element.onpointerenter = point(true);
    this.element.onpointerleave = point(false);
    this.element.addEventListener("focusin", () => this.#hold());
    const timer = setInterval(() => this.#slots.size && this.#arrange(), TICK_MS);
    signal.addEventListener("abort", () => {
      clearInterval(timer);
      this.#resizes.disconnect();
    });
  }

  /** Take the approvals and questions that wait now, in order. */
  show(requests) {
    this.#requests = new Map(requests.map((request) => [keyOf(request), request]));
    for (const key of this.#answered) if (!this.#requests.delete(key)) this.#answered.delete(key);
    for (const [key, slot] of this.#slots) {
      if (!this.#requests.has(key) && !slot.spentAt) this.#spend(slot, whyGone(slot.request));
    }
    this.#arrange();
    this.showDetails();
  }

  /** Ask `originOf` again, and bring the ages up to date. */
  showDetails() {
    for (const { request, card } of this.#slots.values())
      showDetails(card, request, this.#originOf(request));
  }

  /** Start over, because the operator has asked for other cards. */
  clear() {
    this.#letGo();
    this.#slots.clear();
    this.element.replaceChildren();
  }

  #spend(slot, outcome) {
    slot.spentAt = performance.now();
    spend(slot.card, outcome);
  }

  #arrange() {
    const now = performance.now();
    const slots = [...this.#slots.values()];
    const mustYield = this.#yieldsRoom || slots.length === MOST_HELD;
    const isSpent = mustYield && slots.every((slot) => slot.spentAt);
    if (isSpent && slots.some((slot) => now - slot.spentAt < SPENT_MS) && this.#isInUse) return;
    const keepPlace = this.#readersPlace();
    if (isSpent || !this.#isInUse) this.#letGo();
    const fresh = (key) => this.#slots.get(key) ?? this.#slot(key);
    const waiting = [...this.#requests.keys()];
    const keys =
      this.#heldAt === null ? waiting : [...new Set([...this.#slots.keys(), ...waiting])];
    this.#slots = new Map(keys.slice(0, MOST_HELD).map((key) => [key, fresh(key)]));
    patch(
      this.element,
      [...this.#slots.values()].map(({ card }) => card),
    );
    keepPlace();
    if (this.#isInUse) this.#hold();
    this.#stayInPlace();
    this.#guard.look();
  }

  /** Returns a function that scrolls the first waiting card in view back to where it is now. */
  #readersPlace() {
    const deck = this.element;
    const depth = (card) => card.getBoundingClientRect().top - deck.getBoundingClientRect().top;
    const isInView = (card) => depth(card) + card.offsetHeight > 0;
    const card = deck.scrollTop > 0 && [...deck.querySelectorAll(".approval")].find(isInView);
    const before = card && depth(card);
    return () => {
      if (card?.isConnected && depth(card) !== before) deck.scrollTop += depth(card) - before;
    };
  }

  #slot(key) {
    const request = this.#requests.get(key);
    const onAnswer = (outcome) => {
      this.#answered.add(key);
      this.#requests.delete(key);
      this.#spend(slot, outcome);
      this.#arrange();
      refreshViews();
    };
    const card = ("call_id" in request ? approvalCard : questionCard)(request, onAnswer);
    const slot = { request, card: Object.assign(card, { key }) };
    showDetails(card, request, this.#originOf(request));
    return slot;
  }

  /** A card's dialog has the pointer and the focus, and gives them back. */
  get #isInUse() {
    return (
      this.#isPointedAt ||
      performance.now() < this.#pointedUntil ||
      this.element.querySelector(":scope :focus-visible") ||
      (this.#heldAt !== null && document.querySelector("dialog[open]"))
    );
  }

  #hold() {
    if (this.#heldAt !== null || !this.#slots.size) return;
    const { top, height } = this.element.getBoundingClientRect();
    this.#heldAt = top;
    this.element.style.cssText = `flex: none; height: ${height}px; max-height: none`;
    const { parentElement: parent } = this.element;
    for (const each of [parent, ...parent.children]) this.#resizes.observe(each);
  }

  /** Undo what a banner or a neighbour did to the deck's place, before that is painted. */
  #stayInPlace() {
    if (this.#heldAt === null) return;
    this.#shift += this.#heldAt - this.element.getBoundingClientRect().top;
    this.element.style.translate = `0 ${this.#shift}px`;
  }

  #letGo() {
    if (this.element.querySelector(".spent:focus-within")) this.element.focus();
    for (const [key, slot] of this.#slots) if (slot.spentAt) this.#slots.delete(key);
    this.#resizes.disconnect();
    [this.#heldAt, this.#shift] = [null, 0];
    this.element.style.cssText = "";
  }
}

function whyGone({ expires_at }) {
  return expires_at && new Date(expires_at) <= Date.now() ? "Expired" : "No longer waiting";
}

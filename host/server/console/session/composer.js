// The message input. It is cleared only once the server has stored the message.

import * as api from "../client/api.js";
import { h } from "../ui/dom.js";
import { command } from "./session-actions.js";

const WHEN_BUSY = {
  queue: "Queue after this turn",
  steer: "Steer this turn",
  interrupt: "Interrupt this turn",
};

const unsent = new Map(); // by session id, so that a look at another session loses nothing

export class Composer {
  #text = h("textarea", {
    id: "message",
    rows: 1,
    placeholder: "Send a message",
    "aria-label": "Message",
  });
  #whenBusy = h(
    "select",
    { "aria-label": "While a turn runs", hidden: true },
    Object.entries(WHEN_BUSY).map(([value, label]) => h("option", { value }, label)),
  );
  #cancel = h("button", { type: "button", hidden: true }, "Cancel turn");
  #problem = h("p.problem", { role: "alert" });
  element = h(
    "form.composer",
    null,
    this.#text,
    this.#problem,
    h(
      "footer",
      null,
      h("span.faint", null, "Enter sends · Shift+Enter adds a line"),
      this.#whenBusy,
      this.#cancel,
      h("button.primary", null, "Send"),
    ),
  );

  #id;
  #onSent;
  #attempt = null;
  #sending = false;

  constructor(id, onSent) {
    this.#id = id;
    this.#onSent = onSent;
    this.#text.value = unsent.get(id) ?? "";
    this.#text.oninput = () => unsent.set(id, this.#text.value);
    this.#text.onkeydown = (event) => {
      if (event.key === "Enter" && !event.shiftKey && !event.isComposing) this.#send(event);
    };
    this.element.onsubmit = (event) => this.#send(event);
    this.#cancel.onclick = () => {
      this.focus();
      command(id, "cancel");
    };
  }

  set busy(busy) {
    this.#cancel.hidden = this.#whenBusy.hidden = !busy;
  }

  /** An agent that asks no model, such as a workflow, cannot be steered. */
  set steerable(steerable) {
    const option = this.#whenBusy.querySelector("[value=steer]");
    option.hidden = option.disabled = !steerable;
  }

  focus() {
    this.#text.focus();
  }

  async #send(event) {
    event.preventDefault();
    const text = this.#text.value;
    if (this.#sending || !text.trim()) return;
    // A send whose answer was lost may have been stored. Under the same key, a retry runs once.
    if (this.#attempt?.text !== text) this.#attempt = { text, key: api.randomKey() };
    this.#sending = true;
    this.#problem.textContent = "";
    try {
      const whenBusy = this.#whenBusy.hidden ? "queue" : this.#whenBusy.value;
      await api.send(this.#id, { text, when_busy: whenBusy }, this.#attempt.key);
      this.#attempt = null;
      this.#whenBusy.value = "queue";
      if (this.#text.value.startsWith(text)) this.#text.value = this.#text.value.slice(text.length);
      if (this.#text.value) unsent.set(this.#id, this.#text.value);
      else unsent.delete(this.#id);
      this.#onSent();
    } catch (error) {
      const verdict = error.permanent ? "Not sent" : "Not confirmed, and safe to send again";
      this.#problem.textContent = `${verdict}: ${error.message}`;
    } finally {
      this.#sending = false;
    }
  }
}

// The message box, with its attachments and the button that cancels a turn.

import * as api from "../client/api.js";
import { refreshViews } from "../client/refresh.js";
import { attempt, ignoreHeldEnter } from "../ui/dialogs.js";
import { h, patch, singleClick } from "../ui/dom.js";
import { bytes, literal } from "../ui/format.js";
import { Draft } from "./draft.js";
import { SETTLE_MS } from "./press-guard.js";

const WHEN_BUSY = {
  queue: "Queue after this turn",
  steer: "Steer this turn",
  interrupt: "Interrupt this turn",
};
const MOST_BYTES = 48_000_000; // as base64, about the longest body that a server takes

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
  #picker = h("input", { type: "file", multiple: true, hidden: true });
  #files = h("ul.attached");
  #cancel = h("button", { type: "button", hidden: true }, "Cancel turn");
  #problem = h("p.problem", { role: "alert" });
  element = h(
    "form.composer",
    null,
    this.#text,
    this.#files,
    this.#problem,
    h(
      "footer",
      null,
      h("button.quiet", { type: "button", onclick: () => this.#picker.click() }, "Attach"),
      h("span.faint", null, "Enter sends · Shift+Enter adds a line"),
      this.#picker,
      this.#whenBusy,
      this.#cancel,
      h("button.primary", null, "Send"),
    ),
  );

  #id;
  #draft;
  #onSent;
  #turn = null; // the running one
  #cancellable = null; // the one that Cancel is for, once it has been shown for long enough
  #settling = null;

  constructor(info, onSent) {
    this.#id = info.id;
    this.#onSent = onSent;
    this.#draft = Draft.of(info);
    this.#draft.onChange = () => this.#paint();
    this.#text.oninput = () => (this.#draft.text = this.#text.value);
    this.#text.onkeydown = (event) => {
      if (event.key === "Enter" && !event.shiftKey && !event.isComposing) this.#send(event);
    };
    this.#text.onpaste = ({ clipboardData }) => this.#attach([...clipboardData.files]);
    this.#picker.onchange = () => {
      this.#attach([...this.#picker.files]);
      this.#picker.value = "";
    };
    this.element.onsubmit = (event) => this.#send(event);
    this.element.onkeydown = ignoreHeldEnter;
    this.#bindCancel();
    this.#paint();
  }

  /** The id of the running turn, or null. One that follows another cannot be cancelled at once. */
  set turn(turn) {
    if (turn === this.#turn) return;
    const mustSettle = this.#turn !== null || this.#settling !== null;
    const offer = (id) => {
      [this.#cancellable, this.#settling] = [id, null];
      this.#cancel.ariaDisabled = String(id === null);
    };
    clearTimeout(this.#settling);
    this.#turn = turn;
    offer(mustSettle ? null : turn);
    if (mustSettle) this.#settling = setTimeout(() => offer(turn), SETTLE_MS);
    this.#cancel.hidden = this.#whenBusy.hidden = turn === null;
  }

  /** An agent that asks no model, such as a workflow, cannot be steered. */
  set steerable(steerable) {
    const option = this.#whenBusy.querySelector("[value=steer]");
    option.hidden = option.disabled = !steerable;
  }

  focus() {
    this.#text.focus();
  }

  #bindCancel() {
    let pressed = null;
    this.#cancel.onpointerdown = () => (pressed = this.#cancellable);
    this.#cancel.onclick = singleClick(({ detail }) => {
      const turn = detail ? pressed : this.#cancellable;
      if (!turn) return;
      this.focus();
      attempt("cancel the turn", api.cancelTurn(this.#id, turn).finally(refreshViews));
    });
  }

  #attach(files) {
    if (!files.length) return;
    const all = [...this.#draft.files, ...files];
    const size = all.reduce((sum, file) => sum + file.size, 0);
    if (size <= MOST_BYTES) this.#draft.files = all;
    else this.#draft.notice = `Not attached: ${bytes(size)} is more than a message can hold.`;
    this.#paint();
  }

  #paint() {
    const draft = this.#draft;
    const chip = (file) => {
      const onclick = singleClick(() => {
        draft.files = draft.files.filter((each) => each !== file);
        this.#paint();
        this.focus();
      });
      const remove = { type: "button", "aria-label": `Remove ${file.name}`, onclick };
      return h("li", null, literal(file.name), h("button.quiet", remove, "✕"));
    };
    if (this.#text.value !== draft.text) this.#text.value = draft.text;
    this.#problem.textContent = draft.notice;
    this.element.ariaBusy = String(draft.isSending);
    patch(this.#files, draft.files.map(chip));
  }

  async #send(event) {
    event.preventDefault();
    if (event.repeat) return;
    if (!(await this.#draft.send(this.#whenBusy.hidden ? "queue" : this.#whenBusy.value))) return;
    this.#whenBusy.value = "queue";
    this.#onSent();
  }
}

// A message that is being written, and its sending. It outlives a reload, and runs at most once.
//
// Until the server confirms a send, the draft keeps that send's idempotency key, however it is
// edited. So of all its versions only one can run, and the server says if an earlier one did.

import * as api from "../client/api.js";
import { ApiError } from "../client/http.js";
import { readFirst } from "../client/stream.js";
import { doubt, keyInDoubt, randomKey, settle } from "../client/unconfirmed.js";
import { encodeFiles } from "./attachments.js";

const IN_DOUBT = "Not confirmed, and safe to send again";
const EARLIER_ARRIVED =
  "Not sent: the unconfirmed message did arrive, as it was then. Send again to add this one too.";
const EITHER_ARRIVED =
  "Either this or the unconfirmed message has arrived, and not both. Check the conversation.";
const WAS_REPEAT = "This had been sent before without confirmation, so it runs only once.";

const open = new Map(); // by storage key; a send goes on while another session is looked at

export class Draft {
  files = [];
  notice = "";
  isSending = false;
  onChange = null;
  #text = "";
  #sent = null; // the last unconfirmed send: `{key, text, names, edited}`
  #id;
  #place;

  static of({ id, created_at }) {
    const place = `greenroom draft ${location.pathname} ${created_at} ${id}`;
    for (const [key, draft] of open) if (draft.#isBlank) open.delete(key);
    if (!open.has(place)) open.set(place, new Draft(id, place));
    return open.get(place);
  }

  constructor(id, place) {
    [this.#id, this.#place] = [id, place];
    const { text = "", sent = null } = JSON.parse(sessionStorage.getItem(place) ?? "{}");
    [this.#text, this.#sent] = [text, sent];
    const files = sent?.names.length ? ` Attach ${sent.names.join(", ")} again first.` : "";
    if (sent) this.notice = `${IN_DOUBT}.${files}`;
  }

  get text() {
    return this.#text;
  }

  set text(text) {
    this.#text = text;
    this.#save();
  }

  get #isBlank() {
    return !(this.#text || this.files.length || this.#sent || this.isSending);
  }

  /** Resolves to whether the server has the message. If not, `notice` says why. */
  async send(whenBusy) {
    if (this.isSending || !(this.#text.trim() || this.files.length)) return false;
    [this.isSending, this.notice] = [true, ""];
    this.onChange?.();
    try {
      return await this.#deliver(this.#text, this.files, whenBusy);
    } catch (error) {
      const mayHaveArrived = error instanceof ApiError && !error.permanent;
      this.notice = `${mayHaveArrived ? IN_DOUBT : "Not sent"}: ${error.message}`;
      return false;
    } finally {
      this.isSending = false;
      this.#save();
      this.onChange?.();
    }
  }

  async #deliver(text, files, whenBusy) {
    const input = { text, when_busy: whenBusy, ...(await encodeFiles(files)) };
    const names = files.map((file) => file.name);
    const parts = [this.#place, text.trim(), names];
    const [known, before] = [keyInDoubt(parts), this.#sent];
    const key = known ?? before?.key ?? randomKey();
    const edited = before?.key === key && (before.edited || before.text !== text);
    doubt(parts, key);
    this.#sent = { key, text, names, edited };
    this.#save();
    let turn;
    try {
      turn = await api.send(this.#id, input, key);
    } catch (error) {
      const isConflict = error.kind === "KeyConflict";
      if (isConflict || (error.permanent && !known)) {
        settle(key, parts);
        this.#sent = isConflict ? null : before;
      }
      if (!isConflict) throw error;
      this.notice = EARLIER_ARRIVED;
      return false;
    }
    const isUnsure = edited && (await this.#wasRewritten(turn));
    settle(key);
    this.#sent = null;
    this.notice = isUnsure ? EITHER_ARRIVED : known && known !== before?.key ? WAS_REPEAT : "";
    if (isUnsure) return false;
    if (this.#text.startsWith(text)) this.#text = this.#text.slice(text.length);
    this.files = this.files.filter((file) => !files.includes(file));
    return true;
  }

  /** Once a hook has changed an input, the server cannot tell a repeat from another text. */
  async #wasRewritten({ turn_id }) {
    const path = api.turnEventsPath(this.#id, turn_id);
    const input = await readFirst(path, AbortSignal.timeout(30_000)).catch(() => null);
    return input === null || input.data.rewritten;
  }

  #save() {
    sessionStorage.removeItem(this.#place);
    if (!this.#text && !this.#sent) return;
    try {
      sessionStorage.setItem(this.#place, JSON.stringify({ text: this.#text, sent: this.#sent }));
    } catch {
      // A text of megabytes does not fit. Its key is among the unconfirmed ones all the same.
    }
  }
}

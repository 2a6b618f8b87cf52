// Questions and notices that appear above the page.

import { h } from "./dom.js";

const TOAST_MS = 8000;
const MOST_TOASTS = 3;

/**
 * Show a form, and resolve when it closes. `submit` gets its values by name; if that throws,
 * the form stays as it was filled in and shows why. Without `submit` it is only to be read.
 */
export function ask({ title, body, verb, submit, danger = false, required = false }) {
  const problem = h("p.problem", { role: "alert" });
  const confirm = submit && h(danger ? "button.danger" : "button.primary", null, verb);
  const leave = h(
    "button",
    { type: "button", onclick: () => dialog.close() },
    submit ? "Cancel" : "Close",
  );
  const buttons = h("footer", null, !required && leave, confirm);
  const form = h("form", { onsubmit }, h("h2", null, title), body, problem, buttons);
  const dialog = h("dialog", { "aria-label": title, closedby: required && "none" }, form);
  let busy = false;
  // The double click or the held key that opened the form must not submit it too.
  form.onclick = (event) => {
    if (event.detail > 1 && event.target.matches("button")) event.preventDefault();
  };
  form.onkeydown = ignoreHeldEnter;

  async function onsubmit(event) {
    event.preventDefault();
    if (busy) return;
    busy = true;
    try {
      await submit(Object.fromEntries(new FormData(form)));
      dialog.close();
    } catch (error) {
      problem.textContent = error.message;
    } finally {
      busy = false;
    }
  }

  document.body.append(dialog);
  dialog.showModal();
  form.querySelector("input")?.select();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.remove());
  });
}

/** A keydown handler, so that Enter presses one button however long it is held. */
export function ignoreHeldEnter(event) {
  if (event.repeat && event.key === "Enter" && !event.target.matches("textarea"))
    event.preventDefault();
}

export function input(label, name, attributes) {
  return h("label", null, label, h("input", { name, autocomplete: "off", ...attributes }));
}

export function jsonBox(label, name, text, attributes) {
  const box = h("textarea.json", { name, rows: 4, spellcheck: "false", ...attributes }, text);
  return h("label", null, label, box);
}

export function checkbox(label, name) {
  return h("label.check", null, h("input", { name, type: "checkbox" }), label);
}

/** Wait for something that the operator asked for, and tell them if it fails. */
export async function attempt(what, promise) {
  try {
    await promise;
  } catch (error) {
    notify(h("strong", null, `Could not ${what}: `), error.message);
  }
}

/** Show a notice for a few seconds. It lies over the page, and so moves nothing. */
export function notify(...content) {
  const toasts = document.getElementById("toasts");
  const toast = h("p.toast", null, content);
  if (toasts.lastChild?.textContent === toast.textContent) toasts.lastChild.remove();
  toasts.append(toast);
  if (toasts.children.length > MOST_TOASTS) toasts.firstChild.remove();
  setTimeout(() => toast.remove(), TOAST_MS);
}

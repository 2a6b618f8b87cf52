// Keyboard shortcuts. Each only moves the focus or opens something: none approves or deletes.

import { createSession } from "../session/session-actions.js";
import { ask } from "../ui/dialogs.js";
import { h } from "../ui/dom.js";

export function bindKeys(list) {
  const focus = (selector) => () => document.querySelector(selector)?.focus();
  const view = (name) => () => document.querySelector(`nav [data-view=${name}]`).click();
  const shortcuts = new Map([
    ["/", ["Search sessions", () => list.focusSearch()]],
    ["j", ["Next session in the list; Enter opens it", () => list.move(1)]],
    ["k", ["Previous session in the list", () => list.move(-1)]],
    ["n", ["New session", createSession]],
    ["m", ["Write a message", focus("#message")]],
    ["c", ["Scroll the conversation", focus(".transcript")]],
    [
      "a",
      [
        "Go to the first approval or question",
        focus(".approval :is(textarea, input, select, button)"),
      ],
    ],
    ["1", ["Sessions", view("sessions")]],
    ["2", ["Approvals", view("approvals")]],
    ["3", ["Supervision", view("tree")]],
    ["4", ["Bus", view("bus")]],
    ["5", ["Subscriptions", view("subscriptions")]],
    ["6", ["Schedules", view("schedules")]],
    ["7", ["Tenants", view("tenants")]],
    ["v", ["Go into the view; Tab then moves through it", focus("#view")]],
    ["?", ["This list", showKeys]],
  ]);

  function showKeys() {
    const rows = [...shortcuts, ["Esc", ["Leave a text box or a dialog"]]].map(([key, [label]]) => [
      h("dt", null, h("kbd", null, key)),
      h("dd", null, label),
    ]);
    ask({ title: "Keys", body: h("dl.keys", null, rows) });
  }

  document.getElementById("help").onclick = showKeys;
  document.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]"))
      return;
    if (event.target.matches("input, textarea, select")) {
      if (event.key === "Escape" && !event.isComposing) document.getElementById("view").focus();
    } else if (shortcuts.has(event.key)) {
      event.preventDefault();
      shortcuts.get(event.key)[1]();
    }
  });
}

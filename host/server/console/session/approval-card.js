// The card for a tool call that awaits approval.

import * as api from "../client/api.js";
import { KEEPS_DIGITS } from "../client/json.js";
import { refreshViews } from "../client/refresh.js";
import { ask, attempt, input, jsonBox } from "../ui/dialogs.js";
import { h } from "../ui/dom.js";
import { editable, when } from "../ui/format.js";
import { fields, sessionLink } from "../ui/widgets.js";

/** `origin` names the session that asks, where that is not the one on the page. */
export function approvalCard(approval, origin) {
  const { session_id, call_id, name, expires_at } = approval;
  const approve = (always) =>
    attempt("approve", api.answer(approval, { approved: true, always }).finally(refreshViews));
  // The second half of a double click would land on the card that takes this one's place.
  const button = (kind, label, act, title) =>
    h(kind, { title, onclick: (event) => event.detail < 2 && act() }, label);
  return h(
    "article.approval",
    { key: `${session_id} ${call_id}`, "aria-label": `Approval for ${name}` },
    h(
      "header",
      null,
      h("span", null, "Run ", h("code.name", null, name), "?"),
      origin && sessionLink(session_id, origin),
      expires_at && h("span.faint", null, `Denied unless answered by ${when(expires_at)}`),
    ),
    approval.repeat &&
      h(
        "p.problem",
        null,
        "This call has been made before in this turn, and may have taken effect.",
      ),
    fields(approval.arguments),
    h(
      "footer",
      null,
      button("button.primary", "Approve", () => approve(false)),
      button(
        "button",
        "Always approve",
        () => approve(true),
        `This session stops asking about ${name}`,
      ),
      button("button", "Deny", () => deny(approval)),
      button("button", "Edit", () => edit(approval), "Approve it with other arguments"),
    ),
  );
}

async function edit(approval) {
  const text = editable(approval.arguments);
  await ask({
    title: `Edit ${approval.name}`,
    body: [
      jsonBox("Arguments", "typed", text, { rows: 10 }),
      !KEEPS_DIGITS &&
        /\d{16}|\de\+/.test(text) &&
        h("p.problem", null, "This browser rounds long numbers. Check each before you approve."),
    ],
    verb: "Approve",
    submit: ({ typed }) => api.answer(approval, { approved: true }, typed),
  });
  refreshViews();
}

async function deny(approval) {
  await ask({
    title: `Deny ${approval.name}`,
    body: input("Reason", "reason", { placeholder: "Optional. The model is told." }),
    verb: "Deny",
    danger: true,
    submit: ({ reason }) => api.answer(approval, { approved: false, reason }),
  });
  refreshViews();
}

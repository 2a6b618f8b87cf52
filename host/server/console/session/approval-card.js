// The card for a tool call that awaits approval.

import * as api from "../client/api.js";
import { mayBeRounded } from "../client/json.js";
import { refreshViews } from "../client/refresh.js";
import { ask, attempt, input, jsonBox } from "../ui/dialogs.js";
import { h } from "../ui/dom.js";
import { editable, literal } from "../ui/format.js";
import { exactly, fields } from "../ui/widgets.js";
import { card, ROUNDS } from "./card.js";

const REPEAT = "This call has been made before in this turn, and may have taken effect.";

/** `onAnswer(outcome)` is called once the server has stored an answer from this card. */
export function approvalCard(approval, onAnswer) {
  const name = literal(approval.name);
  const disabled = mayBeRounded(approval.arguments);

  async function answer(outcome, verdict, edited) {
    await api.answer(approval, verdict, edited).finally(refreshViews);
    onAnswer(outcome);
  }

  const approve = (always) => () =>
    attempt("approve", answer("Approved", { approved: true, always }));
  const deny = () =>
    ask({
      title: `Deny ${name}`,
      body: input("Reason", "reason", { placeholder: "Optional. The model is told." }),
      verb: "Deny",
      danger: true,
      submit: ({ reason }) => answer("Denied", { approved: false, reason }),
    });
  const edit = () =>
    ask({
      title: `Edit ${name}`,
      body: jsonBox("Arguments", "typed", editable(approval.arguments), { rows: 10 }),
      verb: "Approve",
      submit: ({ typed }) => answer("Approved with other arguments", { approved: true }, typed),
    });
  const always = `This session stops asking about ${name}`;

  return card(
    `Approval for ${name}`,
    ["Run ", h("code.name", null, exactly(approval.name)), "?"],
    approval.repeat && h("p.problem", null, REPEAT),
    disabled && h("p.problem", null, ROUNDS),
    fields(approval.arguments),
    h(
      "footer",
      null,
      h("button.primary", { disabled, onclick: approve(false) }, "Approve"),
      h("button", { disabled, onclick: approve(true), title: always }, "Always approve"),
      h("button", { onclick: deny }, "Deny"),
      h("button", { disabled, onclick: edit, title: "Approve it with other arguments" }, "Edit"),
    ),
  );
}

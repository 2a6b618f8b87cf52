// The card for an open question: a button for each choice, or else a form.

import * as api from "../client/api.js";
import { mayBeRounded, stringify } from "../client/json.js";
import { refreshViews } from "../client/refresh.js";
import { h } from "../ui/dom.js";
import { exactly } from "../ui/widgets.js";
import { card, ROUNDS } from "./card.js";
import { choicesOf, mayBeDeclined, schemaField } from "./schema-field.js";

/** `onAnswer(outcome)` is called once the server has stored an answer from this card. */
export function questionCard(question, onAnswer) {
  const { prompt, schema } = question;
  const problem = h("p.problem", { role: "alert" });

  /** `read` gives JSON text, or throws. */
  async function answer(read) {
    try {
      await api.answerQuestion(question, read()).finally(refreshViews);
      onAnswer("Answered");
    } catch (error) {
      problem.textContent = error.message;
      problem.scrollIntoView({ block: "nearest" });
    }
  }

  const choices = choicesOf(schema);
  const body = choices ? buttons(choices, answer, problem) : form(schema, answer, problem);
  const element = card("Question", h("span.text", null, exactly(prompt)), body);
  element.classList.add("question");
  return element;
}

function buttons(choices, answer, problem) {
  if (mayBeRounded(choices)) return h("p.problem", null, ROUNDS);
  const button = ([value, label]) =>
    h("button", { onclick: () => answer(() => stringify(value)) }, label);
  return h("footer", null, choices.map(button), problem);
}

function form(schema, answer, problem) {
  const field = schemaField(schema);
  const onsubmit = (event) => {
    event.preventDefault();
    answer(field.read);
  };
  const decline =
    mayBeDeclined(schema) &&
    h("button", { type: "button", onclick: () => answer(() => "null") }, "Decline");
  const submit = h("footer", null, h("button.primary", null, "Answer"), decline, problem);
  return h("form", { onsubmit }, field.element, submit);
}

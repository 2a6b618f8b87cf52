// The card for an open question, with an input that suits its JSON Schema.

import * as api from "../client/api.js";
import { stringify } from "../client/json.js";
import { refreshViews } from "../client/refresh.js";
import { h } from "../ui/dom.js";
import { literal, when } from "../ui/format.js";
import { sessionLink } from "../ui/widgets.js";

const refusals = new Map(); // by question, so that a repaint keeps them

/** `origin` names the session that asks, where that is not the one on the page. */
export function questionCard(question, origin) {
  const { session_id, id, prompt, schema, expires_at } = question;
  const key = `${session_id} ${id}`;

  /** `typed` is JSON text. `from` is in the card on the page, which may be older than this one. */
  async function answer(from, typed) {
    const problem = from.closest("article").querySelector(".problem");
    try {
      await api.answerQuestion(question, typed);
      refusals.delete(key);
    } catch (error) {
      refusals.set(key, error.message);
    }
    problem.textContent = refusals.get(key) ?? "";
    refreshViews();
  }

  return h(
    "article.approval.question",
    { key, "aria-label": "Question" },
    h(
      "header",
      null,
      h("span.text", null, literal(prompt)),
      origin && sessionLink(session_id, origin),
      expires_at && h("span.faint", null, `Expires at ${when(expires_at)}`),
    ),
    inputFor(schema, answer),
    h("p.problem", { role: "alert" }, refusals.get(key)),
  );
}

function inputFor(schema, answer) {
  const shape = schema.$defs?.[schema.$ref?.replace("#/$defs/", "")] ?? schema;
  if (shape.enum) return choices(shape.enum, literal, answer);
  if (shape.type === "boolean")
    return choices([true, false], (value) => (value ? "Yes" : "No"), answer);
  const isText = shape.type === "string";
  const isNumber = ["integer", "number"].includes(shape.type);
  const isPlain = (isText || isNumber) && Object.keys(shape).length === 1;
  const box = { name: "answer", "aria-label": "Answer", required: true, autocomplete: "off" };
  const onsubmit = (event) => {
    event.preventDefault();
    const typed = event.target.elements.answer.value;
    answer(event.target, isText ? stringify(typed) : typed);
  };
  const onkeydown = (event) => {
    if (!isText || event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  };
  return h(
    "form",
    { onsubmit },
    !isPlain &&
      h(
        "details",
        { open: true },
        h("summary", null, "JSON Schema"),
        h("pre", { tabindex: 0 }, literal(JSON.stringify(schema))),
      ),
    isNumber
      ? h("input", {
          ...box,
          placeholder: shape.type === "integer" ? "A whole number" : "A number",
        })
      : h(isText ? "textarea" : "textarea.json", {
          ...box,
          rows: isText ? 1 : 3,
          placeholder: isText ? "Your answer" : "JSON",
          onkeydown,
        }),
    h("button.primary", null, "Answer"),
  );
}

function choices(values, label, answer) {
  // The second half of a double click would land on the card that takes this one's place.
  const choose = (value) => (event) => event.detail < 2 && answer(event.target, stringify(value));
  return h(
    "footer",
    null,
    values.map((value) => h("button", { onclick: choose(value) }, label(value))),
  );
}

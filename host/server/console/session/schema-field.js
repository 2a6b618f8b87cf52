// The inputs for a value of a JSON Schema. They give JSON text, so a number keeps the digits that
// were typed. The server checks the value against the schema.

import { checked, mayBeRounded, stringify } from "../client/json.js";
import { h } from "../ui/dom.js";
import { editable, literal } from "../ui/format.js";

const DEEPEST = 3; // a schema can refer to itself
const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$/;
const BOUNDS = {
  minimum: "at least",
  exclusiveMinimum: "above",
  maximum: "at most",
  exclusiveMaximum: "below",
  minItems: "at least",
  maxItems: "at most",
  format: "format",
  default: "default",
};

/** `[value, label]` for each value of a schema that allows only a few, or else undefined. */
export function choicesOf(schema, root = schema) {
  const shape = resolved(schema, root);
  if (shape.type === "boolean" && !shape.enum)
    return [true, false].map((is) => [is, is ? "Yes" : "No"]);
  const options = shape.oneOf ?? shape.anyOf;
  const titled = options?.every((option) => option.const !== undefined) ? options : undefined;
  const values = shape.enum ?? titled?.map((option) => option.const);
  const titles = shape.enum ? shape.enumNames : titled?.map((option) => option.title);
  const texts = values?.every((value) => typeof value === "string");
  return values?.map((value, at) => [
    value,
    literal(titles?.[at] || (texts ? value : stringify(value))),
  ]);
}

/** Whether null is an answer, as it is to the form of an MCP server. */
export const mayBeDeclined = ({ type }) => Array.isArray(type) && type.includes("null");

/** `{element, read}`. `read()` gives JSON text, or throws an error that names the field. */
export function schemaField(schema) {
  return field(schema, { root: schema, path: [], required: true });
}

/** Here `read()` gives undefined for a field that may be left out, and is blank. */
function field(schema, place) {
  const { root, path, required } = place;
  const given = resolved(schema, root);
  const others = given.anyOf?.filter((each) => each.type !== "null");
  const isNullable = others?.length === 1 && given.anyOf.length === 2;
  const shape = isNullable ? { ...given, ...resolved(others[0], root) } : given;
  const isRecord =
    Object.keys(shape.properties ?? {}).length > 0 || shape.additionalProperties === false;
  const hasFields = isRecord && path.length < DEEPEST;
  const mayBeBlank = !required || isNullable;
  const build = hasFields ? group : setChoices(shape, root) ? ticks : single;
  const { element, read } = build(shape, { ...place, mayBeBlank });
  return { element, read: () => read() ?? (required ? "null" : undefined) };
}

function resolved(schema, root) {
  const name = schema.$ref?.replace(/^#\/(\$defs|definitions)\//, "");
  return { ...(root.$defs ?? root.definitions)?.[name], ...schema };
}

function group(shape, { root, path, mayBeBlank }) {
  const members = Object.entries(shape.properties ?? {}).map(([name, schema]) => {
    const required = shape.required?.includes(name) ?? false;
    return { name, ...field(schema, { root, path: [...path, schema.title || name], required }) };
  });
  const element = h(
    "fieldset",
    null,
    path.length > 0 && h("legend", null, caption(path, mayBeBlank)),
    members.map((member) => member.element),
  );
  function read() {
    if (mayBeBlank && ![...element.elements].some(isFilled)) return undefined;
    const pairs = members.map(({ name, read }) => [stringify(name), read()]);
    return `{${pairs.filter(([, json]) => json).map((pair) => pair.join(":"))}}`;
  }
  return { element, read };
}

const isFilled = (control) => (control.type === "checkbox" ? control.checked : control.value);

/** The choices of a list that holds each at most once. In MCP's forms that goes without saying. */
function setChoices({ uniqueItems, items }, root) {
  const choices = items && (uniqueItems || mayBeDeclined(root)) && choicesOf(items, root);
  return !mayBeRounded(choices) && choices;
}

function ticks(shape, { root, path, mayBeBlank }) {
  const box = ([value, label]) =>
    h("label.check", null, h("input", { type: "checkbox", value: stringify(value) }), label);
  const element = h(
    "fieldset.field",
    null,
    path.length > 0 && h("legend", null, caption(path, mayBeBlank)),
    setChoices(shape, root).map(box),
    hint(shape),
  );
  function read() {
    const ticked = [...element.elements].filter(isFilled).map((each) => each.value);
    return ticked.length || !mayBeBlank ? `[${ticked}]` : undefined;
  }
  return { element, read };
}

function single(shape, { root, path, mayBeBlank }) {
  const [control, toJson] = controlFor(shape, root);
  if (!path.length) control.ariaLabel = "Answer";
  const element = h(
    "div.field",
    null,
    h("label", null, path.length > 0 && caption(path, mayBeBlank), control),
    hint(shape),
    control.matches(".json") &&
      h("details", null, h("summary", null, "JSON Schema"), h("pre", null, editable(root))),
  );
  function read() {
    try {
      if (control.value) return toJson(control.value);
      if (!mayBeBlank) throw new Error("this is required");
    } catch (error) {
      throw new Error(path.length ? `${path.join(".")}: ${error.message}` : error.message);
    }
  }
  return { element, read };
}

function hint(shape) {
  const bounds = Object.entries(BOUNDS)
    .filter(([name]) => shape[name] != null)
    .map(([name, words]) => `${words} ${literal(shape[name])}`);
  const text = [shape.description, bounds.join(", ")].filter(Boolean).join(" · ");
  return text && h("p.faint", null, literal(text));
}

function caption(path, mayBeBlank) {
  return h("span", null, literal(path.at(-1)), mayBeBlank && h("span.faint", null, " (optional)"));
}

/** A control, and the function that turns its value into JSON text. */
function controlFor(shape, root) {
  const choices = choicesOf(shape, root);
  if (choices && !mayBeRounded(choices)) {
    const options = choices.map(([value, label]) =>
      h("option", { value: stringify(value) }, label),
    );
    return [h("select", null, h("option"), options), String];
  }
  if (shape.type === "string") return [h("textarea", { rows: 1, onkeydown }), stringify];
  if (shape.type === "integer" || shape.type === "number") {
    const placeholder = shape.type === "integer" ? "A whole number" : "A number";
    return [h("input", { placeholder, autocomplete: "off" }), number];
  }
  const placeholder = shape.type === "array" ? 'A JSON list, such as ["a", "b"]' : "JSON";
  return [h("textarea.json", { rows: 2, placeholder, spellcheck: "false" }), checked];
}

function number(typed) {
  if (!NUMBER.test(typed.trim())) throw new Error("write a number such as 1200 or 0.5");
  return typed;
}

function onkeydown(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) event.target.form.requestSubmit();
}

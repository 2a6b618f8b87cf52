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
  format: "format",
  default: "default",
};

/** `[value, label]` for each value of a schema that allows only a few, or else undefined. */
export function choicesOf(schema, root = schema) {
  const shape = resolved(schema, root);
  if (shape.type === "boolean" && !shape.enum)
    return [true, false].map((is) => [is, is ? "Yes" : "No"]);
  const texts = shape.enum?.every((value) => typeof value === "string");
  return shape.enum?.map((value) => [value, literal(texts ? value : stringify(value))]);
}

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
  const hasFields = Object.keys(shape.properties ?? {}).length > 0 && path.length < DEEPEST;
  const mayBeBlank = !required || isNullable;
  const { element, read } = (hasFields ? group : single)(shape, { ...place, mayBeBlank });
  return { element, read: () => read() ?? (required ? "null" : undefined) };
}

function resolved(schema, root) {
  const name = schema.$ref?.replace(/^#\/(\$defs|definitions)\//, "");
  return { ...(root.$defs ?? root.definitions)?.[name], ...schema };
}

function group(shape, { root, path, mayBeBlank }) {
  const members = Object.entries(shape.properties).map(([name, schema]) => {
    const required = shape.required?.includes(name) ?? false;
    return { name, ...field(schema, { root, path: [...path, name], required }) };
  });
  const element = h(
    "fieldset",
    null,
    path.length > 0 && h("legend", null, caption(path, mayBeBlank)),
    members.map((member) => member.element),
  );
  function read() {
    if (mayBeBlank && [...element.elements].every((each) => !each.value)) return undefined;
    const pairs = members.map(({ name, read }) => [stringify(name), read()]);
    return `{${pairs.filter(([, json]) => json).map((pair) => pair.join(":"))}}`;
  }
  return { element, read };
}

function single(shape, { root, path, mayBeBlank }) {
  const [control, toJson] = controlFor(shape, root);
  const bounds = Object.entries(BOUNDS)
    .filter(([name]) => shape[name] != null)
    .map(([name, words]) => `${words} ${literal(shape[name])}`);
  const hint = [shape.description, bounds.join(", ")].filter(Boolean).join(" · ");
  if (!path.length) control.ariaLabel = "Answer";
  const element = h(
    "div.field",
    null,
    h("label", null, path.length > 0 && caption(path, mayBeBlank), control),
    hint && h("p.faint", null, literal(hint)),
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

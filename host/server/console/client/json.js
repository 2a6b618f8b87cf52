// JSON without rounding. A number in JavaScript cannot hold every integer that the server can, and
// does not tell 1.0 from 1.

/** Whether `parse` keeps the digits of numbers in this browser. */
export const KEEPS_DIGITS = "rawJSON" in JSON;

const USERS_FIELDS = new Set([
  "arguments",
  "value",
  "schema",
  "metadata",
  "output",
  "state",
  "details",
]);
const MAY_BE_RESPELT = /\d{16}|\d[.eE]|-0/;

/**
 * Like `JSON.parse`, but a number that would be written back differently becomes a value that
 * `JSON.stringify` writes as it was. The API's own figures, such as costs, stay numbers.
 */
export function parse(text) {
  if (!KEEPS_DIGITS || !MAY_BE_RESPELT.test(text)) return JSON.parse(text);
  const exact = (_, value, { source }) =>
    typeof value === "number" && String(value) !== source ? JSON.rawJSON(source) : value;
  return withFigures(JSON.parse(text, exact));
}

function withFigures(value) {
  if (JSON.isRawJSON(value)) return /^-?\d{16,}$/.test(value.rawJSON) ? value : +value.rawJSON;
  if (value === null || typeof value !== "object") return value;
  for (const name of Object.keys(value)) {
    const isUsers = USERS_FIELDS.has(name) || (name === "data" && !value.built_in);
    if (!isUsers) value[name] = withFigures(value[name]);
  }
  return value;
}

/** Whether this browser may have changed a number in `value`. */
export function mayBeRounded(value) {
  if (KEEPS_DIGITS) return false;
  return (
    typeof value === "number" ||
    Object.values(value instanceof Object ? value : {}).some(mayBeRounded)
  );
}

export function stringify(value) {
  return JSON.stringify(value, (_, each) =>
    typeof each === "string" ? each.toWellFormed() : each,
  );
}

/** `typed` itself. Throws if it is not JSON. */
export function checked(typed) {
  try {
    JSON.parse(typed);
  } catch (error) {
    throw new Error(`this is not JSON: ${error.message}`);
  }
  return typed;
}

/** The JSON of `fields`, and of one more whose value is the JSON text `typed`, digit for digit. */
export function withTyped(fields, name, typed) {
  return stringify({ ...fields, [name]: null }).replace(/null}$/, () => `${checked(typed)}}`);
}

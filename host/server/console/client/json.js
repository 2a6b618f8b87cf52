// JSON without rounding. A number in JavaScript cannot hold every integer that the server can.

/** Whether `parse` keeps the digits of big integers in this browser. */
export const KEEPS_DIGITS = "rawJSON" in JSON;

/** Like `JSON.parse`, but a big integer becomes a value that `JSON.stringify` writes as it was. */
export function parse(text) {
  if (!KEEPS_DIGITS || !/\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER
      ? JSON.rawJSON(source)
      : value,
  );
}

export function stringify(value) {
  return JSON.stringify(value, (_, each) =>
    typeof each === "string" ? each.toWellFormed() : each,
  );
}

/** The JSON of `fields`, and of one more whose value is the JSON text `typed`, digit for digit. */
export function withTyped(fields, name, typed) {
  try {
    JSON.parse(typed);
  } catch (error) {
    throw new Error(`this is not JSON: ${error.message}`);
  }
  return stringify({ ...fields, [name]: null }).replace(/null}$/, () => `${typed}}`);
}

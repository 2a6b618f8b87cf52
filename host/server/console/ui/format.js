// Formats numbers, times and values.

const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const WHOLE = new Intl.NumberFormat("en");
const CLOCK = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat([], { dateStyle: "medium" });
const UNSEEN = /(?![ \n\t])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]/gu;

export const short = (number) => SHORT.format(number);
export const whole = (number) => WHOLE.format(number);
export const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const clock = (at) => CLOCK.format(new Date(at));
export const dateAndTime = (at) => `${DAY.format(new Date(at))}, ${clock(at)}`;
export const tokensOf = (usage) => (usage?.prompt_tokens ?? 0) + (usage?.completion_tokens ?? 0);
export const nameOf = (info) => info.title || info.id;

export function when(at) {
  return new Date(at).toDateString() === new Date().toDateString() ? clock(at) : dateAndTime(at);
}

export function ago(at) {
  const minutes = Math.floor((Date.now() - new Date(at)) / 60_000);
  if (minutes < 1) return "now";
  if (minutes < 60) return `${minutes}m`;
  return minutes < 24 * 60 ? `${Math.floor(minutes / 60)}h` : `${Math.floor(minutes / 1440)}d`;
}

export function duration(from, to) {
  const ms = Math.max(0, new Date(to) - new Date(from));
  if (ms < 1000) return `${ms} ms`;
  if (ms < 120_000) return `${(ms / 1000).toFixed(1)} s`;
  const minutes = Math.round(ms / 60_000);
  if (minutes < 120) return `${minutes} min`;
  return minutes < 48 * 60 ? `${Math.round(minutes / 60)} h` : `${Math.round(minutes / 1440)} days`;
}

export function bytes(count) {
  return count < 1000 ? counted(count, "byte") : `${whole(Math.round(count / 1000))} kB`;
}

/** Tokens without a price cost an unknown sum, and a tiny sum is not rounded to nothing. */
export function cost(usage) {
  const dollars = usage.cost;
  if (dollars == null) return tokensOf(usage) ? "unknown" : "none reported";
  if (dollars > 0 && dollars < 0.0001) return "< $0.0001";
  return `$${dollars.toFixed(dollars > 0 && dollars < 1 ? 4 : 2)}`;
}

/** A value as text, with invisible and bidi characters spelt out so that they hide nothing. */
export const literal = (value) => spelt(value, (text) => text).join("");

/** The pieces of `literal(value)`, with `mark` applied to each character that is spelt out. */
export function spelt(value, mark) {
  const text = typeof value === "string" && value ? value : JSON.stringify(value, null, 2);
  return text
    .split(new RegExp(`(${UNSEEN.source})`, "u"))
    .map((piece, place) => (place % 2 ? mark(`\\u{${piece.codePointAt(0).toString(16)}}`) : piece));
}

/** A value as JSON to edit. What `literal` spells out is escaped here too, in JSON's own way. */
export function editable(value) {
  const escape = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value, null, 2).replace(UNSEEN, (it) => it.split("").map(escape).join(""));
}

/** What a wait for a signal, or a sleep, is for and when it ends. */
export function waitText(signal, until) {
  const what = signal ? `Waiting for the signal “${signal}”` : "Sleeping";
  return until ? `${what} (until ${when(until)})` : what;
}

export function dueText(at, cron, zone) {
  return cron ? `Repeats at ${cron} (${zone}), next at ${when(at)}` : `Scheduled for ${when(at)}`;
}

/** The start of a long text. It ends in an ellipsis, and never in a part of a number. */
export function beginning(text, most = 200) {
  if (text.length <= most) return text;
  const start = text.slice(0, most + 1).replace(/[\d.,]{1,40}$/, "");
  return `${start.slice(0, most)}…`;
}

export function oneLine(data) {
  const isRecord =
    data && typeof data === "object" && !Array.isArray(data) && !JSON.isRawJSON?.(data);
  const text = isRecord
    ? Object.entries(data)
        .map(([key, value]) => `${key}: ${JSON.stringify(value)}`)
        .join(", ")
    : (JSON.stringify(data) ?? "");
  return text && literal(beginning(text));
}

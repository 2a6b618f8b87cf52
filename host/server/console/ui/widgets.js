// Small pieces that several views show.

import { h } from "./dom.js";
import { dateAndTime, spelt } from "./format.js";
import { sessionHref } from "./routes.js";

const STATES = {
  idle: ["Idle", "plain"],
  streaming: ["Streaming", "busy"],
  tool_exec: ["Running a tool", "busy"],
  awaiting_approval: ["Needs approval", "warn"],
  cancelled: ["Cancelled", "plain"],
  error: ["Error", "bad"],
  closed: ["Closed", "plain"],
};
const WAITS = {
  approval: STATES.awaiting_approval,
  question: ["Needs an answer", "warn"],
  signal: ["Waiting for a signal", "plain"],
  sleep: ["Sleeping", "plain"],
  model: ["Waiting for the model", "warn"],
  reply: ["Waiting for the model", "warn"],
  quota: ["Waiting for room", "plain"],
};

export const isRunning = ({ state }) =>
  ["streaming", "tool_exec", "awaiting_approval"].includes(state);
export const badge = (label, tone) => h("span.state", { "data-tone": tone }, label);
export const time = (at, text) => h("time", { datetime: at, title: dateAndTime(at) }, text);
export const sessionLink = (id, text = id) => h("a", { href: sessionHref(id), title: id }, text);

/** What a session waits for says more than its state. */
export function stateBadge({ state, waiting_for: waits = [] }) {
  const kind = Object.keys(WAITS).find((each) => waits.some((wait) => wait.kind === each));
  return badge(...(WAITS[kind] ?? STATES[state] ?? [state, "plain"]));
}

export function empty(title, text, ...more) {
  return h("div.empty", null, h("h2", null, title), h("p", null, text), more);
}

export function failure(what, error, retry) {
  return empty(what, error.message, h("button", { onclick: retry }, "Try again"));
}

export function heading(title, text, ...more) {
  return h("header.heading", null, h("div", null, h("h1", null, title), h("p", null, text)), more);
}

/** A value in which what is spelt out stands apart from text that only looks like it. */
export const exactly = (value) => spelt(value, (text) => h("mark", null, text));

/** Names and values, such as a call's arguments. Nothing is cut, and text is shown in quotes. */
export function fields(values) {
  const rows = Object.entries(values ?? {}).map(([name, value]) => [
    h("dt", null, exactly(name)),
    h(typeof value === "string" && value ? "dd.quoted" : "dd", null, exactly(value)),
  ]);
  return rows.length ? h("dl.fields", null, rows) : h("p.faint", null, "No arguments");
}

// How each entry of a conversation looks.
//
// `view` is the transcript's side of it: `agent`, `progress` (the latest text by call id),
// `expanded` (the keys of long texts that are shown whole), `asSource` (the keys of answers whose
// Markdown is not rendered), `toggle(keys, key)`, `fork(messageId)` and `withdraw(turnId)`.

import { h, singleClick } from "../ui/dom.js";
import {
  beginning,
  cost,
  dueText,
  duration,
  literal,
  oneLine,
  short,
  tokensOf,
  when,
  whole,
} from "../ui/format.js";
import { markdown } from "../ui/markdown.js";
import { badge, fields, sessionLink, time } from "../ui/widgets.js";
import { attachmentViews } from "./attachments.js";
import { filesOf, textOf } from "./entries.js";

const LONG_TEXT = 8000;
const STARTS_AS_JSON = /^\s*(\{\s*"|\[\s*[{["])/; // Markdown would take away its signs
const SPEAKERS = { user: "User", system: "System" };
const CALL_STATES = {
  pending: ["Waiting to run", "plain"],
  asking: ["Needs approval", "warn"],
  running: ["Running", "busy"],
  ok: ["Done", "good"],
  error: ["Failed", "bad"],
  denied: ["Denied", "bad"],
  never_ran: ["Never ran", "plain"],
  cancelled: ["Cancelled while running", "warn"],
  unknown: ["Outcome unknown", "warn"],
};
const QUESTION_STATES = {
  open: ["Needs an answer", "warn"],
  answered: ["Answered", "good"],
  expired: ["Expired", "plain"],
  withdrawn: ["Withdrawn", "plain"],
};

export function entryView(entry, view) {
  return { message, call, question, note, summary }[entry.kind](entry, view);
}

/** The answer that the model is writing. */
export function draftView({ text, reasoning }, view) {
  return h(
    "article.message.draft",
    { "data-role": "assistant", "aria-busy": "true" },
    h("header", null, h("strong", null, view.agent)),
    reasoning &&
      h(
        "details.reasoning",
        { open: true },
        h("summary", null, "Reasoning"),
        h("div.text", null, reasoning),
      ),
    STARTS_AS_JSON.test(text) || !text ? plain(text) : markdown(text, true),
  );
}

export function waitingView(input, view) {
  const { key, turn, text, due, cron, zone, steers } = input;
  const why = due ? dueText(due, cron, zone) : steers ? "Joins at the next step" : "Queued";
  return h(
    "article.message.waiting",
    { key, "data-role": "user" },
    h(
      "header",
      null,
      h("strong", null, SPEAKERS.user),
      h("span", null, why),
      !steers && h("button.quiet", { onclick: singleClick(() => view.withdraw(turn)) }, "Withdraw"),
    ),
    longText(key, text, view),
    attachmentViews(input),
  );
}

function message({ key, message }, view) {
  const { role, usage, at } = message;
  const [text, reasoning] = [textOf(message, "text"), textOf(message, "reasoning")];
  const isMarkdown = role === "assistant" && text && !STARTS_AS_JSON.test(text);
  const asSource = view.asSource.has(key);
  const source = {
    "aria-pressed": String(asSource),
    onclick: () => view.toggle(view.asSource, key),
  };
  const tokens = `${usage?.estimated ? "about " : ""}${short(tokensOf(usage))} tokens`;
  return h(
    "article.message",
    { key, "data-role": role },
    h(
      "header",
      null,
      h("strong", null, SPEAKERS[role] ?? view.agent),
      message.model && h("span.model", { title: message.model }, message.model),
      at && time(at, when(at)),
      usage && h("span", null, tokens, usage.cost != null && ` · ${cost(usage)}`),
      h(
        "span.tools",
        null,
        isMarkdown && h("button.quiet", source, "Source"),
        h("button.quiet", { onclick: () => view.fork(message.id) }, "Fork from here"),
      ),
    ),
    reasoning &&
      h(
        "details.reasoning",
        { open: view.expanded.has(`${key}r`) },
        h("summary", null, "Reasoning"),
        longText(`${key}r`, reasoning, view),
      ),
    longText(key, text, view, isMarkdown && !asSource ? markdown : plain),
    attachmentViews(filesOf(message)),
  );
}

function call(entry, view) {
  const { key, state, answer, startedAt, endedAt } = entry;
  const progress = state === "running" && view.progress.get(entry.id);
  return h(
    "div.call",
    { key },
    h(
      "details",
      null,
      h(
        "summary",
        null,
        h("code.name", null, literal(entry.name ?? "tool")),
        h("span.gist", null, oneLine(entry.arguments)),
        startedAt && endedAt && h("span.faint", null, duration(startedAt, endedAt)),
        answer?.arguments && badge("Edited", "warn"),
        badge(...(CALL_STATES[state] ?? [state, "plain"])),
      ),
      entry.arguments && h("section", null, h("h3", null, "Arguments"), fields(entry.arguments)),
      answer?.arguments &&
        entry.proposed &&
        h("section", null, h("h3", null, "Before the edit"), fields(entry.proposed)),
      answer?.approved &&
        h(
          "section.faint",
          null,
          "Approved",
          answer.by && ` by ${answer.by}`,
          answer.always && ", for the rest of the session",
        ),
      entry.text != null &&
        h(
          "section",
          null,
          h("h3", null, "Result"),
          longText(key, entry.text, view) || h("p.faint", null, "No text"),
          attachmentViews(entry),
        ),
    ),
    progress && h("p.below", null, progress.slice(-300)),
    state !== "ok" && entry.text && h("p.below.why", null, beginning(entry.text, 300)),
    entry.child && h("p.below", null, sessionLink(entry.child, "Open the sub-agent’s session")),
  );
}

function question({ key, prompt, outcome = "open", value, by }) {
  return h(
    "div.call.asked",
    { key },
    h(
      "details",
      null,
      h(
        "summary",
        null,
        h("span.name", null, "Question"),
        h("span.gist", null, beginning(prompt)),
        badge(...QUESTION_STATES[outcome]),
      ),
      h("section", null, h("div.text", null, prompt)),
      by && h("section.faint", null, `Answered by ${by}`),
    ),
    value !== undefined && outcome === "answered" && h("p.below", null, literal(value)),
  );
}

function note({ key, at, text, tone }) {
  return h("p.note", { key, "data-tone": tone }, h("span", null, text), time(at, when(at)));
}

function summary({ key, summary }, view) {
  return h(
    "details.reasoning",
    { key },
    h("summary", null, "The model now sees a summary in place of earlier messages"),
    longText(key, textOf(summary, "text"), view),
  );
}

const plain = (text) => h("div.text", null, text);

function longText(key, text, view, render = plain) {
  if (text.length <= LONG_TEXT || view.expanded.has(key)) return text && render(text);
  return [
    render(beginning(text, LONG_TEXT)),
    h(
      "button.quiet",
      { onclick: () => view.toggle(view.expanded, key) },
      `Show all ${whole(text.length)} characters`,
    ),
  ];
}

// Turns stored events into what a reader sees: messages, calls, questions and notes.

import { oneLine, waitText } from "../ui/format.js";

const WITHDRAWN = "A message was withdrawn before its turn";
const INTERIM = "greenroom.interim"; // in the metadata of what a run adds on its way
const NOTES = {
  "session.archived": () => ["Archived"],
  "session.unarchived": () => ["Unarchived"],
  "session.closed": () => ["Closed"],
  "session.restored": () => ["Restored"],
  "session.quarantined": ({ reason }) => [`Quarantined: ${reason}`, "bad"],
  "session.unquarantined": () => ["Released from quarantine"],
  "journal.lost": () => ["A damaged record was lost here", "bad"],
  "turn.paused": ({ waits_for, error }) =>
    waits_for
      ? error && [`Waited for the model: ${error}`, "warn"]
      : ["The server stopped during this turn"],
  "turn.resumed": ({ after_crash, admitted }) =>
    !admitted && (after_crash ? ["Resumed after a crash", "warn"] : ["Resumed"]),
  "step.waiting": ({ signal, expires_at }) => [waitText(signal, expires_at)],
  "signal.received": ({ name, value, returned }) =>
    !returned && [`Received the signal “${name}” ${value == null ? "" : oneLine(value)}`],
  "run.held": ({ problem }) => [`Held: ${problem}`, "bad"],
  "turn.finished"({ status, reason, error }) {
    if (status === "failed") return [`The turn failed: ${error ?? reason}`, "bad"];
    if (status === "cancelled")
      return [`The turn was ${reason === "interrupted" ? reason : status}`];
    return reason === "length" ? ["The answer was cut off at the token limit", "warn"] : null;
  },
};

export const partsOf = (message, type) => message.parts.filter((part) => part.type === type);
export const textOf = (message, type) =>
  partsOf(message, type)
    .map((part) => part.text)
    .join("");
export const filesOf = (message) => ({
  images: partsOf(message, "image"),
  documents: partsOf(message, "document"),
});

/** `entries` in order, and the inputs that are `waiting` for their turn. */
export function read(events) {
  const entries = [];
  const calls = new Map();
  const questions = new Map(); // by id, and by step
  const stepOf = ({ step }) => `${step.run ?? ""} ${step.key}`;
  let waiting = [];

  // The events may begin in the middle of a round, after the message that made the call.
  function call(id) {
    if (!calls.has(id)) {
      calls.set(id, { kind: "call", key: id, id, state: "pending" });
      entries.push(calls.get(id));
    }
    return calls.get(id);
  }

  function addMessage(message, { seq, turn_id }) {
    const [result] = partsOf(message, "tool_result");
    if (result) {
      const { name, outcome, text } = result;
      Object.assign(call(result.call_id), {
        name,
        state: outcome,
        text,
        ...filesOf(message),
      });
      return;
    }
    const answered = message.role === "user" && waiting.find((input) => input.turn === turn_id);
    waiting = waiting.filter((input) => input !== answered);
    // A run's call is on the page already: its message is stored only with the result.
    if (!message.metadata?.[INTERIM] || textOf(message, "text"))
      entries.push({ kind: "message", key: seq, message });
    for (const { id, name, arguments: given, malformed } of partsOf(message, "tool_call")) {
      Object.assign(call(id), { name, arguments: malformed ? { malformed } : (given ?? {}) });
    }
  }

  function addQuestion(question, key) {
    const entry = { ...question, kind: "question", key };
    entries.push(entry);
    questions.set(question.id, entry).set(stepOf(question), entry);
  }

  for (const event of events) {
    if (!event.built_in) continue; // an application's topic may be named like the runtime's
    const { topic, seq, at, turn_id: turn, data } = event;
    const withdrawn = topic === "turn.finished" && waiting.find((input) => input.turn === turn);
    const update = (changes) => Object.assign(call(data.call_id), changes);
    if (topic === "message.added") addMessage(data, event);
    else if (topic === "input.accepted")
      waiting.push({ ...data, key: seq, turn, steers: data.when_busy === "steer" });
    else if (topic === "input.due")
      Object.assign(waiting.find((input) => input.turn === turn) ?? {}, { due: null });
    else if (topic === "turn.finished") waiting = waiting.filter((input) => input.turn !== turn);
    else if (topic === "approval.requested")
      update({ ...data, state: "asking", proposed: data.arguments });
    else if (topic === "approval.resolved") update({ state: "pending", answer: data });
    else if (topic === "tool.started") update({ ...data, state: "running", startedAt: at });
    else if (topic === "tool.finished")
      update({ name: data.name, state: data.outcome, endedAt: at });
    else if (topic === "step.called")
      Object.assign(call(data.call.id), { arguments: {} }, data.call);
    else if (topic === "question.asked") addQuestion(data, seq);
    else if (topic === "question.resolved") Object.assign(questions.get(data.id) ?? {}, data);
    else if (topic === "step.finished") {
      Object.assign(questions.get(stepOf(data)) ?? {}, { value: data.value ?? null });
      questions.delete(stepOf(data)); // a later turn has the same steps
    } else if (topic === "schedule.fired")
      Object.assign(waiting.find((input) => input.turn === turn) ?? {}, { due: data.next_at });
    else if (topic === "context.compacted") entries.push({ kind: "summary", key: seq, ...data });
    const note = withdrawn
      ? [withdrawn.cron ? "A schedule was cancelled" : WITHDRAWN]
      : Object.hasOwn(NOTES, topic) && NOTES[topic](data);
    if (note) entries.push({ kind: "note", key: seq, at, text: note[0], tone: note[1] });
  }
  return { entries, waiting };
}

// The calls of the HTTP API that concern sessions. `operations.js` has the rest.

import { call, get, post, segment } from "./http.js";
import { withTyped } from "./json.js";

const at = (id) => `v1/sessions/${segment(id)}`;

export const eventsPath = (id) => `${at(id)}/events`;
export const turnEventsPath = (id, turn) => `${at(id)}/turns/${segment(turn)}/events`;
export const listSessions = (query) => get("v1/sessions", query);
export const sessionInfo = (id) => get(at(id));
export const sessionStatus = (id) => get(`${at(id)}/status`);
export const sessionApprovals = (id) => get(`${at(id)}/approvals`);
export const allApprovals = (limit, filters) => get("v1/approvals", { limit, ...filters });
export const countApprovals = async (filters) => (await get("v1/approvals/count", filters)).count;
export const sessionQuestions = (id) => get(`${at(id)}/questions`);
export const allQuestions = (limit) => get("v1/questions", { limit });
export const sessionTimers = (id) => get(`${at(id)}/timers`);
export const agentNames = async () => (await get("v1/agents")).map((agent) => agent.name);

export const createSession = (details) => post("v1/sessions", details);
export const forkSession = (id, details) => post(`${at(id)}/fork`, details);
export const renameSession = (id, title) => call("PUT", `${at(id)}/title`, { body: { title } });
export const deleteSession = (id) => call("DELETE", at(id));
export const command = (id, verb) => post(`${at(id)}/${verb}`);
export const cancelTurn = (id, turn) => post(`${at(id)}/turns/${segment(turn)}/cancel`);
export const cancelTimer = (id, turn) => call("DELETE", `${at(id)}/timers/${segment(turn)}`);
export const send = (id, input, key) => post(`${at(id)}/turns`, input, { "Idempotency-Key": key });
export const schedule = (id, details) => post(`${at(id)}/schedules`, details);

/** `edit` is JSON text: the arguments to run the call with. */
export function answer({ session_id, call_id }, verdict, edit) {
  const fields = { ...verdict, by: "console" };
  const body = edit === undefined ? fields : withTyped(fields, "arguments", edit);
  return post(`${at(session_id)}/approvals/${segment(call_id)}`, body);
}

/** `value` is JSON text, here and in `signal`. */
export function answerQuestion({ session_id, id }, value) {
  const body = withTyped({ by: "console" }, "value", value);
  return post(`${at(session_id)}/questions/${segment(id)}`, body);
}

export function signal(id, name, value, key) {
  return post(`${at(id)}/signals/${segment(name)}`, withTyped({ key }, "value", value));
}

/** The session that `text` names by its id or hash, if any, and then those that hold its words. */
export async function searchSessions(text, limit) {
  const [named, { sessions }] = await Promise.all([
    get("v1/find", { prefix: text }).catch((error) =>
      error.permanent ? null : Promise.reject(error),
    ),
    get("v1/search", { text, limit }),
  ]);
  const others = sessions.filter((info) => info.id !== named?.id);
  return { sessions: named ? [named, ...others].slice(0, limit) : others };
}

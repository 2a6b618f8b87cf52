// The calls of the HTTP API. Paths are relative, so the console works under any prefix.

import { report } from "./connection.js";
import { parse, stringify, withTyped } from "./json.js";
import { forgetToken, token } from "./token.js";

const PATIENCE_MS = 30_000;
const GATEWAY_STATUSES = [502, 504];

/**
 * `status` is 0 if the server gave no answer. `permanent` means that a retry cannot help.
 * `kind` is the name of the server's error, such as `KeyConflict`.
 */
export class ApiError extends Error {
  constructor(status, message, kind) {
    super(message);
    this.kind = kind;
    this.status = status;
    this.permanent = status >= 400 && status < 500 && status !== 429;
  }
}

/** A successful response. A refused token is asked for again, and the request repeated. */
export async function request(method, path, { query, body, headers, signal } = {}) {
  const url = new URL(path, document.baseURI);
  for (const [name, values] of Object.entries(query ?? {})) {
    for (const value of [values ?? []].flat()) url.searchParams.append(name, value);
  }
  for (;;) {
    const bearer = await token();
    const response = await fetch(url, {
      method,
      headers: {
        Authorization: `Bearer ${bearer}`,
        ...(body && { "Content-Type": "application/json" }),
        ...headers,
      },
      body: typeof body === "string" ? body : body && stringify(body),
      cache: "no-store",
      signal: signal ?? AbortSignal.timeout(PATIENCE_MS),
    }).catch(() => null);
    const reached = response !== null && !GATEWAY_STATUSES.includes(response.status);
    if (!signal?.aborted) report("requests", reached);
    if (!reached) throw new ApiError(0, "the server is not answering");
    if (response.ok) return response;
    const failure = await response.json().catch(() => null);
    if (response.status !== 401) {
      throw new ApiError(
        response.status,
        failure?.message ?? `the server answered ${response.status}`,
        failure?.error,
      );
    }
    forgetToken(bearer);
  }
}

async function call(method, path, options) {
  const response = await request(method, path, options);
  return response.status === 204 ? null : parse(await response.text());
}

const get = (path, query) => call("GET", path, { query });
const post = (path, body, headers) => call("POST", path, { body, headers });

// A browser would resolve the ids "." and "..", so the API takes them with a leading tilde.
const segment = (id) => (/^~*\.\.?$/.test(id) ? "~" : "") + encodeURIComponent(id);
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

export async function tree(sessions) {
  const [root, awake] = await Promise.all([get("v1/tree", { sessions }), get("v1/awake")]);
  return { root, awake };
}

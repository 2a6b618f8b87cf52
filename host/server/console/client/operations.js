// The calls of the HTTP API that concern many sessions, a tenant or a subscription.

import { call, get, post, segment } from "./http.js";

const tenant = (name) => `v1/tenants/${segment(name)}`;
const subscription = (name) => `v1/subscriptions/${segment(name)}`;

/** The value of `reading`, or null if the token's role is too weak for it. */
export function ifAllowed(reading) {
  return reading.catch((error) => (error.status === 403 ? null : Promise.reject(error)));
}

export const isOperator = async () => (await ifAllowed(get("v1/awake"))) !== null;
export const problems = (limit) => get("v1/problems", { limit });

export const timers = (limit) => get("v1/timers", { limit });

export async function tree(sessions) {
  const [root, awake] = await Promise.all([get("v1/tree", { sessions }), get("v1/awake")]);
  return { root, awake };
}

export const tenants = () => get("v1/tenants");
export const quota = (name) => get(`${tenant(name)}/quota`);
export const usageByDay = (name, since) =>
  get(`${tenant(name)}/usage/days`, { since: since && `${since}T00:00:00Z` });

/** `json` is text, so that a limit is stored digit for digit. */
export const setQuota = (name, json) => call("PUT", `${tenant(name)}/quota`, { body: json });

export const subscriptions = () => get("v1/subscriptions");
export const parked = (name, limit) => get(`${subscription(name)}/parked`, { limit });

/** `verb` is "retry" or "discard". Without a session, it is for all the parked events. */
export const settleParked = (name, verb, session_id) =>
  post(`${subscription(name)}/${verb}`, { session_id });

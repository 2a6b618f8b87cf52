// Requests to the server. Paths are relative, so the console works under any prefix.

import { report } from "./connection.js";
import { parse, stringify } from "./json.js";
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

export async function call(method, path, options) {
  const response = await request(method, path, options);
  return response.status === 204 ? null : parse(await response.text());
}

export const get = (path, query) => call("GET", path, { query });
export const post = (path, body, headers) => call("POST", path, { body, headers });

// A browser would resolve the names "." and "..", so the API takes them with a leading tilde.
export const segment = (name) => (/^~*\.\.?$/.test(name) ? "~" : "") + encodeURIComponent(name);

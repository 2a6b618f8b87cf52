// Server-sent events over fetch, since EventSource cannot send a bearer token.
//
// A browser allows six connections to a host, shared by all its tabs. So a hidden tab closes its
// streams, and resumes them from the last id when it is shown.

import { forget, report } from "./connection.js";
import { ApiError, request } from "./http.js";
import { parse } from "./json.js";
import { eventParser } from "./sse.js";

const SILENCE_MS = 45_000; // the server pings well within this
const FIRST_RETRY_MS = 250;
const LONGEST_RETRY_MS = 5000;
const STATUS_OF = { SessionNotFound: 404, SessionDamaged: 409 };

/**
 * Give each frame, `{type, data, id}` with `data` not yet parsed, to `onFrame` until `signal` aborts.
 * `onOpen` runs at each connection. Rejects only if the server refuses the stream permanently.
 */
export async function follow(path, { query, lastId = "", signal, onOpen, onFrame }) {
  const source = Symbol(path);
  let retry = FIRST_RETRY_MS;
  while (!signal.aborted) {
    if (document.hidden) {
      await visibilityChange(signal);
      continue;
    }
    const attempt = new AbortController();
    const either = AbortSignal.any([signal, attempt.signal]);
    const disconnect = () => attempt.abort();
    document.addEventListener("visibilitychange", disconnect, { signal: either });
    try {
      const headers = lastId === "" ? {} : { "Last-Event-ID": lastId };
      const response = await request("GET", path, { query, headers, signal: either });
      report(source, true);
      onOpen?.();
      for await (const frames of batches(response, disconnect, lastId)) {
        if (frames.length) retry = FIRST_RETRY_MS;
        for (const frame of frames) {
          if (signal.aborted) break;
          lastId = frame.id;
          onFrame(frame);
        }
      }
    } catch (error) {
      if (error.permanent) {
        forget(source);
        throw error;
      }
    } finally {
      disconnect();
    }
    if (signal.aborted || document.hidden) continue;
    report(source, false);
    await new Promise((resolve) => setTimeout(resolve, retry * (0.5 + Math.random())));
    retry = Math.min(2 * retry, LONGEST_RETRY_MS);
  }
  forget(source);
}

/** The stored events of a session with a `seq` above `after`, up to and including `through`. */
export function readRange(path, after, through, signal) {
  return readUntil(path, { after, through }, (event) => event.seq >= through, signal);
}

/** The first stored event of a stream. A turn's is its input. */
export async function readFirst(path, signal) {
  return (await readUntil(path, {}, (event) => event.seq, signal))[0];
}

async function readUntil(path, query, isLast, signal) {
  const done = new AbortController();
  const options = { query, signal: AbortSignal.any([signal, done.signal]) };
  const events = [];
  try {
    for await (const frames of batches(await request("GET", path, options), () => done.abort())) {
      for (const frame of frames) {
        const event = parse(frame.data);
        if (event.seq) events.push(event);
        if (isLast(event)) return events;
      }
    }
  } finally {
    done.abort();
  }
  throw new Error("the server stopped before the end of the page");
}

function visibilityChange(signal) {
  return new Promise((resolve) => {
    document.addEventListener("visibilitychange", resolve, { once: true, signal });
    signal.addEventListener("abort", resolve, { once: true });
  });
}

/** Yields the frames of each chunk. Calls `onSilence` if the server stops sending. */
async function* batches(response, onSilence, lastId) {
  const reader = response.body.getReader();
  const feed = eventParser(lastId);
  for (;;) {
    const watchdog = setTimeout(onSilence, SILENCE_MS);
    const { done, value } = await reader.read().finally(() => clearTimeout(watchdog));
    if (done) return;
    const frames = feed(value).filter((frame) => frame.data);
    const failed = frames.at(-1)?.type === "stream error" && JSON.parse(frames.pop().data);
    yield frames;
    if (failed) throw new ApiError(STATUS_OF[failed.error] ?? 503, failed.message);
  }
}

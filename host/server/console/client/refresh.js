// Tells the views when to read again.
//
// Views keep no state built from events: they fetch one page from the server, so their cost does
// not grow with the number of sessions or events. An event only triggers a refresh. A timer does
// so instead when events are too frequent, or when no connection is free for the stream.

import { isDisconnected } from "./connection.js";
import { follow } from "./stream.js";

const TOPICS = [
  "session.*",
  "turn.started",
  "turn.finished",
  "tool.started",
  "tool.finished",
  "approval.*",
  "question.*",
  "run.*",
];
const TICK_MS = 1000;
const QUIET_TICKS = 15; // between reads when nothing seems to happen, or nobody is looking
const FLOOD = 200; // events in one tick
const FLOOD_TICKS = 30;
const READ_GAP_MS = 250;

const listeners = new Set();

export function onRefresh(listener, signal) {
  listeners.add(listener);
  signal?.addEventListener("abort", () => listeners.delete(listener));
}

export function refreshViews() {
  for (const listener of listeners) listener();
}

/** Returns a throttled `read`: one call runs at a time, and a slow one runs less often. */
export function coalesced(read, signal) {
  let running = false;
  let wanted = false;
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    try {
      while (wanted && !signal?.aborted) {
        wanted = false;
        const start = performance.now();
        await read();
        const rest = Math.min(Math.max(READ_GAP_MS, 3 * (performance.now() - start)), 2 * TICK_MS);
        await new Promise((resolve) => setTimeout(resolve, rest));
      }
    } finally {
      running = false;
    }
  };
}

export function startRefreshing() {
  let listening = null;
  let ticks = 0;
  let floodedUntil = 0;
  let received = 0;

  function flooded() {
    floodedUntil = ticks + FLOOD_TICKS;
    listenOrNot();
  }

  function listenOrNot() {
    const wanted = document.hasFocus() && ticks >= floodedUntil;
    if (wanted === Boolean(listening)) return;
    listening?.abort();
    listening = wanted ? new AbortController() : null;
    if (!wanted) return;
    const onFrame = () => (++received > FLOOD ? flooded() : refreshViews());
    const options = {
      query: { topic: TOPICS },
      signal: listening.signal,
      onOpen: refreshViews,
      onFrame,
    };
    follow("v1/events", options).catch(flooded);
  }

  setInterval(() => {
    ticks += 1;
    received = 0;
    listenOrNot();
    if (ticks % QUIET_TICKS === 0 || (!document.hidden && (!listening || isDisconnected())))
      refreshViews();
  }, TICK_MS);
  document.addEventListener("visibilitychange", refreshViews);
  listenOrNot();
}

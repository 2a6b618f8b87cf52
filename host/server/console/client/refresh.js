// Tells the views when to read again.
//
// Views never fold the bus into state of their own: they read one page from the server, so their
// cost does not grow with the number of sessions or events. The bus only says "now". Where it
// would say so all the time, or a connection cannot be spared, a timer says it instead.

import { isTroubled } from "./connection.js";
import { follow } from "./stream.js";

const TOPICS = [
  "session.*",
  "turn.started",
  "turn.finished",
  "tool.started",
  "tool.finished",
  "approval.*",
];
const TICK_MS = 1000;
const QUIET_TICKS = 15; // between reads when nothing seems to happen, or nobody is looking
const FLOOD = 200; // events in one tick
const FLOOD_TICKS = 30;
const READ_GAP_MS = 250;

const listeners = new Set();

export function onPulse(listener, signal) {
  listeners.add(listener);
  signal?.addEventListener("abort", () => listeners.delete(listener));
}

export function pulse() {
  for (const listener of listeners) listener();
}

/** A function that asks for `read`. One runs at a time, and a slow one is run less often. */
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

export function startPulse() {
  let listening = null;
  let ticks = 0;
  let floodedUntil = 0;
  let heard = 0;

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
    const onFrame = () => (++heard > FLOOD ? flooded() : pulse());
    const options = { query: { topic: TOPICS }, signal: listening.signal, onOpen: pulse, onFrame };
    follow("v1/events", options).catch(flooded);
  }

  setInterval(() => {
    ticks += 1;
    heard = 0;
    listenOrNot();
    if (ticks % QUIET_TICKS === 0 || (!document.hidden && (!listening || isTroubled()))) pulse();
  }, TICK_MS);
  document.addEventListener("visibilitychange", pulse);
  listenOrNot();
}

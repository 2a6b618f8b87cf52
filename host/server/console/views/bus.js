// The live bus. Every event is counted, but only the newest are kept, and only those are parsed.

import { parse } from "../client/json.js";
import { follow } from "../client/stream.js";
import { isAimedAt } from "../operations/steady.js";
import { batched, h, patch } from "../ui/dom.js";
import { clock, counted, literal, oneLine, whole } from "../ui/format.js";
import { href } from "../ui/routes.js";
import { empty, heading, sessionLink } from "../ui/widgets.js";

const KEPT = 200;
const BUSY_RATE = 100; // events a second; past it, rows would change faster than anyone reads
const LONGEST_DATA = 20_000;
const PRESETS = ["**", "session.*", "turn.finished", "tool.*", "approval.*", "actor.restarted"];

export function showBus(root, { topic = "**" }, signal) {
  const filter = h("input", {
    value: topic,
    "aria-label": "Topic pattern",
    spellcheck: "false",
    autocomplete: "off",
  });
  const presets = h("div.presets");
  const pause = h("button", { onclick: () => setPaused(!paused) }, "Pause");
  const tally = h("span.tally");
  const problem = h("p.problem", { role: "alert" });
  const list = h("div.sheet.events");
  const repaint = batched(paint);
  let listening, frames, seen, missed, counter, rate, connected, paused;

  function listen(pattern) {
    listening?.abort();
    listening = new AbortController();
    [frames, seen, missed, counter, rate, connected] = [[], 0, 0, 0, 0, false];
    filter.value = pattern;
    problem.textContent = "";
    history.replaceState(null, "", href("bus", { topic: pattern }));
    patch(
      presets,
      PRESETS.map((each) =>
        h(
          "button.quiet",
          { "aria-pressed": String(each === pattern), onclick: () => listen(each) },
          each,
        ),
      ),
    );
    list.replaceChildren();
    setPaused(false);
    const query = { topic: pattern.split(/\s+/) };
    follow("v1/events", {
      query,
      signal: AbortSignal.any([signal, listening.signal]),
      onOpen,
      onFrame,
    }).catch((error) => (problem.textContent = error.message));
  }

  function onOpen() {
    if (connected)
      keep({ notice: "The stream was interrupted here. Events from that time are not shown." });
    connected = true;
    repaint();
  }

  function onFrame(frame) {
    if (frame.type === "bus.gap") missed += parse(frame.data).data.missed;
    else seen += 1;
    keep(frame);
    if (rate < BUSY_RATE && seen - counter < BUSY_RATE) repaint();
  }

  function keep(frame) {
    if (frames.push(frame) >= 2 * KEPT) frames = frames.slice(-KEPT);
  }

  function setPaused(wanted) {
    paused = wanted;
    pause.textContent = paused ? "Resume" : "Pause";
    repaint();
  }

  function paint() {
    const isHeld = !paused && isAimedAt(list, ".event");
    patch(
      tally,
      `${counted(seen, "event")} · ${isHeld ? "held" : `${whole(rate)}/s`}`,
      seen > KEPT && ` · newest ${KEPT} shown`,
      missed > 0 && ` · ${whole(missed)} missed`,
    );
    if (paused || isHeld) return;
    const rows = frames
      .slice(-KEPT)
      .reverse()
      .map((frame) => (frame.row ??= row(frame, () => setPaused(true))));
    if (!rows.length)
      return patch(
        list,
        connected && empty("Listening", "Events that match appear here as they happen."),
      );
    for (const old of [...list.children]) if (!rows.includes(old)) old.remove();
    list.prepend(...rows.filter((each) => !each.parentNode));
  }

  const timer = setInterval(() => {
    [rate, counter] = [seen - counter, seen];
    repaint();
  }, 1000);
  signal.addEventListener("abort", () => clearInterval(timer));

  function onsubmit(event) {
    event.preventDefault();
    listen(filter.value.trim() || "**");
  }

  root.append(
    heading(
      "Bus",
      "Events as they are published, newest first. * matches one segment of a topic and ** the rest.",
      tally,
      pause,
    ),
    h(
      "div.toolbar",
      null,
      h("form", { onsubmit }, filter, h("button", null, "Filter")),
      presets,
      problem,
    ),
    list,
  );
  listen(topic);
}

function row(frame, onOpen) {
  if (frame.notice) return h("p.note", { "data-tone": "warn" }, h("span", null, frame.notice));
  const event = parse(frame.data);
  const details = h(
    "details.event",
    null,
    h(
      "summary",
      null,
      h("span.faint", null, clock(event.at)),
      h("span.topic", { "data-family": event.topic.split(".")[0] }, event.topic),
      h("span.faint", null, event.session_id),
      h("span", null, oneLine(event.data)),
    ),
  );
  details.ontoggle = () => {
    if (!details.open) return;
    onOpen();
    if (details.children.length > 1) return;
    const text = literal(event);
    const cut =
      text.length > LONGEST_DATA && `\n… ${whole(text.length - LONGEST_DATA)} more characters`;
    const link = event.session_id && sessionLink(event.session_id, "Open the session");
    details.append(h("div", null, h("pre", null, text.slice(0, LONGEST_DATA), cut), link));
  };
  return details;
}

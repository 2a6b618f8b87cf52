// The named subscriptions with their lag, and the parked events of one.

import { parked, settleParked, subscriptions } from "../client/operations.js";
import { figures, Sheet } from "../operations/sheet.js";
import { ask, attempt } from "../ui/dialogs.js";
import { h } from "../ui/dom.js";
import { counted, oneLine, when, whole } from "../ui/format.js";
import { href } from "../ui/routes.js";
import { empty, exactly, heading, sessionLink, time } from "../ui/widgets.js";

const READ_MS = 2000;
const MOST_PARKED = 100;

export function showSubscriptions(root, { id }, signal) {
  if (id) showOne(root, id, signal);
  else showAll(root, signal);
}

function showAll(root, signal) {
  const draw = (items) =>
    sheet.table({
      title: "Named subscriptions",
      none: "There are none. bus.attach(pattern, callback, name=…) makes one.",
      columns: ["Name", "Pattern", "Lag", "Held sessions", "Parked"],
      items,
      keyOf: (each) => each.name,
      cells: (each) => [
        h("a", { href: href("subscriptions", { id: each.name }) }, each.name),
        h("code", null, each.pattern),
        whole(each.lag),
        warning(each.held),
        warning(each.parked),
      ],
    });
  const what = "The subscriptions";
  const sheet = new Sheet({ what, read: subscriptions, draw, every: READ_MS, signal });
  const about =
    "Lag counts the events that are neither handled nor parked. Open one to retry or discard.";
  root.append(heading("Subscriptions", about), sheet.element);
}

function showOne(root, name, signal) {
  const sheet = new Sheet({ what: "The subscription", read, draw, every: READ_MS, signal });

  async function read() {
    const info = (await subscriptions()).find((each) => each.name === name);
    return { info, events: info?.parked ? await parked(name, MOST_PARKED) : [] };
  }

  function draw({ info, events }) {
    if (!info) return empty("No such subscription", "It may have been dropped.");
    const all = (label, act) =>
      h("button", { disabled: !info.parked, onclick: () => act() }, label);
    return [
      figures({
        Lag: whole(info.lag),
        "Held sessions": whole(info.held),
        Parked: whole(info.parked),
      }),
      h("p.buttons", null, all("Retry all", retry), all("Discard all", discard)),
      sheet.table({
        title: "Parked events",
        more: info.parked > events.length && `The oldest ${whole(events.length)}`,
        none: "Nothing is parked.",
        columns: ["Event", "Session", "Error", "Data"],
        items: events,
        keyOf: (event) => `${event.seq} ${event.session_id}`,
        cells: (event) => [
          [h("p", null, event.topic), time(event.at, when(event.at))],
          sessionLink(event.session_id),
          [event.error, h("p.faint", null, counted(event.attempts, "attempt"))],
          h("code", null, oneLine(event.data)),
        ],
        actions: (event) => [
          ["Show", () => show(event)],
          ["Retry", () => retry(event.session_id)],
          ["Discard", () => discard(event.session_id)],
        ],
      }),
    ];
  }

  function retry(session) {
    return attempt("retry", settleParked(name, "retry", session)).then(sheet.refresh);
  }

  function discard(session) {
    const whose = session ? `of the session ${session}` : "of every session";
    return ask({
      title: "Discard parked events?",
      body: h("p", null, `${name} will never get any parked event ${whose}.`),
      verb: "Discard",
      danger: true,
      submit: () => settleParked(name, "discard", session),
    }).then(sheet.refresh);
  }

  const about = "A row's Retry and Discard act on all the parked events of its session.";
  root.append(
    heading(name, about, h("a", { href: "#/subscriptions" }, "All subscriptions")),
    sheet.element,
  );
}

function show({ topic, data }) {
  return ask({ title: topic, body: h("pre", { tabindex: 0 }, exactly(data ?? null)) });
}

const warning = (count) => h(count ? "span.some" : "span.faint", null, whole(count));

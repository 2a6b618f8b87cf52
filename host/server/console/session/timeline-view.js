// A turn's model requests, calls, steps and waits as bars on one time axis.

import { h } from "../ui/dom.js";
import { beginning, cost, duration, short, tokensOf, when } from "../ui/format.js";
import { badge, sessionLink, time } from "../ui/widgets.js";

const STATUSES = {
  running: ["Running", "busy"],
  completed: ["Completed", "good"],
  cancelled: ["Cancelled", "plain"],
  failed: ["Failed", "bad"],
};

export function turnView({ id, text, start, end, status = "running", usage, spans, isWhole }) {
  const now = Math.max(Date.now(), ...spans.map((span) => Date.parse(span.end ?? span.start)));
  const [from, to] = [Date.parse(start), end ? Date.parse(end) : now];
  const percent = (ms) => `${(100 * ms) / Math.max(1, to - from)}%`;

  function row({ key, kind, label, start, end, outcome = "ok", usage, child }) {
    const [left, right] = [Date.parse(start), end ? Date.parse(end) : to];
    const style = { marginLeft: percent(left - from), width: percent(right - left) };
    const name = beginning(label);
    return h(
      "tr",
      { key, "data-kind": kind },
      h(
        "th",
        { scope: "row", title: name },
        child ? sessionLink(child, name) : name,
        outcome !== "ok" && h("span.problem", null, ` ${outcome.replace("_", " ")}`),
      ),
      h("td.track", { title: `From ${when(start)}` }, h("div", { style })),
      h("td", null, duration(left, right), !end && " so far"),
      h("td", null, spent(usage)),
    );
  }

  return h(
    "article.turn",
    { key: id },
    h(
      "header",
      null,
      h("strong", null, beginning(text) || "Turn"),
      time(start, when(start)),
      h("span", null, isWhole ? duration(from, to) : "Began earlier"),
      usage && h("span", null, spent(usage)),
      badge(...STATUSES[status]),
    ),
    h(
      "table",
      { "aria-label": "Steps, with their durations and costs" },
      h("tbody", null, spans.map(row)),
    ),
  );
}

function spent(usage) {
  if (usage?.cost != null) return cost(usage);
  return tokensOf(usage) > 0 && `${short(tokensOf(usage))} tokens`;
}

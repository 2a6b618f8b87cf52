// The panel beside a conversation: context, usage, todos, timers, sub-agents and the record.

import { h, singleClick } from "../ui/dom.js";
import {
  beginning,
  cost,
  dateAndTime,
  dueText,
  literal,
  short,
  tokensOf,
  whole,
} from "../ui/format.js";
import { fields, isRunning, sessionLink, stateBadge } from "../ui/widgets.js";
import { cancelTimer } from "./session-actions.js";

const MOST_TIMERS = 20;
const LEFT_OUT = "greenroom.left_out";
const TODO_STATES = {
  pending: "To do",
  in_progress: "In progress",
  completed: "Done",
  failed: "Failed",
};

export function sessionFacts({ info, status, timers, children }) {
  const { usage, todos } = info;
  const { [LEFT_OUT]: leftOut, ...metadata } = info.metadata;
  const done = todos.filter((todo) => todo.status === "completed").length;
  const below = children?.sessions ?? [];
  // A sub-agent's usage joins its parent's when its turn ends.
  const isPartial = below.some(isRunning) || (children?.cursor && isRunning(info));
  return [
    status?.model != null &&
      section("Context", status.percent != null && `${Math.round(status.percent)}%`, gauge(status)),
    section(
      "Usage",
      isPartial ? "without running sub-agents" : below.length > 0 && "with sub-agents",
      pairs({
        Cost: h("strong", null, usage.estimated && usage.cost != null && "about ", cost(usage)),
        "Tokens in": whole(usage.prompt_tokens ?? 0),
        "Read from cache": usage.cache_read_tokens && whole(usage.cache_read_tokens),
        "Tokens out": whole(usage.completion_tokens ?? 0),
        Turns: whole(info.turn_count),
        Queued: status?.queued_inputs,
      }),
    ),
    leftOut &&
      section("Left out", "by the import", h("ul", null, Object.entries(leftOut).map(omission))),
    todos.length > 0 &&
      section("Todos", `${done} of ${todos.length}`, h("ul.todos", null, todos.map(todo))),
    timers.length > 0 &&
      section(
        "Timers",
        timers.length > MOST_TIMERS && `next ${MOST_TIMERS} of ${whole(timers.length)}`,
        h(
          "ul.timers",
          null,
          timers.slice(0, MOST_TIMERS).map((each) => timer(info, each)),
        ),
      ),
    below.length > 0 &&
      section(
        "Sub-agents",
        children.cursor && `latest ${below.length}`,
        h("ul.children", null, below.map(child)),
      ),
    section(
      "Session",
      null,
      pairs({
        Agent: info.agent,
        Tenant: info.tenant,
        Model:
          status?.model &&
          (status.provider === status.model ? status.model : `${status.provider}:${status.model}`),
        Id: h("code", null, info.id),
        "Forked from": info.forked_from && sessionLink(info.forked_from),
        Created: dateAndTime(info.created_at),
        Kept: info.incognito && "in memory only",
      }),
    ),
    Object.keys(metadata).length > 0 && section("Metadata", null, fields(metadata)),
  ];
}

function section(title, aside, body) {
  return h(
    "section",
    { key: title },
    h("header", null, h("h2", null, title), h("span", null, aside)),
    body,
  );
}

function pairs(values) {
  const given = Object.entries(values).filter(([, value]) => value);
  return h(
    "dl.pairs",
    null,
    given.map(([name, value]) => [h("dt", null, name), h("dd", null, value)]),
  );
}

function gauge({ tokens_used: used, tokens_max: most, level }) {
  if (!most) return h("p.faint", null, `${short(used)} tokens; the model’s limit is unknown`);
  return [
    h("progress", { max: most, value: used, "data-level": level, "aria-label": "Context used" }),
    h("p.faint", null, `${short(used)} of ${short(most)} tokens`),
  ];
}

const omission = ([kind, count]) => h("li", null, `${literal(kind)} (${literal(count)})`);

function todo({ content, status, active_form }) {
  return h(
    "li",
    { "data-status": status },
    h("span.mark", { role: "img", "aria-label": TODO_STATES[status] }),
    (status === "in_progress" && active_form) || content,
  );
}

function timer(info, each) {
  const { turn_id, at, text, cron, zone } = each;
  const onclick = singleClick(() => cancelTimer(info, each));
  return h(
    "li",
    { key: turn_id },
    h("div", null, beginning(text, 100), h("p.faint", null, dueText(at, cron, zone))),
    h("button.quiet", { onclick }, "Cancel"),
  );
}

function child(info) {
  return h(
    "li",
    { key: info.id },
    sessionLink(info.id, info.title || info.agent),
    tokensOf(info.usage) > 0 && info.usage.cost != null && h("span.faint", null, cost(info.usage)),
    stateBadge(info),
  );
}

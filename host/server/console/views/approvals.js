// The calls and questions that wait for an answer in any session: their count, and their view.

import * as api from "../client/api.js";
import { report } from "../client/connection.js";
import { coalesced, onRefresh } from "../client/refresh.js";
import { Deck } from "../session/deck.js";
import { h, patch } from "../ui/dom.js";
import { counted, nameOf, whole } from "../ui/format.js";
import { href } from "../ui/routes.js";
import { empty, heading } from "../ui/widgets.js";

const MOST = 50; // cards of each kind
const MOST_QUESTIONS = 200; // the server has no count of them, so they are read to be counted
const AGES = new Map([
  ["", "Any age"],
  ["5", "Over 5 minutes"],
  ["60", "Over an hour"],
  ["1440", "Over a day"],
]);

let waiting = null; // in all sessions: `{calls, questions, hasMore}`
let onCount = null;

// Every view has the count, so it also shows whether the store answers. Streams and awake sessions
// answer from memory, and would make the page look live while PostgreSQL is away.
const recount = coalesced(async () => {
  try {
    const [calls, questions] = await Promise.all([
      api.countApprovals(),
      api.allQuestions(MOST_QUESTIONS + 1),
    ]);
    report("store", true);
    const hasMore = questions.length > MOST_QUESTIONS;
    waiting = { calls, questions: questions.slice(0, MOST_QUESTIONS), hasMore };
    const total = calls + waiting.questions.length;
    const count = total ? `${whole(total)}${hasMore ? "+" : ""}` : "";
    document.getElementById("waiting").textContent = count;
    document.title = count ? `(${count}) greenroom` : "greenroom";
  } catch (error) {
    report("store", Boolean(error.permanent));
    return onCount?.(error);
  }
  await onCount?.();
});

export function watchApprovals() {
  onRefresh(recount);
  recount();
}

export function showApprovals(root, { tenant = "", tool = "", age = "" }, signal) {
  const tally = h("p.tally", { role: "status" }, "Loading…");
  const blank = h("div.blank");
  const names = new Map(); // of sessions
  const deck = new Deck({ originOf: ({ session_id: id }) => names.get(id) ?? id, signal });
  const form = filterForm({ tenant, tool, age }, (chosen) => {
    history.replaceState(null, "", href("approvals", chosen));
    [filters, shown] = [chosen, []];
    deck.clear();
    recount();
  });
  let filters = { tenant, tool, age };
  let shown = [];

  const findNames = coalesced(async () => {
    const ids = new Set(shown.map((each) => each.session_id));
    if (names.size > 20 * MOST) names.clear();
    const name = (info) => (info.parent && !info.title ? `Sub-agent ${info.agent}` : nameOf(info));
    for (const id of ids) {
      if (names.has(id) || signal.aborted) continue;
      names.set(id, await api.sessionInfo(id).then(name, () => id));
      deck.showDetails();
    }
  }, signal);

  async function load() {
    const [asked, query] = [filters, queryOf(filters)];
    const [calls, matches] = await Promise.all([
      api.allApprovals(MOST, query ?? {}),
      query ? api.countApprovals(query) : waiting.calls,
    ]);
    if (asked !== filters || signal.aborted) return;
    shown = [...calls.slice(0, MOST), ...(query ? [] : waiting.questions.slice(0, MOST))];
    deck.show(shown);
    patch(tally, query ? matchText(matches) : waitingText());
    patch(blank, !shown.length && nothing(query));
    suggest(form, calls);
    findNames();
  }

  function fail(error) {
    patch(tally, h("span.problem", { title: error.message }, `Not loaded: ${error.message}`));
  }

  root.append(
    heading("Approvals", "Tool calls and questions that wait for an answer, oldest first."),
    h("div.approval-filters", null, form, tally),
    deck.element,
    blank,
  );
  onCount = (error) => (error ? fail(error) : load().catch(fail));
  signal.addEventListener("abort", () => (onCount = null));
  recount();
}

/** The API's filters for those of the form, or null if there are none. */
function queryOf({ tenant, tool, age }) {
  const minutes = AGES.has(age) && Number(age);
  const before = minutes && new Date(Date.now() - minutes * 60_000).toISOString();
  const given = Object.entries({ tenant, tool, before }).filter(([, value]) => value);
  return given.length ? Object.fromEntries(given) : null;
}

function filterForm(values, onChange) {
  const box = (name, label) => [
    h("input", {
      name,
      value: values[name],
      list: `${name}s-that-wait`,
      placeholder: label,
      "aria-label": `Only this ${name}`,
      autocomplete: "off",
    }),
    h("datalist", { id: `${name}s-that-wait` }),
  ];
  const ages = [...AGES].map(([value, label]) =>
    h("option", { value, selected: value === values.age }, label),
  );
  const onchange = () => {
    const entries = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
    onChange(Object.fromEntries(entries));
  };
  const form = h(
    "form",
    { onchange, onsubmit: (event) => event.preventDefault() },
    h("select", { name: "age", "aria-label": "Age" }, ages),
    box("tenant", "Any tenant"),
    box("tool", "Any tool"),
  );
  return form;
}

function suggest({ elements }, calls) {
  const options = (field) =>
    [...new Set(calls.map((call) => call[field]))].map((value) => value && h("option", { value }));
  patch(elements.tenant.list, options("tenant"));
  patch(elements.tool.list, options("name"));
}

function waitingText() {
  const { calls, questions, hasMore } = waiting;
  const asked =
    questions.length > 0 &&
    ` and ${hasMore ? "over " : ""}${counted(questions.length, "question")}`;
  return [counted(calls, "call"), asked, " waiting", cut(Math.max(calls, questions.length))];
}

const matchText = (count) => [`${whole(count)} of ${counted(waiting.calls, "call")}`, cut(count)];
const cut = (count) => count > MOST && ` · the oldest ${MOST} are shown`;

function nothing(isFiltered) {
  return isFiltered
    ? empty("No call matches", "A tenant or a tool is matched whole. Filters leave questions out.")
    : empty(
        "Nothing is waiting",
        "A question, or a tool call that needs approval, appears here, from any session.",
      );
}

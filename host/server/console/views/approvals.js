// The calls and questions that wait for an answer in any session: their count, and their view.

import * as api from "../client/api.js";
import { coalesced, onRefresh } from "../client/refresh.js";
import { approvalCard } from "../session/approval-card.js";
import { questionCard } from "../session/question-card.js";
import { h, patch } from "../ui/dom.js";
import { nameOf } from "../ui/format.js";
import { empty, failure, heading } from "../ui/widgets.js";

const MOST = 50;

let pending = null;
let hasMore = false;
let problem = null;
let repaint = null;

const refresh = coalesced(async () => {
  try {
    const both = await Promise.all([api.allApprovals(MOST + 1), api.allQuestions(MOST + 1)]);
    hasMore = both.some((some) => some.length > MOST);
    [pending, problem] = [both.flatMap((some) => some.slice(0, MOST)), null];
  } catch (error) {
    problem = error;
  }
  const count = hasMore ? `${pending.length}+` : pending?.length || "";
  document.getElementById("waiting").textContent = count;
  document.title = count ? `(${count}) greenroom` : "greenroom";
  repaint?.();
});

export function watchApprovals() {
  onRefresh(refresh);
  refresh();
}

export function showApprovals(root, _route, signal) {
  const body = h("div.sheet.cards");
  let names = new Map();

  const findNames = coalesced(async () => {
    const ids = new Set(pending?.map((each) => each.session_id));
    names = new Map([...names].filter(([id]) => ids.has(id)));
    for (const id of ids) {
      if (names.has(id) || signal.aborted) continue;
      const name = (info) =>
        info.parent && !info.title ? `Sub-agent ${info.agent}` : nameOf(info);
      names.set(id, await api.sessionInfo(id).then(name, () => id));
    }
    paint();
  }, signal);

  function paint() {
    if (problem && (problem.status || !pending))
      return patch(body, failure("Approvals did not load", problem, refresh));
    if (!pending) return patch(body, h("p.empty", null, "Loading…"));
    patch(
      body,
      pending.map((each) => {
        const card = "call_id" in each ? approvalCard : questionCard;
        return card(each, names.get(each.session_id) ?? each.session_id);
      }),
      hasMore && h("p.faint", null, "More are waiting. They appear as these are answered."),
      !pending.length &&
        empty(
          "Nothing is waiting",
          "A question, or a tool call that needs approval, appears here, from any session.",
        ),
    );
  }

  root.append(
    heading("Approvals", "Tool calls and questions that wait for an answer, in every session."),
    body,
  );
  repaint = () => {
    paint();
    findNames();
  };
  signal.addEventListener("abort", () => (repaint = null));
  repaint();
}

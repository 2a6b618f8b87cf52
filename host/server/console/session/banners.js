// What stands between a session and its next step: a problem, a state, or a wait.

import { h, singleClick } from "../ui/dom.js";
import { duration, waitText, when } from "../ui/format.js";
import { command, sendSignal } from "./session-actions.js";

const MOST_WAITS = 20;
const WAITS = {
  model: ({ name, error }) => [`Waiting for ${name}`, !error && "All its slots are in use."],
  reply: ({ name }) => [`Waiting for a reply from ${name}`],
  quota: ({ name }) => [`Waiting for room in the tenant’s quota (${name})`],
};
const HELD = "It goes on when the server starts with code that fits, or you can cancel the turn.";

/** A damaged session is read only up to the damage, so a turn that has ended may look open. */
export const isDamaged = (status) => /^session .* is damaged \(/s.test(status?.problem ?? "");
export const isHeld = (status) => Boolean(status?.problem && status.turn_id) && !isDamaged(status);

/** Approvals and questions have cards instead. */
export function waitBanners(id, waits) {
  const shown = waits.filter(({ kind }) => kind !== "approval" && kind !== "question");
  return shown.slice(0, MOST_WAITS).map((wait) => {
    const { kind, name, since, until, error } = wait;
    if (!WAITS[kind])
      return banner(".wait", waitText(name, until), name && "Send signal", () =>
        sendSignal(id, name),
      );
    const [what, why] = WAITS[kind](wait);
    const lasted = since ? ` since ${when(since)} (${duration(since, Date.now())})` : "";
    const text = [`${what}${lasted}.`, why, error && `Last error: ${error}`];
    return banner(".wait.warn", text.filter(Boolean).join(" "));
  });
}

/** Why the session takes no input or makes no progress, and the way out. */
export function obstacle({ info, status, readError, streamError }) {
  const offer = (kind, text, label) =>
    banner(kind, text, label, () => command(info.id, label.toLowerCase()));
  if (info.archived) return offer("", "This session is archived and read-only.", "Unarchive");
  if (info.state === "closed") return offer("", "This session is closed.", "Restore");
  if (isHeld(status))
    return banner(".bad", `This turn is held: ${status.problem.replace(/\.$/, "")}. ${HELD}`);
  const problem = status?.problem ?? streamError ?? readError;
  return problem && offer(".bad", problem, problem.startsWith("quarantined") && "Unquarantine");
}

function banner(classes, text, label, act) {
  const button = label && h("button", { onclick: singleClick(act) }, label);
  return h(`p.banner${classes}`, null, h("span", null, text), button);
}

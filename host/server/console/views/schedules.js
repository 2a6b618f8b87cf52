// The schedules and timers of all sessions.

import { timers } from "../client/operations.js";
import { sessionCell, Sheet } from "../operations/sheet.js";
import { cancelTimer } from "../session/session-actions.js";
import { h } from "../ui/dom.js";
import { beginning, dateAndTime } from "../ui/format.js";
import { badge, heading, time } from "../ui/widgets.js";

const READ_MS = 5000;
const MOST = 200;

export function showSchedules(root, _route, signal) {
  const read = () => timers(MOST);
  const sheet = new Sheet({ what: "The schedules", read, draw, every: READ_MS, signal });

  function draw(items) {
    return sheet.table({
      title: "Due next",
      more: items.length === MOST && `The first ${MOST}`,
      none: "No session has a schedule or a timer.",
      columns: ["Due", "Repeats", "Session", "Message"],
      items,
      keyOf: ({ session_id, timer }) => `${timer.turn_id} ${session_id}`,
      cells: ({ session_id, title, timer, paused }) => [
        paused ? badge("Paused", "plain") : time(timer.at, dateAndTime(timer.at)),
        timer.cron ? [h("code", null, timer.cron), h("p.faint", null, timer.zone)] : "Once",
        sessionCell({ session_id, title }),
        beginning(timer.text),
      ],
      actions: ({ session_id: id, title, timer }) => [
        ["Cancel", () => cancelTimer({ id, title }, timer).then(sheet.refresh)],
      ],
    });
  }

  const about =
    "Messages that wait for their time. An archived, closed or quarantined session's are paused.";
  root.append(heading("Schedules", about), sheet.element);
}

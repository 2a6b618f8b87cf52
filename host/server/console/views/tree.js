// Supervision: what needs an operator, and the tree. Mailboxes change without any event.

import { command } from "../client/api.js";
import { ifAllowed, problems, tree } from "../client/operations.js";
import { figures, sessionCell, Sheet } from "../operations/sheet.js";
import { failuresIn, total, treeTable } from "../operations/tree-table.js";
import { attempt } from "../ui/dialogs.js";
import { h } from "../ui/dom.js";
import { counted, when, whole } from "../ui/format.js";
import { badge, heading, sessionLink, time } from "../ui/widgets.js";

const READ_MS = 1000;
const MOST_SESSIONS = 20;
const MOST_PROBLEMS = 100;
const KINDS = {
  quarantined: ["Quarantined", "Mend the cause, then unquarantine it."],
  held: ["Held", "Deploy code that fits the run, or open the session and cancel its turn."],
  damaged: ["Damaged", "Stop the server, and run greenroom repair."],
};

export function showTree(root, _route, signal) {
  const folded = new Set();
  const read = () => Promise.all([problems(MOST_PROBLEMS), ifAllowed(tree(MOST_SESSIONS))]);
  const sheet = new Sheet({ what: "Supervision", read, draw, every: READ_MS, signal });

  function draw([stuck, running]) {
    if (!running)
      return [sessions(stuck), h("p.faint", null, "Only the operator sees the actors.")];
    const states = new Map(stuck.map((each) => [each.session_id, KINDS[each.kind][0]]));
    const about = `With the ${MOST_SESSIONS} awake sessions that have the most restarts and mail`;
    return [
      figures({
        "Sessions awake": whole(running.awake),
        Restarts: whole(total(running.root, "restarts")),
        "Messages in mailboxes": whole(total(running.root, "mailbox")),
      }),
      sessions(stuck),
      actors(failuresIn(running.root)),
      h(
        "section.actors",
        { "aria-label": "Tree" },
        h("header", null, h("h2", null, "Tree"), h("span.faint", null, about)),
        treeTable(running.root, { folded, stuck: states, repaint: () => sheet.paint() }),
      ),
    ];
  }

  function sessions(items) {
    const release = (id) =>
      attempt("unquarantine it", command(id, "unquarantine")).then(sheet.refresh);
    return sheet.table({
      title: "Sessions that cannot go on",
      more: items.length === MOST_PROBLEMS && `The latest ${MOST_PROBLEMS}`,
      none: "No session is quarantined, held or damaged.",
      columns: ["Session", "State", "Reason", "Way back"],
      items,
      keyOf: (each) => each.session_id,
      cells: ({ session_id, title, kind, reason }) => [
        sessionCell({ session_id, title }),
        badge(KINDS[kind][0], "bad"),
        reason,
        KINDS[kind][1],
      ],
      actions: ({ session_id, kind }) =>
        kind === "quarantined" ? [["Unquarantine", () => release(session_id)]] : [],
    });
  }

  function actors(items) {
    return sheet.table({
      title: "Actors that have failed",
      none: "None has failed since the runtime started.",
      columns: ["Actor", "Failures", "Reason", "Last called by", "Way back"],
      items,
      keyOf: ({ host, name, kind }) => JSON.stringify([host, name, kind]),
      cells: (failure) => [
        failure.name,
        [h("p", null, counted(failure.count, "time")), time(failure.at, when(failure.at))],
        [h("p", null, failure.error), place(failure.where)],
        failure.session_id && sessionLink(failure.session_id),
        failure.given_up
          ? "Its supervisor gave up. Mend the cause, and restart the server."
          : "It starts again by itself, so mend the cause.",
      ],
    });
  }

  root.append(heading("Supervision", "What has failed, why, and the way back."), sheet.element);
}

/** The innermost file and line, with the whole path as its title. */
function place(where) {
  return h("code.faint", { title: where }, where.split(/ > |\//).at(-1));
}

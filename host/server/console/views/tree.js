// The supervision tree, read once a second: mailboxes change without any event.

import * as api from "../client/api.js";
import { coalesced } from "../client/refresh.js";
import { h, patch } from "../ui/dom.js";
import { whole } from "../ui/format.js";
import { badge, failure, heading, sessionLink } from "../ui/widgets.js";

const READ_MS = 1000;
const MOST_SESSIONS = 20;
const MOST_CHILDREN = 100;
const COLUMNS = ["Actor", "Kind", "State", "Restarts", "Mailbox"];

export function showTree(root, _route, signal) {
  const body = h("div.sheet", null, h("p.empty", null, "Loading…"));
  const folded = new Set();
  let picture = null;

  const refresh = coalesced(async () => {
    try {
      picture = await api.tree(MOST_SESSIONS);
      paint();
    } catch (error) {
      if (error.status || !picture) patch(body, failure("The tree did not load", error, refresh));
    }
  }, signal);

  function paint() {
    const { root, awake } = picture;
    patch(
      body,
      h(
        "dl.figures",
        null,
        figure("Sessions awake", awake),
        figure("Restarts", total(root, "restarts")),
        figure("Messages in mailboxes", total(root, "mailbox")),
      ),
      h(
        "table.tree",
        null,
        h(
          "thead",
          null,
          h(
            "tr",
            null,
            COLUMNS.map((name) => h("th", { scope: "col" }, name)),
          ),
        ),
        h("tbody", null, rows(root, [])),
      ),
    );
  }

  function rows(node, above) {
    const path = [...above, node.name];
    const key = JSON.stringify(path);
    const children = node.children ?? [];
    const open = !folded.has(key);
    const unlisted = children.length - MOST_CHILDREN;
    const onclick = () => {
      if (!folded.delete(key)) folded.add(key);
      paint();
    };
    const name = children.length
      ? h("button.fold", { "aria-expanded": String(open), onclick }, node.name)
      : h("span.leaf", null, node.kind === "SessionActor" ? sessionLink(node.name) : node.name);
    return [
      h(
        "tr",
        { key },
        h(
          "th",
          { scope: "row" },
          h(
            "div",
            null,
            above.map(() => h("span.indent")),
            name,
          ),
        ),
        h("td.faint", null, node.kind, unlisted > 0 && ` (${whole(unlisted)} children not shown)`),
        h("td", null, node.running ? badge("Running", "good") : badge("Down", "bad")),
        amount(node.restarts),
        amount(node.mailbox),
      ),
      open && children.slice(0, MOST_CHILDREN).map((child) => rows(child, path)),
    ];
  }

  const about = `Every supervised actor, and the ${MOST_SESSIONS} awake sessions with the most restarts and mail.`;
  root.append(heading("Supervision", about), body);
  const timer = setInterval(() => document.hidden || refresh(), READ_MS);
  signal.addEventListener("abort", () => clearInterval(timer));
  refresh();
}

const figure = (name, value) => h("div", null, h("dt", null, name), h("dd", null, whole(value)));
const amount = (number) => h(number ? "td.some" : "td.faint", null, whole(number));

/** The node of the sessions already counts all of them, listed or not. */
function total(node, field) {
  const children = node.kind === "Activations" ? [] : (node.children ?? []);
  return children.reduce((sum, child) => sum + total(child, field), node[field]);
}

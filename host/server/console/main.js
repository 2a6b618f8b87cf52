// Starts the console, and shows the view that the address names.
//
// A view is `show(root, route, signal)`. It fills `root`, and stops all it began when `signal` aborts.

import { startRefreshing } from "./client/refresh.js";
import { takeTokenFromLink } from "./client/token.js";
import { createSession } from "./session/session-actions.js";
import { h } from "./ui/dom.js";
import { currentRoute } from "./ui/routes.js";
import { bindTheme } from "./ui/theme.js";
import { empty } from "./ui/widgets.js";
import { showApprovals, watchApprovals } from "./views/approvals.js";
import { showBus } from "./views/bus.js";
import { showConversation } from "./views/conversation.js";
import { bindKeys } from "./views/keys.js";
import { showSchedules } from "./views/schedules.js";
import { SessionList } from "./views/session-list.js";
import { showSubscriptions } from "./views/subscriptions.js";
import { showTenants } from "./views/tenants.js";
import { showTree } from "./views/tree.js";

const VIEWS = new Map([
  ["approvals", showApprovals],
  ["tree", showTree],
  ["bus", showBus],
  ["subscriptions", showSubscriptions],
  ["schedules", showSchedules],
  ["tenants", showTenants],
]);

let shown = null;
let lastSession = "#/";

function showStart(root) {
  const create = h("button.primary", { onclick: createSession }, "Start a session");
  const hint = h("p.faint", null, "Press ", h("kbd", null, "?"), " for the keyboard shortcuts.");
  root.append(
    empty(
      "No session is open",
      "Pick one from the list to watch it live, or start a new one.",
      create,
      hint,
    ),
  );
}

function navigate() {
  takeTokenFromLink();
  const route = currentRoute();
  const id = route.name === "session" ? route.id : null;
  const tab = VIEWS.has(route.name) ? route.name : "sessions";
  const show = VIEWS.get(tab) ?? (id ? showConversation : showStart);
  const root = h("div.view");
  if (show === showStart && route.tenant) {
    list.startOver(route.tenant);
    history.replaceState(null, "", "#/"); // the filter is the operator's to change from here on
  }
  shown?.abort();
  shown = new AbortController();
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.dataset.view === tab ? "page" : null;
  }
  document.querySelector("nav a").href = tab === "sessions" ? "#/" : lastSession;
  if (tab === "sessions") lastSession = location.hash || "#/";
  document.body.classList.toggle("at-start", show === showStart);
  const main = document.getElementById("view");
  const hadFocus = main.contains(document.activeElement);
  main.replaceChildren(root);
  if (hadFocus) main.focus(); // or Tab would start again from the top of the page
  list.select(id);
  show(root, route, shown.signal);
}

takeTokenFromLink();
const list = new SessionList(document.getElementById("sessions"));
bindTheme(document.getElementById("theme"));
bindKeys(list);
document.getElementById("skip").onclick = () => document.getElementById("view").focus();
watchApprovals();
startRefreshing();
addEventListener("hashchange", navigate);
navigate();

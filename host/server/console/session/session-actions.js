// What an operator can do to a session as a whole.

import * as api from "../client/api.js";
import { refreshViews } from "../client/refresh.js";
import { once } from "../client/unconfirmed.js";
import { ask, attempt, checkbox, input, jsonBox } from "../ui/dialogs.js";
import { h, patch } from "../ui/dom.js";
import { beginning, nameOf } from "../ui/format.js";
import { openSession } from "../ui/routes.js";

export async function createSession() {
  const agents = h("select", { name: "agent" }, h("option", { value: "" }, "The default agent"));
  const options = (names) => names.map((name) => h("option", { value: name }, name));
  attempt(
    "list the agents",
    api.agentNames().then((names) => patch(agents, options(names))),
  );
  let made;
  await ask({
    title: "New session",
    body: [
      input("Title", "title", { placeholder: "Optional" }),
      h("label", null, "Agent", agents),
      input("Id", "id", { placeholder: "Random unless given" }),
      checkbox("Incognito: kept in memory only", "incognito"),
    ],
    verb: "Create",
    async submit({ title, agent, id, incognito }) {
      const details = { title, agent: agent || undefined, id: id || undefined };
      made = await api.createSession({ ...details, incognito: Boolean(incognito) });
    },
  });
  if (made) show(made);
}

export async function rename(info) {
  await ask({
    title: "Rename session",
    body: input("Title", "title", { value: info.title }),
    verb: "Rename",
    submit: ({ title }) => api.renameSession(info.id, title),
  });
  refreshViews();
}

/** Fork the whole history, or up to the message `through`. */
export async function fork(info, through) {
  const extent = through ? "up to this message" : "so far";
  let made;
  await ask({
    title: "Fork session",
    body: [
      h(
        "p",
        null,
        `A new session starts with the conversation ${extent}. This one is left as it is.`,
      ),
      input("Title", "title", { value: `${nameOf(info)} (fork)` }),
    ],
    verb: "Fork",
    submit: async ({ title }) => (made = await api.forkSession(info.id, { title, through })),
  });
  if (made) show(made);
}

export async function sendSignal(id, awaited = "") {
  await ask({
    title: "Send a signal",
    body: [
      input("Name", "name", { value: awaited, required: true }),
      jsonBox("Value", "value", "", { placeholder: "Optional JSON. Text needs quotes." }),
      input("Key", "key", { placeholder: "Optional. A repeat of it counts once." }),
    ],
    verb: "Send",
    submit({ name, value, key }) {
      const send = (key) => api.signal(id, name, value.trim() || "null", key);
      return key ? send(key) : once([id, name, value.trim()], send);
    },
  });
  refreshViews();
}

export async function addSchedule(id) {
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  await ask({
    title: "Schedule a message",
    body: [
      input("Text", "text", { required: true }),
      input("Cron expression", "cron", { required: true, placeholder: "0 9 * * MON-FRI" }),
      input("Time zone", "zone", { required: true, value: zone }),
    ],
    verb: "Schedule",
    submit: (details) => once([id, details], (key) => api.schedule(id, { ...details, key })),
  });
  refreshViews();
}

export function cancelTimer(info, { turn_id, text, cron }) {
  return ask({
    title: cron ? "Cancel this schedule?" : "Cancel this timer?",
    body: h("p", null, `“${beginning(text)}” will not be sent to ${nameOf(info)}.`),
    verb: "Do not send it",
    danger: true,
    submit: () => api.cancelTimer(info.id, turn_id),
  });
}

export function remove(info) {
  return ask({
    title: "Delete session",
    body: h(
      "p",
      null,
      `“${nameOf(info)}” and its sub-agents will be erased. This cannot be undone.`,
    ),
    verb: "Delete",
    danger: true,
    async submit() {
      await api.deleteSession(info.id);
      location.hash = "#/";
      refreshViews();
    },
  });
}

/** `verb` is archive, unarchive, restore or unquarantine. */
export function command(id, verb) {
  return attempt(verb, api.command(id, verb).finally(refreshViews));
}

function show(info) {
  openSession(info.id);
  refreshViews();
}

// With React, `useChat` takes the place of `state` and `AbstractChat`, and has the same options.
import { AbstractChat, DefaultChatTransport, lastAssistantMessageIsCompleteWithApprovalResponses } from "ai";

const signIn = async () => (await fetch("/sign-in", { method: "POST" })).json();
const { api, id } = await signIn();
const [log, alert, form] = document.querySelectorAll("main, [role=alert], form");

const state = new Proxy(
  {
    status: "ready",
    messages: JSON.parse(sessionStorage.getItem(id)) ?? [],
    snapshot: (value) => structuredClone(value),
    pushMessage: (message) => (state.messages = [...state.messages, message]),
    replaceMessage: (index, message) => (state.messages = state.messages.with(index, message)),
  },
  { set: (...change) => Reflect.set(...change) && (render(), true) },
);

const chat = new (class extends AbstractChat {})({
  id,
  state,
  transport: new DefaultChatTransport({
    api,
    headers: async () => ({ Authorization: `Bearer ${(await signIn()).token}` }),
  }),
  sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
});

// The server knows the last message by its id, so sending it again only replays its turn.
function catchUp() {
  if (chat.lastMessage.role === "assistant") chat.messages = chat.messages.slice(0, -1);
  chat.sendMessage();
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function view(part) {
  if (part.type === "text") return [part.text];
  if (part.type !== "dynamic-tool") return [];
  const call = `${part.toolName}(${JSON.stringify(part.input)})`;
  if (part.state !== "approval-requested") return [`${call}: ${part.output ?? part.state}\n`];
  const button = (label, approved) =>
    element("button", { onclick: () => chat.addToolApprovalResponse({ ...part.approval, approved }) }, label);
  return [call, button("Approve", true), button("Deny", false), "\n"];
}

function render() {
  sessionStorage.setItem(id, JSON.stringify(state.messages));
  log.replaceChildren(...state.messages.map((m) => element("p", { className: m.role }, ...m.parts.flatMap(view))));
  alert.replaceChildren(...(state.error ? [state.error.message, element("button", { onclick: catchUp }, "Retry")] : []));
  form.lastElementChild.disabled = ["submitted", "streaming"].includes(state.status);
}

form.onsubmit = (event) => {
  event.preventDefault();
  chat.sendMessage({ text: form.firstElementChild.value });
  form.reset();
};
render();
if (chat.lastMessage) catchUp();

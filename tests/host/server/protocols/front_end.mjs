// A front end with no screen, on a real client library: node front_end.mjs LIBRARY URL CHAT
// It takes one command a line, and prints what it would show after each change.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const [library, url, id] = process.argv.slice(2);
const require = createRequire(`${process.env.GREENROOM_TEST_CLIENTS_DIR}/`);
const exported = await import(pathToFileURL(require.resolve(library)));
const headers = { Authorization: `Bearer ${process.env.GREENROOM_TOKEN}` };
const print = (shown) => process.stdout.write(`${JSON.stringify(shown)}\n`);

function agUi({ HttpAgent }) {
  const agent = new HttpAgent({ url, headers, threadId: id });
  let last, error, request;
  const shown = () => ({ messages: agent.messages, last, error });
  agent.subscribe({
    onEvent: ({ event }) => void (last = event),
    onRunErrorEvent: ({ event }) => void (error = event.message),
    onMessagesChanged: ({ messages }) => void print({ messages }),
  });
  async function run(parameters) {
    [request, error] = [parameters, undefined];
    await agent.runAgent(parameters).catch((failure) => (error = failure.message));
  }
  function say(message, parameters) {
    agent.addMessage({ id: crypto.randomUUID(), ...message });
    return run(parameters);
  }
  const resume = (payloads) =>
    run({
      resume: agent.pendingInterrupts.map(({ id }, n) => ({
        interruptId: id,
        status: "resolved",
        payload: payloads[n],
      })),
    });
  const image = (value) => ({ type: "image", source: { type: "data", mimeType: "image/png", value } });
  return {
    shown,
    say,
    send: (text, png) => say({ role: "user", content: png ? [{ type: "text", text }, image(png)] : text }),
    approve: (...verdicts) => resume(verdicts.map((approved) => ({ approved }))),
    answer: (value) => resume([value]),
    recover: () => run(request),
  };
}

function aiSdk(ai) {
  const state = {
    status: "ready",
    messages: [],
    snapshot: structuredClone,
    pushMessage: (message) => state.replaceMessage(state.messages.length, message),
    replaceMessage(index, message) {
      state.messages = state.messages.toSpliced(index, 1, structuredClone(message));
      print({ messages: state.messages });
    },
  };
  const ranHere = [];
  const chat = new ai.AbstractChat({
    id,
    state,
    transport: new ai.DefaultChatTransport({ api: url, headers }),
    onToolCall: ({ toolCall }) => void ranHere.push(toolCall.toolName),
    sendAutomaticallyWhen: (chat) =>
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat) ||
      ai.lastAssistantMessageIsCompleteWithToolCalls(chat),
  });
  async function settled() {
    do await new Promise((resolve) => setTimeout(resolve, 10));
    while (["submitted", "streaming"].includes(chat.status));
  }
  const parts = (wanted) => chat.lastMessage.parts.filter(({ state }) => state === wanted);
  const file = (png) => ({ type: "file", mediaType: "image/png", url: `data:image/png;base64,${png}` });
  return {
    shown: () => ({ messages: chat.messages, error: chat.error?.message, ranHere }),
    send: (text, png) => chat.sendMessage({ text, files: png && [file(png)] }),
    async approve(...verdicts) {
      for (const { approval } of parts("approval-requested"))
        await chat.addToolApprovalResponse({ id: approval.id, approved: verdicts.shift() });
      await settled();
    },
    async answer(output) {
      const { toolCallId } = parts("input-available").find((part) => !part.providerExecuted);
      await chat.addToolOutput({ tool: "question", toolCallId, output });
      await settled();
    },
    recover() {
      if (chat.lastMessage.role === "assistant") chat.messages = chat.messages.slice(0, -1);
      return chat.sendMessage();
    },
    resume: () => chat.resumeStream(),
    regenerate: () => chat.regenerate(),
    edit: (text) => chat.sendMessage({ text, messageId: chat.messages[0].id }),
  };
}

const frontEnd = library === "@ag-ui/client" ? agUi(exported) : aiSdk(exported);
for await (const line of createInterface({ input: process.stdin })) {
  const [command, ...values] = JSON.parse(line);
  await frontEnd[command](...values);
  print({ ...frontEnd.shown(), done: true });
}

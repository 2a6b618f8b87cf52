"""Writes lines as Claude Code and Codex do, and reads back what an import made of them."""

import json

from greenroom import InvalidArgument, Runtime

AT = "2026-03-01T09:00:00.000Z"


def jsonl(*items, end="\n"):
    return "".join(json.dumps(item, ensure_ascii=False) + end for item in items)


async def exchanges(session):
    """Each call's name and result, having checked that the history is paired."""
    found, waiting, seen = [], {}, set()
    for message in await session.messages():
        if message.role == "tool":
            found.append((waiting.pop(message.call_id), message.result.outcome, message.text))
        else:
            assert not waiting
            waiting = {call.id: call.name for call in message.tool_calls}
            assert len(waiting) == len(message.tool_calls)
            assert seen.isdisjoint(waiting)
            seen.update(waiting)
    assert not waiting
    return found


async def check_refused_by_line_or_paired(items):
    async with Runtime(":memory:") as runtime:
        try:
            session = await runtime.sessions.import_text(jsonl(*items))
        except InvalidArgument as refusal:
            assert ", line " in str(refusal)
        else:
            await exchanges(session)


async def outline(session):
    """Each message as its text, followed by the names of the tools that it calls."""
    return [
        " ".join(filter(None, [message.text, *(f"{call.name}()" for call in message.tool_calls)]))
        for message in await session.messages()
    ]


async def context(session):
    return (await (await session.send("next")).result()).text.splitlines()[:-1]


async def left_out(session):
    return (await session.info()).left_out


def line(uuid, parent, kind, **more):
    links = {"parentUuid": parent, "isSidechain": False, "uuid": uuid}
    return links | {"type": kind, "sessionId": "s", "cwd": "/shop", "timestamp": AT} | more


def user(uuid, parent, content=None, **more):
    return line(uuid, parent, "user", message={"role": "user", "content": content or uuid}, **more)


def assistant(uuid, parent, block=None, reply=None, model="claude-x", **more):
    content = [block or {"type": "text", "text": uuid}]
    message = {"id": reply or f"msg_{uuid}", "role": "assistant", "model": model}
    usage = {"input_tokens": 5, "output_tokens": 2}
    return line(
        uuid, parent, "assistant", message=message | {"content": content, "usage": usage}, **more
    )


def tool_use(name):
    return {"type": "tool_use", "id": f"toolu_{name}", "name": name, "input": {"path": "a"}}


def tool_result(uuid, parent, name, content=None, **more):
    block = {"type": "tool_result", "tool_use_id": f"toolu_{name}", "content": content or uuid}
    return user(uuid, parent, [block | more], toolUseResult={"stdout": "again"})


def rollout(kind, **payload):
    return {"timestamp": AT, "type": kind, "payload": payload}


def said(role, *texts):
    kind = "output_text" if role == "assistant" else "input_text"
    content = [{"type": kind, "text": text} for text in texts]
    return {"type": "message", "role": role, "content": content}


def function_call(name):
    ids = {"id": f"fc_{name}", "call_id": f"call_{name}"}
    return {"type": "function_call", **ids, "name": name, "arguments": '{"path": "a"}'}


def function_output(name, output):
    return {"type": "function_call_output", "call_id": f"call_{name}", "output": output}


def reasoning(*texts):
    summary = [{"type": "summary_text", "text": text} for text in texts]
    return {"type": "reasoning", "summary": summary, "content": None, "encrypted_content": "gAAA"}


def items(*given):
    return [rollout("response_item", **item) for item in given]


CLAUDE_CODE = [
    {"type": "summary", "summary": "Of another session", "leafUuid": "elsewhere"},
    {"type": "file-history-snapshot", "messageId": "ask", "snapshot": {}},
    user("caveat", None, "<local-command-caveat>Ignore these</local-command-caveat>", isMeta=True),
    user("model", "caveat", "<command-name>/model</command-name>"),
    user("ask", "model", "Où est le bug ?"),
    assistant("think", "ask", {"type": "thinking", "thinking": "hm", "signature": "x"}, "msg_1"),
    assistant("looking", "think", reply="msg_1"),
    assistant("a", "looking", tool_use("Read"), "msg_1"),
    assistant("b", "a", tool_use("Grep"), "msg_1"),
    line("hook", "a", "progress", data={"type": "hook_progress"}),
    tool_result("read", "a", "Read"),
    assistant("c", "b", tool_use("Task"), "msg_1"),
    user("task", None, isSidechain=True),
    assistant("aside", "task", isSidechain=True),
    tool_result("done", "c", "Task"),
    tool_result("no match", "b", "Grep", is_error=True),
    line("todo", "no match", "attachment", attachment={"type": "todo_reminder"}),
    line("q", "todo", "attachment", attachment={"type": "queued_command", "prompt": "And test"}),
    assistant("limit", "q", model="<synthetic>", isApiErrorMessage=True),
    assistant("d", "limit", tool_use("Bash")),
    {"type": "custom-title", "customTitle": "Le bug", "sessionId": "s"},
    {"type": "ai-title", "aiTitle": "Finding a bug", "sessionId": "s"},
]

CODEX = [
    rollout("session_meta", id="s", cwd="/shop", model_provider="openai"),
    *items(
        said("developer", "<permissions instructions>Ask first</permissions instructions>"),
        said("user", "# AGENTS.md instructions for /shop", "<environment_context>sh"),
    ),
    rollout("turn_context", model="gpt-x"),
    *items(said("user", "Où est le bug ?")),
    rollout("event_msg", type="user_message", message="Où est le bug ?"),
    *items(reasoning("hm")),
    rollout("event_msg", type="agent_message", message="looking"),
    *items(said("assistant", "looking"), function_call("shell")),
    rollout("event_msg", type="token_count", info=None),
    *items(
        {"type": "custom_tool_call", "call_id": "p", "name": "apply_patch", "input": "*** Begin"},
        {"type": "custom_tool_call_output", "call_id": "p", "output": "patched"},
        function_output("shell", {"content": "no such file", "success": False}),
        {"type": "ghost_snapshot", "ghost_commit": {"id": "abc"}},
        {"type": "web_search_call", "status": "completed", "action": {"query": "bug"}},
        {"type": "local_shell_call", "call_id": "l", "action": {"command": ["ls"], "env": None}},
    ),
    rollout("event_msg", type="thread_name_updated", thread_name="Le bug"),
]

import json

import pytest

from greenroom import Image

from .transcripts import function_call, function_output, jsonl, left_out, outline, reasoning, said

ASK = {"role": "user", "content": "Where is A-17?"}
REPLY = [reasoning("a", "b"), said("assistant", "Looking"), function_call("f"), function_call("g")]
ITEMS = [ASK, *REPLY, function_output("g", "2"), function_output("f", "1"), said("assistant", "Hi")]
OUTLINE = ["Where is A-17?", "Looking f() g()", "1", "2", "Hi"]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ITEMS),
        jsonl(*ITEMS),
        json.dumps({"model": "m", "input": ITEMS}),
        json.dumps({"output": ITEMS[-1:], "input": ITEMS[:-1], "object": "response"}),
        json.dumps({"input": ASK["content"], "output": ITEMS[1:]}),
    ],
    ids=["list", "lines", "request", "request and response", "text request"],
)
async def test_the_items_of_one_reply_make_one_message(sessions, text):
    session = await sessions.import_text(text)
    assert await outline(session) == OUTLINE
    assert (await session.messages())[1].parts[0].text == "a\n\nb"
    assert await left_out(session) == {"encrypted reasoning": 1}


async def test_a_saved_response_says_that_its_request_is_missing(sessions):
    response = {"object": "response", "instructions": "Be brief.", "output": ITEMS[-1:]}
    session = await sessions.import_text(json.dumps(response | {"metadata": {"a": "b"}}))
    assert await outline(session) == ["Be brief.", "Hi"]
    assert (await session.info()).metadata == {
        "a": "b",
        "greenroom.left_out": {"earlier history": 1},
    }


async def test_two_answers_stay_two_messages(sessions):
    text = jsonl(said("assistant", "One"), reasoning("hm"), said("assistant", "Two"))
    assert await outline(await sessions.import_text(text)) == ["One", "Two"]


async def test_every_kind_of_tool_gives_a_call_and_its_result(sessions):
    shot = {"type": "computer_screenshot", "image_url": "data:image/png;base64,AAE="}
    text = jsonl(
        {"type": "shell_call", "call_id": "a", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "x"}]},
        {"type": "local_shell_call", "id": "lsh", "call_id": "b", "action": {"command": ["ls"]}},
        {"type": "local_shell_call_output", "id": "b", "output": "y"},
        {"type": "apply_patch_call", "call_id": "c", "operation": {"path": "p"}},
        {"type": "apply_patch_call_output", "call_id": "c", "status": "failed", "output": "no"},
        {"type": "computer_call", "call_id": "d", "action": {"type": "screenshot"}},
        {"type": "computer_call_output", "call_id": "d", "output": shot},
        {"type": "mcp_list_tools", "id": "e", "tools": []},
        {"type": "mcp_call", "id": "f", "name": "roll", "arguments": '{"n": 2}', "error": "down"},
        {"type": "code_interpreter_call", "id": "g", "code": "1", "outputs": [{"logs": "1"}]},
        {"type": "image_generation_call", "id": "h", "result": "AAE="},
    )
    session = await sessions.import_text(text)

    messages, image = await session.messages(), Image(b"\0\1", "image/png")
    assert [
        (call.tool_calls[0].name, call.tool_calls[0].arguments, end.result.outcome, end.text)
        for call, end in zip(messages[::2], messages[1::2], strict=True)
    ] == [
        ("shell", {"commands": ["ls"]}, "ok", '[{"stdout": "x"}]'),
        ("local_shell", {"command": ["ls"]}, "ok", "y"),
        ("apply_patch", {"path": "p"}, "error", "no"),
        ("computer", {"type": "screenshot"}, "ok", ""),
        ("roll", {"n": 2}, "error", "down"),
        ("code_interpreter", {"code": "1"}, "ok", '[{"logs": "1"}]'),
        ("image_generation", {}, "ok", ""),
    ]
    assert messages[7].images == messages[-1].images == [image]
    assert await left_out(session) == {"mcp_list_tools item": 1}


async def test_the_kinds_that_are_counted_are_bounded(sessions):
    unknown = ({"type": f"{number}{'x' * 999}", "id": "a"} for number in range(70))
    counts = await left_out(await sessions.import_text(jsonl(ASK, *unknown)))
    assert (len(counts), counts["other"], max(map(len, counts))) == (51, 20, 60)


@pytest.mark.slow
async def test_a_session_that_the_agents_sdk_wrote_is_imported(sessions, tmp_path):
    agents = pytest.importorskip("agents")
    from agents import testing

    @agents.function_tool
    def track(order: str) -> str:
        return f"{order} is at the depot"

    calls = [testing.function_call("track", {"order": each}, call_id=each) for each in "AB"]
    model = testing.ScriptedModel([calls, [testing.assistant_message("Both are there")]])
    saved = agents.SQLiteSession("s", tmp_path / "sessions.db")
    await agents.Runner.run(
        agents.Agent(name="desk", model=model, tools=[track]),
        "Where?",
        session=saved,
        run_config=agents.RunConfig(tracing_disabled=True),
    )
    whole, last = await saved.get_items(), await saved.get_items(limit=2)
    saved.close()

    assert await outline(await sessions.import_text(json.dumps(whole))) == [
        *("Where?", "track() track()", "A is at the depot", "B is at the depot", "Both are there")
    ]
    window = await sessions.import_text(json.dumps(last))
    assert await left_out(window) == {"result without a call": 1}

"""The providers as a session uses them."""

import json
import logging
import re
from pathlib import Path

import msgspec
import pytest

from greenroom import Agent, Runtime, TurnOptions, tool
from greenroom.plugins.models import Anthropic, Ollama, OpenAI
from tests.fake_openai import DONE, Call, Fail, FakeOpenAI, chunk
from tests.plugins.models.asking import (
    anthropic_fault,
    anthropic_reply,
    ollama_description,
    ollama_reply,
)

KEY = "sk-test-0123456789abcdef"


@tool
async def double(n: int) -> int:
    """Double a number."""
    return 2 * n


async def test_a_session_changes_provider_mid_conversation_and_after_a_restart(tmp_path):
    gpt_calls = [chunk({"reasoning_content": "gpt-thought"}), Call("double", {"n": 1}), DONE]
    claude_calls = anthropic_reply(
        [{"type": "thinking"}, {"thinking": "claude-thought"}, {"signature": "sig"}],
        [{"type": "tool_use", "id": "call_0", "name": "double"}, {"partial_json": '{"n": 2}'}],
    )
    llama_calls = ollama_reply(
        {"thinking": "llama-thought"},
        {"tool_calls": [{"function": {"name": "double", "arguments": {"n": 3}}}]},
    )
    async with (
        FakeOpenAI(gpt_calls, "two", "all done") as gpt,
        FakeOpenAI(claude_calls, anthropic_reply("four"), check=anthropic_fault) as claude,
        FakeOpenAI(
            ollama_description("tools"), llama_calls, ollama_reply("six"), check=None
        ) as llama,
    ):
        plugins = [
            OpenAI(base_url=gpt.url),
            Anthropic(base_url=claude.url),
            Ollama(base_url=llama.url),
        ]
        agent = Agent(model="offline", tools=[double])
        answers = []
        for model in ("openai:m", "anthropic:m", "ollama:m", "openai:m"):
            async with Runtime(tmp_path, agents=[agent], plugins=plugins) as runtime:
                session = await runtime.sessions.get_or_create("s")
                turn = await session.send("go on", options=TurnOptions(model=model))
                answers.append((await turn.result()).text)

    assert answers == ["two", "four", "six", "all done"]
    last = gpt.requests[-1]["messages"]
    assert [message["content"] for message in last if message["role"] == "tool"] == ["2", "4", "6"]
    servers = {"gpt": gpt, "claude": claude, "llama": llama}
    for name, server in servers.items():
        sent = json.dumps(server.requests[-1])
        assert [author for author in servers if f"{author}-thought" in sent] == [name]
        assert server.refused == []


@pytest.mark.parametrize("arguments", ['{"n": 1', '{"n": "one"}'])
async def test_bad_arguments_become_a_tool_error_that_the_model_can_act_on(arguments):
    async with FakeOpenAI(Call("double", arguments), Call("double", {"n": 1}), "two") as server:
        agent = Agent(model="openai:m", tools=[double])
        async with Runtime(
            ":memory:", agents=[agent], plugins=[OpenAI(base_url=server.url)]
        ) as runtime:
            session = await runtime.sessions.create()
            assert (await (await session.send("go")).result()).text == "two"
            results = [message.result for message in await session.messages() if message.result]
    assert [result.outcome == "ok" for result in results] == [False, True]
    assert server.requests[1]["messages"][-1]["content"] == results[0].text != ""


async def test_prompted_tools_give_the_same_events_and_history_as_native_ones():
    written = '\n<tool_call>{"name": "double", "arguments": {"n": 1}}</tool_call>'
    runs = []
    for prompted, call in [(False, Call("double", {"n": 1})), (True, written)]:
        async with FakeOpenAI(["Wait.", call], "two") as server:
            agent = Agent(model="openai:m", tools=[double])
            plugin = OpenAI(base_url=server.url, prompted_tools=prompted)
            async with Runtime(":memory:", agents=[agent], plugins=[plugin]) as runtime:
                session = await runtime.sessions.create()
                topics = [event.topic async for event in (await session.send("go")).events()]
                history = [
                    (
                        message.role,
                        message.text,
                        [(c.name, c.arguments) for c in message.tool_calls],
                    )
                    for message in await session.messages()
                ]
        runs.append((topics, history))
    assert runs[0] == runs[1] and "tool.finished" in runs[0][0]


@pytest.mark.parametrize("kind", [OpenAI, Anthropic, Ollama])
async def test_a_key_reaches_neither_the_journal_nor_the_logs(kind, tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    async with FakeOpenAI(default=Fail(503, f"no luck with {KEY}"), check=None) as server:
        plugin = kind(base_url=server.url, api_key=KEY, retries=1, retry_delay=0)
        agent = Agent(model=f"{plugin.name}:m")
        async with Runtime(tmp_path, agents=[agent], plugins=[plugin]) as runtime:
            result = await (await (await runtime.sessions.create()).send("hi")).result()

    assert any(KEY in value for value in server.headers[-1].values())
    assert result.status == "failed" and "no luck with [redacted]" in str(result.error)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"no luck with" in stored and KEY.encode() not in stored
    assert KEY not in caplog.text + "".join(capfd.readouterr())


@pytest.mark.parametrize("status", [401, 404])
async def test_a_refusal_that_a_fallback_hides_is_logged_by_its_status(status, caplog):
    async with FakeOpenAI(default=Fail(status, "the server's words")) as server:
        agents, plugins = [Agent(model=["openai:m", "offline"])], [OpenAI(base_url=server.url)]
        async with Runtime(":memory:", agents=agents, plugins=plugins) as runtime:
            result = await (await (await runtime.sessions.create()).send("hi")).result()
    assert result.status == "completed"
    assert f"model='openai:m' status={status}" in caplog.text
    assert "the server's words" not in caplog.text


async def test_an_output_type_gives_a_validated_result():
    class Sum(msgspec.Struct):
        total: int

    async with FakeOpenAI('{"total": 2}') as server:
        agents, plugins = [Agent(model="openai:m", output=Sum)], [OpenAI(base_url=server.url)]
        async with Runtime(":memory:", agents=agents, plugins=plugins) as runtime:
            result = await (await (await runtime.sessions.create()).send("1 + 1")).result()
    assert result.output == Sum(2)
    assert server.requests[0]["response_format"]["json_schema"]["schema"]["required"] == ["total"]


async def test_the_examples_in_the_manual_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    manual = (Path(__file__).parents[3] / "docs/models.md").read_text()
    names = {"__name__": "manual"}
    for example in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(example, names)
    await names["main"]()
    assert f"```text\n{capsys.readouterr().out}```" in manual
    agents, plugins = [Agent(model="shout")], [names["Shouting"]()]
    async with Runtime(":memory:", agents=agents, plugins=plugins) as runtime:
        assert (await (await (await runtime.sessions.create()).send("hi")).result()).text == "HI"

"""SmolLM2 under Ollama, which speaks all three wire formats. `.ci/local-model` builds it.

So small a model proves the formats, streaming and cancelling, not the quality of answers.
"""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

from greenroom import Agent, Runtime, TurnOptions, hosted, tool
from greenroom.actors import ContextOverflow, Document, Image, Sampling, ToolSpec
from greenroom.plugins.models import Anthropic, Ollama, OpenAI
from greenroom.plugins.models.experiments import plain_file_like
from tests.host.cli.driving import COMMAND, CTRL_D, Process
from tests.plugins.frameworks.their_agents import NEEDS
from tests.plugins.models.asking import WEATHER, Recorder, ask, assistant, user
from tests.scripting import until

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(300)]

PROVIDERS = ["openai", "anthropic", "ollama"]
EXACT = Sampling(temperature=0, max_tokens=48)

FORECASTER = '''
import asyncio
from pathlib import Path

from greenroom import Agent, tool

@tool
async def get_weather(city: str) -> str:
    """Get the current weather for a city"""
    with Path("asked").open("a") as asked:
        print(city, file=asked)
    return "11C, rainy"

async def instructions(context):
    if Path("asked").exists() and Path("hold").exists():
        await asyncio.Event().wait()  # so that the kill falls between a result and its answer
    return ""

agent = Agent(model="openai:smol360-tools", instructions=instructions, tools=[get_weather])
'''


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    named = os.environ.get("GREENROOM_TEST_MODEL_DIR")
    if not named:
        pytest.skip("set GREENROOM_TEST_MODEL_DIR to a folder built by .ci/local-model")
    folder, home = Path(named).resolve(), tmp_path_factory.mktemp("ollama")
    assert (folder / "built").exists(), f"run .ci/local-model {folder}"
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = spare.getsockname()
    host = f"127.0.0.1:{address[1]}"
    settings = {"OLLAMA_HOST": host, "OLLAMA_MODELS": folder / "models", "OLLAMA_NO_CLOUD": "1"}
    with (home / "log").open("w") as log:
        server = subprocess.Popen(
            [folder / "ollama/bin/ollama", "serve"],
            env={"HOME": home, "PATH": os.defpath, **settings},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        while True:
            assert server.poll() is None, (home / "log").read_text()
            with socket.socket() as probe:
                if probe.connect_ex(address) == 0:
                    break
            time.sleep(0.1)
        yield f"http://{host}"
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)  # its runners too
        server.wait()


@pytest.fixture
async def providers(origin):
    plugins = [OpenAI(base_url=f"{origin}/v1"), Anthropic(base_url=origin), Ollama(base_url=origin)]
    yield {plugin.name: plugin for plugin in plugins}
    for plugin in plugins:
        await plugin.stop()


def model_of(plugin, name):
    return plugin.provides()[0].make(name)


@pytest.mark.parametrize("provider", PROVIDERS)
async def test_text_streams(providers, provider, tmp_path):
    agent = Agent(model=f"{provider}:smol360", sampling=EXACT)
    async with Runtime(tmp_path, agents=[agent], plugins=providers.values()) as runtime:
        turn = await (await runtime.sessions.create()).send("What is the capital of France?")
        deltas = [event.data.text async for event in turn.events() if event.topic == "turn.delta"]
        result = await turn.result()
    assert result.status == "completed" and "Paris" in result.text
    assert len(deltas) > 1 and "".join(deltas) == result.text
    assert result.usage.prompt_tokens > 0 and result.usage.completion_tokens > 1


@pytest.mark.parametrize("provider", PROVIDERS)
async def test_a_tool_and_files_that_the_server_refuses_do_not_stop_the_answer(providers, provider):
    odd = ToolSpec("odd", "", {"type": "object", "properties": {}, "required": "not a list"})
    files = [plain_file_like(kind(b"", "")) for kind in (Image, Document)]
    model = model_of(providers[provider], "smol360-tools")
    question = user("What is the weather in Oslo?", *files)
    assert (await ask(model, question, tools=[odd, WEATHER], sampling=EXACT)).parts


@pytest.mark.parametrize("provider", PROVIDERS)
async def test_a_tool_is_called_and_its_result_is_accepted(providers, provider, tmp_path):
    cities = []

    @tool
    async def get_weather(city: str) -> str:
        """Get the current weather for a city"""
        cities.append(city)
        return "11C, rainy"

    agent = Agent(model=f"{provider}:smol360-tools", tools=[get_weather], sampling=EXACT)
    async with Runtime(tmp_path, agents=[agent], plugins=providers.values()) as runtime:
        session = await runtime.sessions.create()
        result = await (await session.send("Use get_weather for the city Paris.")).result()
        messages = await session.messages()
    assert result.status == "completed" and cities[0] == "Paris"
    assert [message.role for message in messages[:4]] == ["user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize("build", NEEDS, ids=lambda build: build.__name__)
async def test_a_hosted_agent_calls_its_tool_once_it_is_approved(origin, build, tmp_path):
    pytest.importorskip(NEEDS[build])
    cities = []

    async def get_weather(city: str) -> str:
        """Get the current weather for a city"""
        cities.append(city)
        return "11C, rainy"

    theirs = build(f"{origin}/v1", [get_weather], model="smol360-tools", temperature=0)
    agents = [hosted(theirs, approval=["get_weather"])]
    async with Runtime(tmp_path, agents=agents) as runtime:
        session = await runtime.sessions.create("trip")
        turn = await session.send("Use get_weather for the city Paris.")
        await until(turn, "run.suspended", 120)
    async with Runtime(tmp_path, agents=agents) as runtime:
        session = await runtime.sessions.get("trip")
        await session.approve((await session.approvals())[0].call_id, always=True)
        result = await (await session.turn(turn.id)).result()
    assert (result.status, cities[0]) == ("completed", "Paris")
    assert result.text and result.usage.prompt_tokens > 0


@pytest.mark.parametrize("provider", PROVIDERS)
async def test_a_turn_is_cancelled_mid_stream_and_the_next_runs(providers, provider, tmp_path):
    agent = Agent(model=f"{provider}:smol360", sampling=EXACT)
    async with Runtime(tmp_path, agents=[agent], plugins=providers.values()) as runtime:
        session = await runtime.sessions.create()
        long = TurnOptions(sampling=Sampling(temperature=0, max_tokens=1500))
        turn = await session.send("Write a very long story about the sea.", options=long)
        async for event in turn.events():
            if event.topic == "turn.delta":
                break
        await session.cancel()
        assert (await turn.result()).status == "cancelled"
        assert (await session.messages())[-1].text.startswith(event.data.text)
        assert (await (await session.send("Say hello.")).result()).status == "completed"


def test_a_chat_that_is_killed_after_a_tool_call_carries_on(origin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{origin}/v1")
    Path("forecaster.py").write_text(FORECASTER)
    Path("hold").touch()
    chat = ["chat", "--app", "forecaster:agent", "--temperature", 0, "--max-tokens", 48]
    with closing(Process([*chat, "--id", "trip"], terminal=True, patience=120)) as first:
        first.say("Use get_weather for the city Paris.")
        first.expect("11C, rainy")
        first.kill()
    Path("hold").unlink()
    with closing(Process([*chat, "--continue"], terminal=True, patience=120)) as second:
        second.expect("picking up the turn that was cut off")
        second.say("Thank you.")
        second.at_prompt(CTRL_D)
        assert second.finish() == 0

    export = subprocess.check_output([COMMAND, "tail", "--no-follow", "--json"], text=True)
    events = [json.loads(line) for line in export.splitlines()]

    def data_of(topic):
        return [event["data"] for event in events if event["topic"] == topic]

    assert [turn["status"] for turn in data_of("turn.finished")] == ["completed"] * 2
    roles = [message["role"] for message in data_of("message.added")]
    assert roles[:4] == ["user", "assistant", "tool", "assistant"]
    asked = Path("asked").read_text().splitlines()
    assert asked[0] == "Paris" and len(asked) == len(data_of("tool.started"))


async def test_ollama_refuses_a_prompt_longer_than_the_window(providers):
    model = model_of(providers["ollama"], "smol360")
    with pytest.raises(ContextOverflow):
        await ask(model, user("one two three " * 1000), sampling=EXACT)
    assert model.context_window == 2048


async def test_ollama_reports_an_answer_that_fills_the_window_as_truncated(origin):
    plugin = Ollama(base_url=origin, context_window=64)
    asking = user("Write a very long story about the sea.")
    sampling, stream = Sampling(temperature=0), Recorder()
    reply = await ask(model_of(plugin, "smol360"), asking, sampling=sampling, stream=stream)
    await plugin.stop()
    assert reply.truncated and stream.last_usage.total_tokens <= 65


@pytest.mark.parametrize("provider", ["openai", "ollama"])
async def test_an_output_schema_is_enforced(providers, provider):
    model, schema = model_of(providers[provider], "smol360"), WEATHER.parameters
    reply = await ask(model, user("Name a city."), output_schema=schema, sampling=EXACT)
    assert isinstance(json.loads(assistant(*reply.parts).text)["city"], str)


async def test_a_session_takes_its_tool_calls_to_and_from_responses(origin, providers, tmp_path):
    @tool
    async def get_weather(city: str) -> str:
        """Get the current weather for a city"""
        return f"11C, rainy in {city}"

    plugins = [OpenAI(name="new", base_url=f"{origin}/v1", api="responses"), *providers.values()]
    agents = [Agent(model="new:smol360-tools", tools=[get_weather], sampling=EXACT)]
    async with Runtime(tmp_path, agents=agents, plugins=plugins) as runtime:
        session = await runtime.sessions.create()
        result = await (await session.send("Use get_weather for the city Paris.")).result()
        assert result.status == "completed" and result.usage.prompt_tokens > 0
        assert (await session.messages())[2].text == "11C, rainy in Paris"
        for provider in ("ollama", "new"):
            options = TurnOptions(model=f"{provider}:smol360-tools", tool_choice="none")
            turn = await session.send("Thank you.", options=options)
            assert (await turn.result()).status == "completed"

        model, stream = model_of(plugins[0], "smol360"), Recorder()
        question = user("What is the capital of France?")
        until_paris = Sampling(temperature=0, max_tokens=48, stop=("Paris",))
        reply = await ask(model, question, sampling=until_paris, stream=stream)
        assert "".join(stream.deltas) == reply.parts[0].text == "The capital of France is "
        assert (await ask(model, question, sampling=Sampling(max_tokens=2))).truncated

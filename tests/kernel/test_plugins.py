"""The plugin protocol, as a stranger's plugin meets it."""

import asyncio
import re
from pathlib import Path

import pytest

from greenroom import (
    Agent,
    Child,
    Deny,
    Hook,
    LoopActor,
    Plugin,
    PluginError,
    Provider,
    Runtime,
    Subscriber,
    Toolset,
    ask,
    tool,
)
from greenroom.testing import FunctionModel


class Giving(Plugin):
    """Provides `things`, notes its start and stop in `diary`, and fails in the step `fails`."""

    def __init__(self, name, *things, diary=None, fails=None):
        self.name = name
        self.things = things
        self.diary = [] if diary is None else diary
        self.fails = fails

    def provides(self):
        if self.fails == "provides":
            raise ValueError("broken")
        return self.things

    async def start(self, runtime):
        self.note("start")

    async def stop(self):
        self.note("stop")

    def note(self, step):
        self.diary.append(f"{step} {self.name}")
        if self.fails == step:
            raise ValueError("broken")


@tool
async def ping() -> str:
    """Answer."""
    return "pong"


def hosting(*plugins, store=":memory:", model="offline", tools=("*",)):
    return Runtime(store, agents=[Agent(model=model, tools=tools)], plugins=plugins)


async def reply(runtime, text):
    session = await runtime.sessions.create()
    return (await (await session.send(text)).result(timeout=10)).text


# What a plugin can give


@pytest.mark.parametrize("named", ["ping", "mine", "*"])
async def test_an_agent_gets_a_tool_by_its_name_by_its_plugins_or_by_a_star(named):
    async with hosting(Giving("mine", ping), tools=[named]) as runtime:
        assert await reply(runtime, "!ping") == "ping: pong"
        assert runtime.plugins["mine"] == [ping]


async def test_an_agent_has_no_tool_that_it_did_not_ask_for():
    async with hosting(Giving("mine", ping), tools=[]) as runtime:
        assert "no tools" in await reply(runtime, "!ping")


async def test_a_toolsets_tools_and_instructions_may_change_between_turns():
    class Changing(Toolset):
        offered = ()

        def tools(self):
            return self.offered

        def instructions(self):
            return f"You have {len(self.offered)}."

    toolset = Changing()
    async with hosting(Giving("mine", toolset)) as runtime:
        assert "no tools" in await reply(runtime, "!ping")
        toolset.offered = [ping]
        assert await reply(runtime, "!ping") == "ping: pong"
    model = FunctionModel(lambda messages: messages[0].text)
    async with hosting(Giving("mine", toolset), model=model) as runtime:
        assert await reply(runtime, "Hi") == "You have 1."


@pytest.mark.parametrize("name", ["mine", "openai"])
async def test_a_provider_makes_models_and_may_replace_a_built_in_one(name):
    provider = Provider(name, lambda model: FunctionModel(lambda _: f"I am {model}"))
    async with hosting(Giving(name, provider), model=f"{name}:a:b") as runtime:
        assert await reply(runtime, "Who?") == "I am a:b"


async def test_the_hooks_of_several_plugins_run_by_priority():
    def denying(reason, priority):
        return Hook("before_tool", lambda call, context: Deny(reason), priority)

    low, high = Giving("low", ping, denying("low", 0)), Giving("high", denying("high", 1))
    async with hosting(low, high) as runtime:
        assert (await reply(runtime, "!ping")).endswith("high")


async def test_a_subscriber_hears_events_and_a_failing_one_harms_nothing():
    heard = asyncio.Queue()
    failing = Subscriber("**", lambda event: 1 / 0)
    async with hosting(Giving("mine", failing, Subscriber("turn.finished", heard.put))) as runtime:
        text = await reply(runtime, "Hi")
        assert (await heard.get()).data.text == text


async def test_a_named_subscriber_catches_up_on_what_happened_without_it(tmp_path):
    heard = asyncio.Queue()
    plugin = Giving("mine", Subscriber("session.created", heard.put, name="mine"))
    async with hosting(plugin, store=tmp_path):
        pass
    async with hosting(store=tmp_path) as runtime:
        await runtime.sessions.create("missed")
    async with hosting(plugin, store=tmp_path):
        assert (await heard.get()).session_id == "missed"


class Divider(LoopActor):
    def __init__(self, diary, refs):
        super().__init__()
        self.diary = diary
        refs.append(self.actor_ref)

    def on_start(self):
        self.diary.append("start actor")

    def on_receive(self, number):
        return 6 // number

    def on_stop(self):
        self.diary.append("stop actor")


async def test_an_actor_is_supervised():
    diary, refs = [], []
    async with hosting(Giving("mine", Child(Divider, (diary, refs)))):
        with pytest.raises(ZeroDivisionError):
            await ask(refs[0], 0)
        assert await ask(refs[0], 2) == 3
    assert diary == ["start actor", "start actor", "stop actor"]


# Starting and stopping


async def test_plugins_start_in_order_after_their_actors_and_stop_in_reverse():
    diary = []
    first, second = Giving("a", diary=diary), Giving("b", Child(Divider, (diary, [])), diary=diary)
    async with hosting(first, second):
        assert diary == ["start actor", "start a", "start b"]
    assert diary[3:] == ["stop actor", "stop b", "stop a"]


async def test_an_unfinished_turn_resumes_only_after_the_plugins_have_started(tmp_path):
    asked, diary = asyncio.Event(), []

    async def never(_):
        asked.set()
        await asyncio.Event().wait()

    class Unhurried(Giving):
        async def start(self, runtime):
            await (await runtime.sessions.get("a")).status()  # this wakes the session
            await (await runtime.sessions.create()).add_message("user", "Time passes.")
            self.note("start")

    stuck = [Agent(model=FunctionModel(never))]
    async with Runtime(tmp_path, agents=stuck, drain_seconds=0) as runtime:
        await (await runtime.sessions.create("a")).send("Hi")
        await asked.wait()
    model = FunctionModel(lambda _: diary.append("model") or "Hello")
    async with hosting(Unhurried("mine", diary=diary), store=tmp_path, model=model) as runtime:
        await (await runtime.sessions.get("a")).wait_idle(timeout=10)
    assert diary == ["start mine", "model", "stop mine"]


async def test_a_failed_start_stops_those_that_had_started_and_frees_the_store(tmp_path):
    diary = []
    plugins = [Giving(n, diary=diary, fails="start" if n == "b" else None) for n in "abc"]
    with pytest.raises(PluginError, match=r"plugin 'b' failed in start\(\): broken"):
        await hosting(*plugins, store=tmp_path).start()
    assert diary == ["start a", "start b", "stop a"]
    async with hosting(store=tmp_path) as runtime:
        assert await runtime.sessions.list() == []


async def test_a_failed_stop_is_logged_and_the_others_still_stop(caplog):
    diary = []
    async with hosting(Giving("a", diary=diary), Giving("b", diary=diary, fails="stop")):
        pass
    assert diary[2:] == ["stop b", "stop a"]
    assert "plugin='b'" in caplog.text


async def test_a_read_only_runtime_starts_no_plugin(tmp_path):
    plugin = Giving("mine")
    async with Runtime(tmp_path, plugins=[plugin], read_only=True):
        assert plugin.diary == []


# Bad plugins


@tool(name="ping")
async def another_ping() -> None:
    """Say nothing."""


@pytest.mark.parametrize(
    ("plugins", "reason"),
    [
        ([Giving], "Giving'> is not a plugin"),
        ([Giving("")], "plugin Giving has no name"),
        ([Giving("a"), Giving("a")], "two plugins are named 'a'"),
        ([Giving("a", fails="provides")], r"plugin 'a' failed in provides\(\): broken"),
        ([Giving("a", len)], "plugin 'a' provides <built-in function len>, which is none of"),
        ([Giving("a", ping), Giving("b", another_ping)], "plugin 'b' provides a second Tool"),
        ([Giving("a", Provider("offline", str))], "plugin 'a' provides a second Provider"),
    ],
)
def test_a_bad_plugin_is_refused_by_name_before_anything_starts(plugins, reason):
    with pytest.raises(PluginError, match=reason):
        hosting(*plugins)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Hook("before_lunch", lambda subject, context: None),
        lambda: Hook("before_tool", lambda: None),
        lambda: Subscriber("turn..finished", print),
        lambda: Child(dict),
    ],
)
def test_a_bad_contribution_is_blamed_on_its_plugin(make):
    plugin = Giving("mine")
    plugin.provides = lambda: [make()]
    with pytest.raises(PluginError, match="plugin 'mine' failed in provides"):
        hosting(plugin)


async def test_an_actor_that_cannot_start_is_blamed_on_its_plugin():
    with pytest.raises(PluginError, match="plugin 'mine' cannot start Divider"):
        await hosting(Giving("mine", Child(Divider))).start()


@pytest.mark.parametrize("page", ["plugins.md", "import-export.md"])
def test_the_program_in_the_manual_prints_what_the_manual_says(page, capsys):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    program, printed = re.search(r"```python\n(.*?)```\n+```text\n(.*?)```", text, re.S).groups()
    exec(program, {"__name__": "manual"})
    assert capsys.readouterr().out == printed


class Cancelling(Giving):
    def note(self, step):
        self.diary.append(f"{step} {self.name}")
        if self.fails == step:
            raise asyncio.CancelledError


async def test_a_plugin_whose_start_raises_cancelled_error_is_refused_by_name():
    diary = []
    with pytest.raises(PluginError, match=r"'b' failed in start.*CancelledError"):
        await hosting(Giving("a", diary=diary), Cancelling("b", diary=diary, fails="start")).start()
    assert diary == ["start a", "start b", "stop a"]


async def test_a_plugin_whose_stop_raises_cancelled_error_keeps_no_other_from_stopping():
    diary = []
    async with hosting(Giving("a", diary=diary), Cancelling("b", diary=diary, fails="stop")):
        pass
    assert diary == ["start a", "start b", "stop b", "stop a"]


async def test_cancelling_a_start_is_not_taken_for_a_plugins_failure():
    starting = asyncio.Event()

    class Slow(Giving):
        async def start(self, runtime):
            starting.set()
            await asyncio.Event().wait()

    start = asyncio.create_task(hosting(Slow("slow")).start())
    await starting.wait()
    start.cancel()
    await asyncio.wait([start])
    assert start.cancelled()

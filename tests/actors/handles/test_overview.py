"""What an operator is told of sessions and actors that fail, and lists on a store of one's own."""

import asyncio
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from greenroom import Agent, LoopActor, Policy, Runtime, tool, tool_actor
from greenroom.actors import SessionView
from greenroom.kernel.journal import MemoryJournal
from greenroom.testing import crash
from tests.actors.tools.shopping import call, eventually
from tests.bus.receivers import until_standing
from tests.scripting import say


class Flaky(LoopActor):
    @tool
    def look(self) -> str:
        raise ConnectionError("a customer's secret")


@tool_actor(scope="session")
class Unstartable(LoopActor):
    def on_start(self):
        raise PermissionError

    @tool
    def peek(self) -> str:
        return "never"


class Doomed(LoopActor):
    def on_receive(self, message):
        raise KeyError(message)


async def test_a_quarantined_session_is_a_problem_after_a_restart_and_until_released(tmp_path):
    async with Runtime(tmp_path, supervision=Policy(max_restarts=0)) as runtime:
        sessions = runtime.tenant("acme").sessions
        await sessions.create("parent")
        await crash(child := await sessions.create("child", parent="parent", title="Late"))
        assert (await child.status()).problem
    async with Runtime(tmp_path) as runtime:
        sessions = runtime.tenant("acme").sessions
        [problem] = await sessions.problems()
        assert (problem.session_id, problem.title, problem.kind) == ("child", "Late", "quarantined")
        assert "kept failing with _Bug" in problem.reason and runtime.awake == 0
        assert await runtime.tenant("globex").sessions.problems() == []
        [problem] = await runtime.sessions.problems()
        await (await runtime.sessions.get(problem.session_id)).unquarantine()
        assert await runtime.sessions.problems() == []


async def test_a_damaged_session_is_a_problem_once_it_has_been_read(tmp_path):
    async with Runtime(tmp_path) as runtime:
        await (await runtime.sessions.create("s")).add_message("user", "parcel")
    [file] = tmp_path.glob("sessions/*/*.jsonl")
    file.write_bytes(file.read_bytes().replace(b"parcel", b"parsnip"))
    async with Runtime(tmp_path) as runtime:
        await runtime.sessions.get("s")
        assert [each.kind for each in await runtime.sessions.problems()] == ["damaged"]
        assert [each.id for each in await runtime.sessions.list(state="error")] == ["s"]


@pytest.mark.parametrize(
    ("method", "name", "error"),
    [("look", "Flaky", "ConnectionError"), ("peek", "Unstartable/acme$$:s", "PermissionError")],
)
async def test_the_tree_says_why_a_tool_actor_keeps_failing_and_for_whom(method, name, error):
    agent = Agent(model="offline", tools=[Flaky, Unstartable])
    async with Runtime(":memory:", agents=[agent]) as runtime:
        session = await runtime.tenant("acme").sessions.create("s")
        for _ in range(3):
            await call(session, method)
        await eventually(lambda: [each.count for each in runtime.tree().failures] == [3])
        [failure] = runtime.tree().failures
        assert (failure.name, failure.error, failure.session_id) == (name, error, "acme$$:s")
        assert __file__ in failure.where and "secret" not in repr(failure)


async def test_an_actor_that_was_given_up_on_leaves_the_tree_but_not_its_failures():
    async with Runtime(":memory:") as runtime:
        (await runtime.spawn(Doomed, policy=Policy(max_restarts=0))).tell("x")
        await eventually(lambda: "Doomed" not in [node.name for node in runtime.tree().children])
        [failure] = runtime.tree().failures
        assert (failure.name, failure.error, failure.given_up) == ("Doomed", "KeyError", True)


async def test_a_store_that_knows_no_facets_still_gives_only_what_was_asked_for():
    class Earlier(MemoryJournal):
        async def entries(self, query):
            return await super().entries(replace(query, facets={}, hidden=False))

    async with Runtime(Earlier(SessionView()), agents=[Agent(model="offline")]) as runtime:
        await (await runtime.sessions.create("closed")).close()
        await asyncio.gather(*[say(await runtime.sessions.create()) for _ in range(3)])
        page = await runtime.sessions.list(state="closed", limit=1)
        assert ([info.id for info in page], page.cursor) == (["closed"], None)
        assert await runtime.sessions.problems() == []


async def test_the_manuals_program_makes_what_it_says():
    async def look(runtime):
        await (await runtime.sessions.get("acme$$:ticket-2")).status()  # once it has restarted
        assert [info.id for info in await runtime.sessions.list(state="error")] == [
            "acme$$:ticket-2"
        ]
        assert [each.name for each in runtime.tree().failures] == ["Warehouse"]
        assert [each.timer.text for each in await runtime.sessions.timers()] == ["Any news?"]
        await until_standing(runtime, (0, 0, 1), "invoices")

    page = (Path(__file__).parents[3] / "docs/console-operations.md").read_text("utf-8")
    program = {"__name__": "manual"}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], program)
    program["serve"] = look
    await program["main"]()

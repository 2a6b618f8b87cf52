"""Scopes, pools and lifetimes of tool actors whose state is not stored."""

import asyncio
import threading
from contextvars import ContextVar

import pykka
import pytest

import greenroom
from greenroom import (
    Agent,
    Context,
    DurableActor,
    InvalidArgument,
    LoopActor,
    Runtime,
    ToolCall,
    Toolset,
    actor_tools,
    tool,
    tool_actor,
)
from tests.actors.tools.shopping import awake, call, eventually
from tests.scripting import outcomes, say, texts

customer = ContextVar("customer", default="nobody")


def basket(base, **declared):
    """A class of its own for each test, which notes when its instances start and stop."""

    @tool_actor(**declared)
    class Basket(base):
        lives = []

        def on_start(self):
            self.items = []
            self.lives.append("start")

        def on_stop(self):
            self.lives.append("stop")

        @tool
        def add(self, item: str) -> str:
            if item == "bomb":
                raise ValueError("no bombs")
            self.items.append(item)
            return " ".join(self.items)

        @tool
        def greet(self, name: str) -> str:
            last, _ = customer.get(), customer.set(name)
            return last

    return Basket


both_kinds = pytest.mark.parametrize("base", [LoopActor, pykka.ThreadingActor])


async def shop(host, *tools, **settings):
    runtime = await host.start(Agent(model="offline", tools=tools), **settings)
    return [await runtime.sessions.create(name) for name in "ab"]


@both_kinds
async def test_a_session_has_its_own_instance_which_no_other_s_failure_touches(host, base):
    a, b = await shop(host, basket(base, scope="session"))
    assert await call(a, "add", item="tea") == "tea"
    assert await call(b, "add", item="jam") == "jam"
    assert await call(b, "add", item="bomb") == "ValueError: no bombs"
    assert await call(b, "add", item="egg") == "egg"
    assert await call(a, "add", item="milk") == "tea milk"
    assert awake(host.runtime) == {"Basket/a": 0, "Basket/b": 1}


@both_kinds
async def test_all_sessions_share_an_instance_of_the_runtime_which_never_sleeps(host, base):
    a, b = await shop(host, basket(base), idle_seconds=0.01, max_active=1)
    await call(a, "add", item="tea")
    await eventually(lambda: not host.runtime.awake)
    assert await call(b, "add", item="jam") == "tea jam"


@both_kinds
async def test_an_instance_starts_at_its_first_call_and_stops_when_idle(host, base):
    a, _ = await shop(host, kind := basket(base, scope="session"), idle_seconds=0.02)
    assert kind.lives == []
    await call(a, "add", item="tea")
    await eventually(lambda: kind.lives == ["start", "stop"])
    assert await call(a, "add", item="jam") == "jam"


@both_kinds
async def test_an_instance_goes_with_its_session_and_with_its_runtime(host, base):
    a, b = await shop(host, kind := basket(base, scope="session"))
    child = await host.runtime.sessions.create("child", parent="a")
    for session in (a, b, child):
        await call(session, "add", item="tea")
    await host.runtime.sessions.delete("a")
    assert (awake(host.runtime), kind.lives.count("stop")) == ({"Basket/b": 0}, 2)
    assert await call(await host.runtime.sessions.create("a"), "add", item="jam") == "jam"
    await host.stop()
    assert kind.lives.count("stop") == kind.lives.count("start") == 4


@both_kinds
async def test_no_context_variable_of_one_call_shows_in_the_next(host, base):
    a, b = await shop(host, basket(base))
    assert [await call(each, "greet", name=each.id) for each in (a, b)] == ["nobody"] * 2


async def test_the_calls_of_one_reply_reach_an_instance_in_their_order(host):
    calls = [ToolCall("add", {"item": item}) for item in "abcde"]
    session = await host.session(calls, tools=[basket(LoopActor, scope="session")])
    await say(session)
    assert "a b c d e" in await texts(session)


@pytest.mark.parametrize("scope", ["runtime", "session"])
async def test_a_pool_runs_as_many_calls_at_once_as_it_has_instances(host, scope):
    together = threading.Barrier(3)

    @tool_actor(scope=scope, pool=3)
    class Browser(pykka.ThreadingActor):
        @tool
        def visit(self) -> int:
            together.wait(10)
            return id(self)

    session = await host.session([ToolCall("visit")] * 6, tools=[Browser])
    await say(session)
    assert await outcomes(session) == ["ok"] * 6
    assert len(set((await texts(session))[2:8])) == 3


class Slow(LoopActor):
    calls = 0

    @tool(timeout=0.05)
    async def hang(self, stubborn: bool = False) -> None:
        self.calls += 1
        try:
            await asyncio.Event().wait()
        finally:
            if stubborn:
                await asyncio.Event().wait()

    @tool
    async def count(self, context: Context) -> str:
        return f"{self.calls} for {context.session_id}"

    @tool
    async def ask_self(self) -> None:
        await greenroom.ask(self.actor_ref, "hello")


async def test_an_async_method_that_times_out_is_cancelled_and_its_actor_lives(host):
    session = await host.session(ToolCall("hang"), ToolCall("count"), tools=[Slow])
    await say(session)
    assert await outcomes(session) == ["cancelled", "ok"]
    assert (await texts(session))[4] == "1 for s"


async def test_an_actor_that_ignores_its_cancellation_is_replaced(host, monkeypatch):
    monkeypatch.setattr("greenroom.actors.tools.method_call.GRACE_SECONDS", 0.01)
    a, _ = await shop(host, Slow)
    await call(a, "hang", stubborn=True)
    assert await call(a, "count") == "0 for a"


async def test_an_actor_that_asks_itself_gets_a_named_error(host):
    a, _ = await shop(host, Slow)
    assert "waits for the asker" in await call(a, "ask_self")


async def test_an_instance_that_cannot_start_fails_the_call_and_is_tried_again(host):
    @tool_actor(scope="session")
    class Connection(LoopActor):
        failures = [OSError("no route")]

        async def on_start(self):
            if self.failures:
                raise self.failures.pop()

        @tool
        def ping(self) -> str:
            return "pong"

    a, _ = await shop(host, Connection)
    assert [await call(a, "ping") for _ in range(2)] == ["OSError: no route", "pong"]


async def test_a_running_pykka_actor_offers_its_tools_and_outlives_errors_and_the_runtime(host):
    ref = basket(pykka.ThreadingActor).start()
    try:
        a, b = await shop(host, actor_tools(ref))
        await call(a, "add", item="tea")
        assert await call(b, "add", item="bomb") == "ValueError: no bombs"
        assert [await call(each, "greet", name="x") for each in (a, b)] == ["nobody"] * 2
        await host.runtime.sessions.delete("a")
        assert await asyncio.to_thread(lambda: ref.proxy().items.get()) == ["tea"]
    finally:
        await asyncio.to_thread(ref.stop)
    assert "has stopped" in await call(b, "add", item="jam")


@both_kinds
async def test_a_spawned_actor_offers_its_tools_through_a_toolset(host, base):
    class Late(Toolset):
        found = ()

        def tools(self):
            return self.found

    a, b = await shop(host, late := Late())
    late.found = actor_tools(await host.runtime.spawn(basket(base)))
    await call(a, "add", item="tea")
    await call(a, "add", item="bomb")
    assert await call(b, "add", item="jam") == "tea jam"


class Stateless(DurableActor):
    @tool
    def nothing(self) -> None: ...


@tool_actor(pool=4)
class Crowded(LoopActor):
    @tool(concurrency=1)
    def alone(self) -> None: ...


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda: tool_actor(scope="user"), "scope must be one of session, tenant, runtime"),
        (lambda: tool_actor(pool=0), "from 1 up"),
        (lambda: tool_actor(dict), "not a subclass of LoopActor"),
        (lambda: basket(LoopActor, name="a$$b"), "1 to 64"),
        (lambda: basket(DurableActor, pool=2), "cannot have a pool"),
        (lambda: actor_tools(Crowded), "below its pool of 4"),
        (lambda: actor_tools(Stateless), "needs an annotation"),
        (lambda: actor_tools(LoopActor), "no method that is marked"),
        (lambda: actor_tools(type("T", (pykka.ThreadingActor,), {"m": Slow.hang})), "LoopActor"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(mistake, complaint):
    with pytest.raises(InvalidArgument, match=complaint):
        mistake()


def test_two_actors_cannot_go_by_one_name():
    agents = [Agent(name=name, model="offline", tools=[basket(LoopActor)]) for name in "ab"]
    with pytest.raises(InvalidArgument, match="named 'Basket'"):
        Runtime(":memory:", agents=agents)

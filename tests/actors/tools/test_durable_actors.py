"""Durable actors, by key and in sessions."""

import asyncio
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from random import Random

import pytest
from msgspec import Struct
from pydantic import BaseModel

import greenroom
from greenroom import (
    Agent,
    Deadlock,
    DurableActor,
    InvalidArgument,
    JournalError,
    LimitExceeded,
    Runtime,
    RuntimeStopped,
    SessionArchived,
    SessionDamaged,
    SessionNotFound,
    StateMismatch,
    ToolCall,
    tool,
    tool_actor,
    workflow,
)
from greenroom.actors import SessionView, events
from greenroom.kernel.journal import MemoryJournal, check
from greenroom.migrate import migrate
from greenroom.testing import FunctionModel, crash, crash_test
from tests.actors.tools.shopping import Basket, Cart, Shelf, awake, call, eventually
from tests.plugins.postgres.conftest import server, url  # noqa: F401
from tests.scripting import Gate, outcomes, say, stored, stored_bytes

SHOP = Agent(model="offline", tools=[Cart])


@pytest.fixture(params=["files", pytest.param("postgres", marks=pytest.mark.slow)])
def anywhere(request, host):
    if request.param == "postgres":
        host.store = request.getfixturevalue("url")
    return host


# By key


async def test_each_key_has_its_own_state_which_outlives_a_restart_until_it_is_deleted(anywhere):
    runtime = await anywhere.start()
    await asyncio.gather(*(runtime.actor(Shelf, "north").add(item) for item in "abc"))
    await runtime.actor(Shelf, "../Ödd $$ key").add("z")
    runtime = await anywhere.start()
    north = runtime.actor(Shelf, "north")
    assert await north.show() == ["a", "b", "c"]
    assert awake(runtime) == {"Shelf/north": 0}
    assert await runtime.sessions.list() == []
    assert [await runtime.delete_actor(Shelf, "north") for _ in range(2)] == [True, False]
    assert await north.add("d") == "d"
    assert await runtime.actor(Shelf, "../Ödd $$ key").show() == ["z"]


async def test_a_call_that_raises_times_out_or_is_cancelled_leaves_the_state_as_it_was(host):
    async def hang(shelf):
        shelf.state.items.append("hung")
        begun.set()
        with suppress(asyncio.CancelledError):  # and returns as if all were well
            await asyncio.Event().wait()

    runtime, begun = await host.start(), asyncio.Event()
    shelf = runtime.actor(Shelf)
    await shelf.add("tea")
    with pytest.raises(ValueError, match="no bombs"):
        await shelf.add("bomb")
    running, queued = map(asyncio.create_task, (shelf.run(hang), shelf.add("queued")))
    await begun.wait()
    queued.cancel(), running.cancel()
    with pytest.raises(TimeoutError):
        await runtime.actor(Shelf, timeout=0.02).run(hang)
    assert await shelf.show() == ["tea"]
    assert awake(runtime) == {"Shelf": 0}


async def test_a_reply_waits_for_the_sync_and_a_read_writes_nothing():
    class Slow(MemoryJournal):
        def append(self, events):
            appends.append((events, synced := asyncio.get_running_loop().create_future()))
            return synced

    appends = []
    async with Runtime(Slow(SessionView())) as runtime:
        shelf = runtime.actor(Shelf)
        assert (await shelf.show(), appends) == ([], [])
        adding, reading = map(asyncio.create_task, (shelf.add("tea"), shelf.show()))
        await eventually(lambda: appends)
        assert not (adding.done() or reading.done())
        appends[0][1].set_exception(JournalError("the disk is full"))
        with pytest.raises(JournalError):
            await adding
        assert await reading == []


async def test_what_a_caller_is_given_is_no_part_of_the_state(host):
    shelf = (await host.start()).actor(Shelf)
    await shelf.add("tea")
    (await shelf.show()).append("smuggled")
    assert await shelf.add("jam") == "tea jam"


@pytest.mark.parametrize(
    ("item", "error"),
    [(5, InvalidArgument), (object(), InvalidArgument), ("x" * 2**20, LimitExceeded)],
    ids=["wrong type", "no JSON", "too large"],
)
async def test_a_state_that_could_not_be_loaded_again_is_never_stored(host, item, error):
    async def spoil(shelf):
        shelf.state.items.append(item)

    shelf = (await host.start()).actor(Shelf)
    with pytest.raises(error, match="Shelf"):
        await shelf.run(spoil)
    assert await shelf.add("tea") == "tea"


async def test_idle_actors_sleep_and_lose_nothing(host):
    runtime = await host.start(max_active=3, idle_seconds=0.05)
    for item in "ab":
        await asyncio.gather(*(runtime.actor(Shelf, str(key)).add(item) for key in range(20)))
    await eventually(lambda: not awake(runtime))
    assert [await runtime.actor(Shelf, str(key)).show() for key in range(20)] == [["a", "b"]] * 20


async def test_no_more_than_max_active_actors_stay_awake(host):
    runtime = await host.start(max_active=3)
    for key in range(10):
        await runtime.actor(Shelf, str(key)).show()
    await eventually(lambda: set(awake(runtime)) == {"Shelf/7", "Shelf/8", "Shelf/9"})


async def test_an_actor_that_calls_itself_gets_a_named_error(host):
    runtime = await host.start(SHOP)
    await runtime.sessions.create("a")
    assert await runtime.actor(Shelf, "a").relay("b", "c") == "b"
    for kind, chain in [(Shelf, "a"), (Shelf, "bca"), (Cart, "a")]:
        with pytest.raises(Deadlock, match=f"{kind.__name__}/a"):
            await runtime.actor(kind, "a").relay(*chain)
    with pytest.raises(Deadlock):
        await runtime.actor(Shelf).run(lambda _: runtime.delete_actor(Shelf))


async def test_two_actors_that_call_each_other_at_once_get_a_named_error(host):
    async def cross(shelf):
        await both.wait()
        return await shelf.actor(Shelf, "ab".replace(shelf.key, "")).show()

    runtime, both = await host.start(), asyncio.Barrier(2)
    calls = (runtime.actor(Shelf, key).run(cross) for key in "ab")
    assert {*map(type, await asyncio.gather(*calls, return_exceptions=True))} == {list, Deadlock}


async def test_an_actor_that_calls_itself_as_it_starts_gets_a_named_error(host):
    class Eager(Shelf):
        async def on_start(self):
            await self.actor(Eager).show()

    with pytest.raises(Deadlock, match="Eager"):
        await (await host.start()).actor(Eager).show()


async def test_a_call_sees_no_context_variable_of_its_caller_or_of_the_last_call(host):
    async def swap(_):
        return customer.get(), customer.set("last")

    (customer := ContextVar("customer", default="nobody")).set("caller")
    shelf = (await host.start()).actor(Shelf)
    assert [(await shelf.run(swap))[0] for _ in range(2)] == ["nobody"] * 2


async def test_a_busy_actor_s_old_states_are_purged(anywhere, monkeypatch):
    async def replace(shelf):
        shelf.state.items = [str(int(*shelf.state.items[:1]) + 1)]

    monkeypatch.setattr("greenroom.actors.session.keyed_state._SEGMENT_BYTES", 1000)
    for _ in range(3):
        runtime = await anywhere.start()
        for _ in range(9):
            await runtime.actor(Shelf, "k").run(replace)
    ids = ["actor$$Shelf$$k", "actor0$$Shelf$$k", "actor1$$Shelf$$k"]
    assert sum([len(await stored(runtime, "actor.saved", each)) for each in ids]) <= 12
    assert await runtime.actor(Shelf, "k").show() == ["27"]
    await runtime.delete_actor(Shelf, "k")
    assert [await runtime.journal.entry(each) for each in ids] == [None] * 3


@pytest.mark.slow
async def test_a_migration_takes_each_actor_s_last_state(host, url, monkeypatch):  # noqa: F811
    monkeypatch.setattr("greenroom.actors.session.keyed_state._SEGMENT_BYTES", 500)
    shelf = (await host.start()).actor(Shelf)
    for item in "abcdefg":
        await shelf.add(item)
    await host.stop()
    await migrate(host.store, url)
    host.store = url
    assert await (await host.start()).actor(Shelf).add("h") == "a b c d e f g h"


async def test_a_damaged_state_is_refused_and_no_older_one_is_used(host):
    shelf = (await host.start()).actor(Shelf)
    await shelf.add("tea"), await shelf.add("jam")
    await host.stop()
    [path] = (host.store / "sessions").rglob("*.jsonl")
    path.write_bytes(path.read_bytes().replace(b"jam", b"ham"))
    assert not check(host.store, SessionView()).ok
    with pytest.raises(SessionDamaged):
        await (await host.start()).actor(Shelf).show()


async def test_subscribers_hear_of_each_save(host):
    runtime = await host.start()
    async with runtime.bus.subscribe("actor.saved", name="audit") as saves:
        await runtime.actor(Shelf).add("tea")
        assert (await anext(saves)).data == events.ActorSaved("Shelf", {"items": ["tea"]})


async def test_mistaken_calls_are_refused(host):
    runtime = await host.start()
    for arguments in [(dict, "k"), (Shelf, 5), (Shelf, "k" * 181), (Shelf, "\ud800"), (Cart,)]:
        with pytest.raises(InvalidArgument):
            runtime.actor(*arguments)
    for name in ("missing", "stop", "state", "_handle"):
        assert not hasattr(runtime.actor(Shelf), name)
    with pytest.raises(InvalidArgument, match="delete the session"):
        await runtime.delete_actor(Cart, "s")
    await host.stop()
    for stopped in (runtime, Runtime(":memory:")):
        with pytest.raises(RuntimeStopped):
            await stopped.actor(Shelf).show()


def test_threaded_code_can_call_an_actor():
    with greenroom.blocking(Runtime(":memory:")) as runtime:
        assert runtime.actor(Shelf, "k").add("tea") == "tea"


# Changing the type


def version(state_type, **members):
    members |= {"__annotations__": {"state": state_type}, "read": lambda self: self.state}
    return tool_actor(name="Shelf")(type("Renamed", (DurableActor,), members))


class Wider(Struct):
    items: list[str] = []
    owner: str = "nobody"


class Modelled(BaseModel):
    items: list[str] = []


@dataclass
class Plain:
    items: list[str] = field(default_factory=list)


class Retyped(Struct):
    items: list[int] = []


class Reworded(Struct):
    things: list[str] = []


async def read_as(host, kind):
    return await (await host.start()).actor(kind).read()


async def test_a_state_that_gains_a_field_loads_and_one_that_does_not_fit_is_kept(host):
    await (await host.start()).actor(Shelf).add("tea")
    assert await read_as(host, version(Wider)) == Wider(["tea"])
    assert await read_as(host, version(Modelled)) == Modelled(items=["tea"])
    assert await read_as(host, version(Plain)) == Plain(["tea"])
    for unfit in (Retyped, Reworded):
        with pytest.raises(StateMismatch, match=rf"'Shelf' does not fit {unfit.__name__}.*\.items"):
            await read_as(host, version(unfit))
    upgrade = staticmethod(lambda old: {"things": old.pop("items")})
    assert await read_as(host, version(Reworded, upgrade=upgrade)) == Reworded(["tea"])
    assert await read_as(host, version(Basket)) == Basket(["tea"])


def test_a_state_needs_defaults():
    class Strict(Struct):
        owner: str

    with pytest.raises(InvalidArgument, match="a default for each field"):
        Runtime(":memory:").actor(version(Strict))
    with pytest.raises(InvalidArgument, match="defaults from its type"):
        Runtime(":memory:").actor(version(Basket, state=Basket(["tea"])))


# In sessions


async def test_a_session_s_state_is_its_own_and_lasts_as_long_as_the_session(anywhere):
    runtime = await anywhere.start(SHOP)
    a, b = [await runtime.sessions.create(name) for name in "ab"]
    for session, item in [(a, "tea"), (b, "jam"), (a, "bomb"), (a, "gun")]:
        await call(session, "add", item=item)
    assert await outcomes(a) == ["ok", "error", "error"]
    a = await anywhere.restart("a")
    assert await call(a, "add", item="milk") == "tea milk"
    await anywhere.runtime.sessions.delete("a")
    assert await call(await anywhere.runtime.sessions.create("a"), "show") == "[]"


async def test_the_application_reaches_a_session_s_actor_by_the_session_s_id(host):
    runtime = await host.start(SHOP)
    session, cart = await runtime.sessions.create("s"), runtime.actor(Cart, "s")
    await asyncio.gather(call(session, "add", item="a"), *map(cart.add, "bcd"))
    assert sorted(await cart.show()) == list("abcd")
    await session.archive()
    with pytest.raises(SessionArchived):
        await cart.add("e")
    with pytest.raises(SessionNotFound):
        await runtime.actor(Cart, "missing").show()


async def test_state_is_found_again_from_a_snapshot(host, monkeypatch):
    monkeypatch.setattr("greenroom.actors.session.snapshots._EVERY", 4)
    session = await (await host.start(SHOP)).sessions.create("s")
    await call(session, "add", item="tea")
    for _ in range(5):
        await say(session)
    assert await host.runtime.journal.load_snapshot("s")
    assert await call(await host.restart(), "add", item="jam") == "tea jam"


def gated_cart(gate, **options):
    @tool_actor(scope="session", name="Cart")
    class Gated(Shelf):
        @tool(**options)
        async def slowly(self, item: str) -> str:
            self.state.items.append(item)
            return await gate.run(None, None)

    return Gated


@pytest.mark.parametrize("ending", ["cancel", "timeout", "crash", "restart"])
async def test_a_call_that_is_cut_off_has_its_effect_once_or_not_at_all(host, ending):
    cart = gated_cart(gate := Gate(), timeout=0.02 if ending == "timeout" else 20)
    session = await host.session(ToolCall("slowly", {"item": "tea"}), tools=[cart])
    await session.send("go")
    await gate.reached()
    if ending == "cancel":
        await session.cancel()
    elif ending != "timeout":
        session = await host.restart() if ending == "restart" else await crash(session) or session
        await gate.reached()
        gate.open()
    await session.wait_idle()
    expected = (["ok"], ["tea"]) if ending in ("crash", "restart") else (["cancelled"], [])
    assert (await outcomes(session), await host.runtime.actor(cart, "s").show()) == expected


@workflow(tools=[Cart])
async def order(run, text):
    return await asyncio.gather(*(run.call("add", item=item) for item in text))


async def test_a_workflow_s_calls_side_by_side_each_run_once(host):
    session = await (await host.start(order)).sessions.create("s")
    assert (await say(session, "abcd")).output == ["a", "a b", "a b c", "a b c d"]
    assert len(await stored(host.runtime, "tool.started")) == 4


@pytest.mark.parametrize("failing", range(1, 8))
async def test_no_failed_append_loses_or_repeats_a_change(failing):
    class Flaky(MemoryJournal):
        appends = 0

        def append(self, events):
            self.appends += 1
            if self.appends not in (failing + 1, failing + 3):
                return super().append(events)
            (failed := asyncio.Future()).set_exception(JournalError("the disk is failing"))
            return failed

    async with Runtime(Flaky(SessionView()), agents=[order]) as runtime:
        session = await runtime.sessions.create("s")
        with suppress(JournalError):
            await session.send("abcd", key="k")
        results = (await say(session, "abcd", key="k")).output
        items = await runtime.actor(Cart, "s").show()
        assert sorted(items) == list("abcd")
        assert sorted(results, key=len) == [" ".join(items[: n + 1]) for n in range(4)]


async def test_a_call_that_began_while_the_last_result_was_failing_to_be_stored_is_run_again():
    second_began, first_stored = asyncio.Event(), asyncio.Event()

    class Reluctant(MemoryJournal):
        def append(self, events):
            if any(event.topic == "actor.saved" for event in events):
                if not second_began.is_set():
                    (failed := asyncio.Future()).set_exception(JournalError("the disk is failing"))
                    return failed
                first_stored.set()
            return super().append(events)

    @tool_actor(scope="session")
    class Late(Shelf):
        @tool
        async def add_later(self, item: str) -> str:
            second_began.set()
            await first_stored.wait()
            return await self.add(item)

    @workflow(tools=[Late])
    async def both(run, _):
        return await asyncio.gather(run.call("add", item="a"), run.call("add_later", item="b"))

    async with Runtime(Reluctant(SessionView()), agents=[both], random=Random(1)) as runtime:
        assert (await say(await runtime.sessions.create("s"))).output == ["a", "a b"]
        # It need not run again if it happened to begin during a retry, and so saw the right state.
        assert len(await stored(runtime, "tool.started")) in (2, 3)


async def test_the_crash_test_finds_nothing_done_twice():
    report = await crash_test(order, "ab")
    assert report.ok, report


async def test_an_incognito_session_s_state_never_reaches_the_disk(host):
    runtime = await host.start(SHOP, Agent(name="stock", model="offline", tools=[Shelf]))
    private = await runtime.sessions.create(incognito=True)
    await call(private, "add", item="hush")
    assert await runtime.actor(Cart, private.id).add("hush") == "hush hush"
    await runtime.actor(Shelf).add("tea")
    sharing = await runtime.sessions.create(agent="stock", incognito=True)
    assert "incognito session cannot change Shelf" in await call(sharing, "add", item="hush")
    assert await call(sharing, "show") == '["tea"]'
    await host.stop()
    assert b"hush" not in stored_bytes(host.store)


async def test_a_fork_takes_the_state_that_its_history_led_to_and_so_does_an_import(host):
    async def forks(session):
        copies = [await session.fork(message.id) for message in await session.messages()]
        return ["".join(await runtime.actor(Cart, copy.id).show()) for copy in copies]

    runtime = await host.start(SHOP, order)
    chat, flow = [await runtime.sessions.create(agent=agent) for agent in (SHOP, order)]
    for item in "ab":
        await call(chat, "add", item=item)
        await say(flow, item)
    for session in (chat, flow):
        lines = [line async for line in session.export("jsonl")]
        imported = await runtime.sessions.import_text("".join(lines))
        for each in (session, await session.fork(), imported):
            assert await forks(each) == ["", "a", "a", "a", "a", "ab", "ab", "ab"]
    await call(await chat.fork(), "add", item="c")
    assert await runtime.actor(Cart, chat.id).show() == ["a", "b"]


async def test_a_fork_leaves_out_the_changes_of_a_round_that_is_still_open(host):
    gate = Gate()
    model = FunctionModel(lambda _: [ToolCall("add", {"item": "tea"}), gate.call])
    session = await host.session(model=model, tools=[Cart, gate])
    await session.send("go")
    async for event in session.events():
        if event.topic == "actor.saved":
            break
    assert await host.runtime.actor(Cart, (await session.fork()).id).show() == []

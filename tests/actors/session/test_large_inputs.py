"""Large inputs wait in the journal and not in memory, and behave as small ones do."""

import asyncio
import gc
import tracemalloc
import weakref
from datetime import UTC, datetime, timedelta

import pytest

from greenroom import Agent, Image, LimitExceeded, Limits, MailboxFull, TurnOptions
from greenroom.actors.rules.state import SessionState
from greenroom.actors.session import backlog
from greenroom.plugins.loops import ChatLoop
from tests.scripting import Gate, Script, texts
from tests.simulation.world import simulate

LARGE = 100_000
TOMORROW = timedelta(days=1)


def large(name):
    return name.ljust(LARGE)


async def test_queued_inputs_take_no_memory_after_a_restart_either(host):
    session = await host.session(gate := Gate())
    await session.send("first")
    await gate.reached()
    for number in range(40):
        await session.send(large(str(number)))
    runtime = await host.start(Agent(model=Script(gate)), resume=False)
    session = await runtime.sessions.get("s")
    tracemalloc.start()
    try:
        assert (await session.status()).queued_inputs == 40
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 10 * LARGE


async def test_a_queued_input_is_let_go_of_once_it_is_stored(host):
    session = await host.session(gate := Gate())
    await session.send("first")
    await gate.reached()
    tracemalloc.start()
    try:
        for number in range(40):
            await session.send(large(str(number)))
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
    made_here = snapshot.filter_traces([tracemalloc.Filter(True, __file__)])
    assert sum(trace.size for trace in made_here.traces) < 5 * LARGE


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


async def test_a_step_lets_go_of_its_context_when_it_ends(host, no_collector):
    steps = []

    class Watched(ChatLoop):
        async def step(self, step):
            steps.append(weakref.ref(step))
            return await super().step(step)

    runtime = await host.start(Agent(model=Script("one", "two"), loop=Watched()))
    session = await runtime.sessions.create()
    for text in "ab":
        await (await session.send(text)).result()
    assert len(steps) == 2 and steps[0]() is None


async def test_a_session_lets_go_of_its_history_when_it_sleeps(host, no_collector):
    def in_memory():
        states = (each for each in gc.get_objects() if type(each) is SessionState)
        return {state.listing.id for state in states} & {"sleeper", "newcomer"}

    runtime = await host.start(Agent(model="offline"), max_active=1)
    await (await runtime.sessions.create("sleeper")).add_message("user", "hello")
    await runtime.sessions.create("newcomer")
    assert in_memory() == {"newcomer"}


@pytest.mark.parametrize("restart", [False, True])
async def test_large_inputs_run_whole_and_in_order_and_can_be_cancelled(host, restart):
    session = await host.session(gate := Gate())
    await session.send("first")
    await gate.reached()
    image, options = Image(bytes(LARGE), "image/png"), TurnOptions(max_steps=3)
    sends = [
        session.send(large(name), metadata={"n": name}, images=[image], options=options)
        for name in "abcd"
    ]
    ids = [turn.id for turn in await asyncio.gather(*sends)]
    if restart:
        session = await (await host.start(Agent(model=Script(gate)))).sessions.get("s")
    turns = [await session.turn(id) for id in ids]
    assert await turns[2].cancel()
    gate.open()
    results = [await turn.result() for turn in turns]
    assert [result.metadata["n"] for result in results] == [*"abcd"]
    asked = [message for message in await session.messages() if message.role == "user"][1:]
    assert [(m.text, m.images) for m in asked] == [(large(name), [image]) for name in "abd"]


async def test_a_turn_that_resumes_has_the_input_that_had_waited(host):
    session = await host.session(first := Gate(), second := Gate())
    await session.send("first")
    await first.reached()
    dropped = await session.send("dropped")
    turn = await session.send(large("a"), metadata={"n": 1})
    await dropped.cancel()
    first.open()
    await second.reached()
    session = await (await host.start(Agent(model=Script()))).sessions.get("s")
    assert (await (await session.turn(turn.id)).result()).metadata == {"n": 1}


async def test_a_large_timer_is_listed_whole_and_rings(host):
    session = await host.session()
    turn = await session.send(large("ring"), at=TOMORROW)
    assert [timer.text for timer in await session.timers()] == [large("ring")]
    later = await host.start(Agent(model=Script()), clock=lambda: datetime.now(UTC) + 2 * TOMORROW)
    session = await later.sessions.get("s")
    await (await session.turn(turn.id)).result()
    assert await texts(session) == [large("ring"), "done"]


async def test_inputs_that_must_stay_in_memory_are_bounded_in_bytes(host):
    session = await host.session(gate := Gate(), runtime={"limits": Limits(context_bytes=LARGE)})
    await session.send("first")
    await gate.reached()
    for add in (
        lambda: session.send(large("a"), when_busy="steer"),
        lambda: session.schedule(large("a"), cron="@yearly"),
    ):
        await add()
        await add()
        with pytest.raises(MailboxFull, match="holds over 100,000 bytes"):
            await add()


async def test_a_message_holds_only_so_many_images(host):
    session, image = await host.session(), Image(b"", "image/png")
    with pytest.raises(LimitExceeded, match="10,001 images"):
        await session.send("look", images=[image] * 10_001)


async def test_a_long_fork_lets_other_sessions_work_and_survives_a_restart(host):
    sessions = (await host.start(Agent(model=Script()))).sessions
    lines = [f'{{"role": "user", "content": "n{number}"}}' for number in range(3000)]
    original = await sessions.import_text("\n".join(lines))
    other = await sessions.create()
    forking = asyncio.create_task(original.fork(id="fork"))
    while not forking.done():
        await other.record("note.made")
    await forking
    sessions = (await host.start(Agent(model=Script()))).sessions
    assert await texts(await sessions.get("fork")) == [f"n{number}" for number in range(3000)]


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 100), marks=pytest.mark.slow)])
def test_every_promise_is_kept_through_crashes_when_every_input_counts_as_large(monkeypatch, seeds):
    monkeypatch.setattr(backlog, "_SMALL_BYTES", 0)
    assert {seed: broken for seed in seeds if (broken := simulate(seed).record.broken)} == {}


async def test_a_large_timer_of_a_tenant_is_listed_with_its_text(host):
    await host.session()
    session, text = await host.runtime.tenant("acme").sessions.create("s"), "long " * 5000
    await session.send(text, at=TOMORROW)
    assert [timer.text for timer in await session.timers()] == [text]

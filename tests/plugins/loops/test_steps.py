"""A step's result is stored once, and every replay gets it as the first run did."""

import asyncio
import random
import threading
from datetime import datetime
from functools import partial

import pytest
from msgspec import Struct

from greenroom import InvalidArgument, Limits, Run, TurnOptions, step, workflow
from greenroom.plugins.loops import settling
from greenroom.testing import crash
from tests.plugins.loops.running import finish, replayed, start
from tests.scripting import Gate, stored, texts, until


class Order(Struct):
    id: str
    placed: datetime
    lines: tuple[int, ...]


class Declined(Exception):
    def __init__(self, code, *, card):
        super().__init__(f"declined with {code}")
        self.code, self.card = code, card


class Odd(LookupError):
    def __init__(self, lock):
        self.lock = lock

    def __str__(self):
        return f"odd: {type(self.lock).__name__}"


async def test_a_step_runs_once_and_gives_its_annotated_type_each_time(host):
    runs, seen = [], []

    def find(id: str) -> Order:
        runs.append(threading.current_thread() is threading.main_thread())
        return Order(id, datetime(2030, 1, 1), (1, 2))

    async def untyped():
        runs.append("async")
        return (1, 2)

    async def flow(run, text):
        seen.append((await run.step(find, text), await run.step(untyped)))
        await run.wait("go")
        return seen[-1][0].id

    assert (await replayed(host, flow)).text == "go"
    assert runs == [False, "async"]
    assert seen == [(Order("go", datetime(2030, 1, 1), (1, 2)), [1, 2])] * 2


@pytest.mark.parametrize(
    "error",
    [
        KeyError("a"),
        FileNotFoundError(2, "No such file", "a.txt"),
        Declined(51, card="4242"),
        Odd(threading.Lock()),
        ValueError(object),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
    ],
)
async def test_a_step_s_exception_is_raised_again_with_its_class_and_text(host, error):
    runs, caught = [], []

    def fail():
        runs.append(1)
        raise error

    async def flow(run, text):
        try:
            await run.step(fail)
        except type(error) as again:
            caught.append((str(again), getattr(again, "code", None), getattr(again, "errno", None)))
        await run.wait("go")

    assert (await replayed(host, flow)).status == "completed"
    same = (str(error), getattr(error, "code", None), getattr(error, "errno", None))
    assert (runs, caught) == ([1], [same, same])


@pytest.mark.parametrize("seed", range(4))
async def test_branches_and_races_replay_in_the_order_in_which_they_ran(host, seed):
    chance, stories, runs = random.Random(seed), [], []

    async def draw() -> float:
        runs.append(1)
        await asyncio.sleep(chance.random() / 200)
        return chance.random()

    async def nested(depth, work):
        return await (asyncio.gather(nested(depth - 1, work)) if depth else work)

    async def flow(run, text):
        stories.append(story := [])

        async def branch(name):
            for _ in range(3):
                story.append((name, await nested(name * 4, run.step(draw))))

        await asyncio.gather(*map(branch, range(4)))
        racers = [asyncio.create_task(nested(9, run.step(draw))) for _ in range(3)]
        done, _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        story.append([racer in done for racer in racers])
        await asyncio.wait(racers)
        await run.wait("go")

    assert (await replayed(host, flow)).status == "completed"
    assert len(stories) == 2 and stories[0] == stories[1]
    assert (len(runs), sum(stories[0][-1])) == (15, 1)


async def test_the_event_loop_has_the_private_names_that_settling_reads():
    loop, marker = asyncio.get_running_loop(), object()
    settling.current.set(marker)
    handle = loop.call_soon(id, 0)
    assert handle in loop._ready and handle._context[settling.current] is marker


async def test_time_and_chance_replay_alike(host):
    seen = []

    async def flow(run, text):
        first = (run.now(), run.random.random())
        await run.step(partial(max, 1), 2)
        seen.append((first, run.now(), run.random.random(), [m.text for m in run.messages()]))
        await run.wait("go")

    await replayed(host, flow)
    assert seen[0] == seen[1] and seen[0][3] == ["go"]
    assert seen[0][0][0] < seen[0][1]


async def test_only_a_step_whose_result_a_crash_hid_runs_again(host):
    done, gate = [], Gate()

    async def flow(run, text):
        await run.step(done.append, "first")
        return await run.step(gate.run, None, None)

    session, turn = await start(host, flow)
    await gate.reached()
    await crash(session)
    await gate.reached()
    gate.open()
    assert ((await turn.result(20)).text, done, gate.runs) == ("opened", ["first"], 2)


async def test_a_stop_waits_for_a_running_step_and_starts_no_other(host):
    gate, later = Gate(), []

    async def flow(run, text):
        await run.step(gate.run, None, None)
        await run.step(later.append, 1)

    _, turn = await start(host, flow, drain_seconds=0.6)
    await gate.reached()
    stopping = asyncio.create_task(host.stop())
    while host.runtime._settings.working:
        await asyncio.sleep(0.005)
    gate.open()
    await stopping
    assert later == []
    await (await (await host.restart()).turn(turn.id)).result(20)
    assert (gate.runs, later) == (1, [1])


async def test_retries_are_counted_across_a_replay_and_a_timeout_is_an_attempt(host):
    attempts = []

    @step(retries=2, backoff=0.01, timeout=0.05)
    async def flaky() -> int:
        attempts.append(1)
        if len(attempts) == 1:
            await asyncio.sleep(9)
        if len(attempts) == 2:
            raise ConnectionError("away")
        return len(attempts)

    @step(retries=5, retry_on=(ConnectionError,))
    def wrong() -> None:
        attempts.append(2)
        raise ValueError("no use trying again")

    async def flow(run, text):
        got = await run.step(flaky)
        with pytest.raises(ValueError, match="no use"):
            await run.step(wrong)
        await run.wait("go")
        return str(got)

    assert ((await replayed(host, flow)).text, attempts) == ("3", [1, 1, 1, 2])
    errors = [r.error.message for r in await stored(host.runtime, "step.finished") if r.error]
    assert errors == ["step 'flaky' did not finish within 0.05 s", "away", "no use trying again"]


def lock():
    return threading.Lock()


def huge() -> str:
    return "x" * 2000


def liar() -> int:
    return "seven"


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lock, "the result of step 'lock' cannot be stored as JSON"),
        (step(retries=9)(huge), "the result of step 'huge' has 2,000 bytes"),
        (liar, "the result of step 'liar' does not fit its annotated type"),
    ],
)
async def test_a_result_that_cannot_be_stored_is_an_error_that_names_the_step(
    host, function, error
):
    async def flow(run, text):
        await run.step(function)

    result = await finish(host, flow, limits=Limits(step_bytes=1000))
    assert (result.status, result.reason) == ("failed", "error") and error in result.error
    assert len(await stored(host.runtime, "step.finished")) == 1


@pytest.mark.parametrize(
    ("limits", "error"),
    [
        (Limits(run_steps=3), "step 'huge' would pass the limit of 3 steps"),
        (Limits(context_bytes=9000), "step 'huge', with the run's earlier results, has 10,010"),
    ],
)
async def test_a_run_that_never_ends_is_stopped_at_a_step(host, limits, error):
    async def flow(run, text):
        while True:
            await run.step(huge)

    assert error in (await finish(host, flow, limits=limits)).error


async def test_a_step_cannot_take_steps(host):
    async def flow(run, text):
        async def inner(run) -> None:
            await run.sleep(1)

        await run.step(inner, run)

    assert "'sleep' was called from inside a step" in (await finish(host, flow)).error


async def test_deps_and_handles_may_be_arguments(host):
    def use(deps, lock) -> int:
        deps.append(1)
        return len(deps)

    async def flow(run, text):
        count = await run.step(use, run.deps, threading.Lock())
        await run.wait("go")
        return str(count)

    session, turn = await start(host, flow, deps=[])
    await until(turn, "step.waiting")
    await crash(session)
    await session.signal("go")
    assert (await turn.result(20)).text == "1"


async def test_what_a_run_says_is_streamed_and_stored_once(host):
    async def flow(run, text):
        run.say("Looking")
        run.say("…")
        await run.step(run.say, " still looking")
        await run.wait("go")
        run.say("Found it.")
        return "Found it."

    session, turn = await start(host, flow)
    async with host.runtime.bus.subscribe("turn.delta") as deltas:
        await until(turn, "step.waiting")
        await crash(session)
        await session.signal("go")
        await turn.result(20)
        heard = [(await anext(deltas)).data.text for _ in range(deltas.lag)]
    assert heard[-2:] == [" still looking", "Found it."] and heard.count("Looking") <= 1
    assert await texts(session) == ["go", "Looking… still looking", "Found it."]


async def test_the_annotated_result_is_the_turn_s_output(host):
    async def flow(run: Run, text: str) -> Order:
        return Order(text, datetime(2030, 1, 1), ())

    result = await finish(host, flow)
    assert result.output == Order("go", datetime(2030, 1, 1), ())
    assert result.text == '{"id":"go","placed":"2030-01-01T00:00:00","lines":[]}'

    async def wrong(run: Run, text: str) -> Order:
        return 7

    await host.runtime.sessions.delete("s")
    assert (await finish(host, wrong)).reason == "invalid_output"


async def test_each_turn_is_a_new_run_that_sees_the_earlier_messages(host):
    async def flow(run, text):
        return f"{await run.step(next, counter)} after {len(run.messages())}"

    counter = iter(range(9))
    session, first = await start(host, flow)
    second = await session.send("go")
    assert [(await turn.result(20)).text for turn in (first, second)] == ["0 after 1", "1 after 3"]


async def test_what_a_workflow_cannot_honour_is_refused(host):
    async def flow(run, text):
        await run.wait("go")

    session, _ = await start(host, flow)
    with pytest.raises(InvalidArgument, match="cannot be steered"):
        await session.send("also", when_busy="steer")
    with pytest.raises(InvalidArgument, match="takes no model"):
        await session.send("next", options=TurnOptions(model="offline"))
    with pytest.raises(InvalidArgument, match="cannot compact"):
        await session.compact()

    async def numbers(run, count: int): ...

    for function in (lambda run, text: None, numbers, asyncio.sleep.__call__):
        with pytest.raises(InvalidArgument, match="must be: async def"):
            workflow(function)


async def test_each_message_follows_its_own_deltas_though_branches_speak_at_once(host):
    async def branch(run, word):
        run.say(word)
        await run.sleep(0)

    @workflow
    async def chorus(run: Run, text: str) -> str:
        await run.sleep(0)
        await asyncio.gather(branch(run, "one"), branch(run, "two"), branch(run, "three"))
        return "end"

    runtime = await host.start(chorus)
    shown, pairs = "", []
    async with runtime.bus.subscribe("**") as events:
        await (await runtime.sessions.create()).send("go")
        while (event := await anext(events)).topic != "turn.finished":
            if event.topic == "message.added" and event.data.role == "assistant":
                pairs.append((shown, event.data.text))
            if event.topic in ("message.added", "turn.reset"):
                shown = ""
            shown += event.data.text if event.topic == "turn.delta" else ""
    assert pairs == [(word, word) for word in ("one", "two", "three", "end")]

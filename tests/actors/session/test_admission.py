"""Turns that wait for a model: their order, their memory, and outages."""

import asyncio

import pytest

from greenroom import Agent, MailboxFull, ToolCall
from greenroom.actors import Capacity, ModelUnavailable
from greenroom.actors.ports import capacity as capacities
from greenroom.actors.rules.turns import MAX_CRASHES
from greenroom.actors.session import admission, requesting
from greenroom.actors.session.local import LocalSessions
from greenroom.actors.values.fair_queue import FairQueue, Place
from greenroom.plugins.models import OpenAI
from greenroom.testing import FunctionModel
from tests.fake_openai import Fail, FakeOpenAI
from tests.scripting import Gate, Script, say, stored, until, waiting


@pytest.fixture(autouse=True)
def quick_probes(monkeypatch):
    for name in ("_FIRST_PROBE", "_LONGEST_PROBE", "_DOUBLING_SECONDS"):
        monkeypatch.setattr(capacities, name, 0.02)
    monkeypatch.setattr(requesting, "_LONGEST_OWN_WAIT", 0.02)


def limited(model, slots=1, **settings):
    model.capacity = Capacity(slots, **settings)
    return model


async def send_to_new(runtime, *names):
    return [await (await runtime.sessions.create(name)).send(name) for name in names]


async def statuses(turns):
    return {(await turn.result(20)).status for turn in turns}


async def eventually(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


def served(*places):
    queue = FairQueue()
    for name, *place in places:
        queue.add(name, Place(*place))
    return "".join(queue.pop() for _ in places)


def test_started_work_goes_first_and_roots_and_tenants_take_turns():
    assert served(("n", None, "n", False), ("s", None, "s", True), ("t", None, "t", True)) == "stn"
    wide = [(name, None, "root", True) for name in "abc"]
    assert served(*wide, ("x", None, "x", False), ("y", None, "y", False)) == "axbyc"
    flood = [(name, "acme", name, True) for name in "abc"]
    assert served(*flood, ("x", "other", "x", False)) == "axbc"


async def test_turns_that_wait_for_a_slot_sleep_say_so_and_all_run(host):
    gate = Gate()
    runtime = await host.start(Agent(model=limited(Script(gate))), max_active=3)
    turns = await send_to_new(runtime, *map(str, range(30)))
    await eventually(lambda: runtime.awake <= 3)
    [wait] = (await (await runtime.sessions.get("29")).status()).waiting_for
    assert (wait.kind, wait.name, wait.error) == ("model", "test:function", None)
    gate.open()
    assert await statuses(turns) == {"completed"}
    assert not any(each.after_crash for each in await stored(runtime, "turn.resumed", "29"))


async def test_turns_far_back_in_a_queue_sleep_although_more_may_be_awake(host, monkeypatch):
    monkeypatch.setattr(admission, "_LONG_QUEUE", 4)
    gate = Gate()
    runtime = await host.start(Agent(model=limited(Script(gate))))
    turns = await send_to_new(runtime, *map(str, range(30)))
    await eventually(lambda: runtime.awake == 1 + 4)
    gate.open()
    assert await statuses(turns) == {"completed"}


async def test_a_crash_is_not_held_against_a_turn_that_only_waited(host, monkeypatch):
    async def crash(self, seconds):
        self._settings.working = False
        await self.actors.stop(0)
        self.admission.close()

    monkeypatch.setattr(LocalSessions, "stop", crash)
    gate = Gate()
    model = limited(FunctionModel(lambda _: gate.run(None, None)))
    runtime = await host.start(Agent(model=model), resume=False)
    await send_to_new(runtime, "a")
    [turn] = await send_to_new(runtime, "s")
    for number in range(MAX_CRASHES + 1):
        await gate.reached()
        session = await host.restart()
        await send_to_new(host.runtime, str(number))  # it takes the only slot
        await session.status()
    gate.open()
    assert (await (await session.turn(turn.id)).result(20)).status == "completed"
    assert [each.after_crash for each in await stored(host.runtime, "turn.resumed")] == [False]


async def test_a_started_turn_goes_before_new_ones(host):
    asked = []

    async def answer(messages):
        asked.append(messages[0].text)
        await asyncio.sleep(0.01)
        return ToolCall("gate") if len(messages) < 5 else "done"

    gate = Gate().open()
    runtime = await host.start(Agent(model=limited(FunctionModel(answer)), tools=[gate]))
    assert await statuses(await send_to_new(runtime, *"abcdefghij")) == {"completed"}
    last_step = len(asked) - asked[::-1].index("a")
    assert len(set(asked[:last_step])) <= 4


async def test_one_sessions_sub_agents_do_not_starve_another(host):
    asked, gate = [], Gate()

    async def answer(messages):
        asked.append(text := messages[-1].text)
        if text == "wide":
            return [ToolCall("helper", {"task": "part"})] * 30
        return await gate.run(None, None)

    model = limited(FunctionModel(answer))
    runtime = await host.start(Agent(model=model, tools=[Agent(name="helper", model=model)]))
    turns = await send_to_new(runtime, "wide")
    await eventually(lambda: model.capacity.waiting(None) == 29)
    turns += await send_to_new(runtime, "other")
    gate.open()
    assert await statuses(turns) == {"completed"}
    assert asked.index("other") <= 3


async def test_input_past_the_backlog_is_refused_and_leaving_makes_room(host):
    gate = Gate()
    runtime = await host.start(Agent(model=limited(Script(gate), max_waiting=2)))
    first, cancelled, _ = await send_to_new(runtime, "a", "b", "c")
    with pytest.raises(MailboxFull, match="2 turns are waiting"):
        await send_to_new(runtime, "d")
    assert (await (await runtime.sessions.get("d")).info()).seq == 1
    await cancelled.cancel()
    await runtime.sessions.delete("c")
    turns = await send_to_new(runtime, "e", "f")
    await first.cancel()
    assert await statuses(turns) == {"completed"}


class Provider(FunctionModel):
    """It is away until `back`."""

    def __init__(self, **settings):
        super().__init__(self._answer)
        self.capacity = Capacity(100, **settings)
        self.back, self.refused, self.at_once = False, 0, []
        self._running = 0

    async def _answer(self, messages):
        if not self.back or messages[-1].text == "poison":
            self.refused += 1
            raise ModelUnavailable("HTTP 503")
        self._running += 1
        self.at_once.append(self._running)
        await asyncio.sleep(0.03)
        self._running -= 1
        return "ok"


async def test_an_outage_holds_turns_and_one_probe_at_a_time_finds_its_end(host):
    runtime = await host.start(Agent(model=(model := Provider())), max_active=2)
    turns = await send_to_new(runtime, *map(str, range(40)))
    await eventually(lambda: runtime.awake <= 2)
    assert (await waiting(await runtime.sessions.get("39"), "model")).error == "HTTP 503"
    assert model.capacity._in_use <= 1
    model.back = True
    assert await statuses(turns) == {"completed"}
    assert max(model.at_once[:3]) <= 2 < max(model.at_once)


async def test_held_turns_outlast_a_restart(host):
    session = await host.session(model=(model := Provider()))
    turn = await session.send("go")
    await until(session, "turn.paused")
    session = await host.restart()
    model.back = True
    assert (await (await session.turn(turn.id)).result(20)).text == "ok"


async def test_an_outage_past_its_time_fails_every_turn_and_an_answer_ends_it(host):
    runtime = await host.start(Agent(model=(model := Provider(outage_seconds=0.2))))
    turns = await send_to_new(runtime, *"abcdefgh")
    assert await statuses(turns) == {"failed"}
    assert (await turns[-1].result()).error == "HTTP 503"
    model.back = True
    assert await statuses(await send_to_new(runtime, "i")) == {"completed"}
    assert model.capacity.problem is None


async def test_a_request_that_always_fails_holds_up_no_other_and_fails_in_time(host):
    runtime = await host.start(Agent(model=(model := Provider(outage_seconds=1))))
    model.back = True
    poison = await send_to_new(runtime, "poison")
    assert await statuses(await send_to_new(runtime, *"abc")) == {"completed"}
    assert await statuses(poison) == {"failed"}


async def over_http(host, server, **settings):
    plugin = OpenAI(base_url=server.url, retry_delay=0.001, **settings)
    return await host.session(model="openai:m", runtime={"plugins": [plugin]})


@pytest.mark.parametrize("status", [429, 500, 503, 529])
async def test_a_server_that_is_away_or_over_its_limit_holds_the_turn(host, status):
    async with FakeOpenAI(*[Fail(status)] * 7, "back") as server:
        assert (await say(await over_http(host, server))).text == "back"
        await host.stop()


@pytest.mark.parametrize("status, settings, tries", [(503, {"retries": 1}, 2), (401, {}, 1)])
async def test_explicit_retries_and_a_wrong_key_fail_without_holding(host, status, settings, tries):
    async with FakeOpenAI(*[Fail(status)] * 7) as server:
        result = await say(await over_http(host, server, **settings))
        assert (result.status, len(server.requests)) == ("failed", tries)
        await host.stop()


async def test_silence_is_an_outage_only_from_a_server_that_has_answered(host):
    async with FakeOpenAI("hello") as server:
        session = await over_http(host, server)
        await say(session)
    await session.send("again")
    assert (await waiting(session, "model")).error
    session = await over_http_again(host, server)
    assert "is the server running?" in (await say(session)).error


async def over_http_again(host, server):
    host.store = host.store.with_name("another")
    return await over_http(host, server)


async def test_an_outage_does_not_wake_the_backlog_while_requests_are_retried(host):
    async with FakeOpenAI(default=Fail(503)) as server:
        plugin = OpenAI(base_url=server.url, retry_delay=0.05, max_concurrent=2)
        runtime = await host.start(Agent(model="openai:m"), plugins=[plugin], max_active=2)
        sessions = [await runtime.sessions.create() for _ in range(20)]
        turns = await asyncio.gather(*(each.send(each.id) for each in sessions))
        await eventually(lambda: len(server.requests) >= 4)
        assert len({str(request["messages"]) for request in server.requests[:4]}) == 2
        await eventually(lambda: runtime.awake <= 2)
        server.default = "back"
        assert await statuses(turns) == {"completed"}
        await host.stop()


async def test_started_turns_that_always_fail_do_not_take_every_probe(host):
    failed = set()

    def answer(messages):
        if messages[-1].result:
            failed.add(messages[0].text)
            raise ModelUnavailable("HTTP 500")
        return "ok" if messages[0].text == "healthy" else ToolCall("gate")

    gate, model = Gate(), limited(FunctionModel(answer), 8)
    runtime = await host.start(Agent(model=model, tools=[gate]))
    await send_to_new(runtime, *"abcdef")
    await eventually(lambda: gate.runs == 6)
    gate.open()
    await eventually(lambda: len(failed) == 6)
    assert await statuses(await send_to_new(runtime, "healthy")) == {"completed"}


async def test_a_step_that_fails_again_after_another_was_answered_is_no_outage():
    capacity, place = Capacity(2), Place(None, "s", False)
    await (first := capacities.Slot(capacity, place)).acquire()
    await (other := capacities.Slot(capacity, place)).acquire()
    capacity.failed(first, "HTTP 500", 0)
    first.release()
    other.release()
    await other.acquire()
    capacity.answered(other)
    await (again := capacities.Slot(capacity, place, first.failed_at)).acquire()
    assert capacity.failed(again, "HTTP 500", 0) and capacity.problem is None


async def test_a_probe_that_is_cancelled_is_followed_by_the_next(host, monkeypatch):
    monkeypatch.setattr(capacities, "_PROBE_PATIENCE", 3600)
    model = limited(Script(ModelUnavailable("HTTP 503"), probe := Gate()))
    runtime = await host.start(Agent(model=model))
    [first] = await send_to_new(runtime, "a")
    await probe.reached()
    turns = await send_to_new(runtime, "b")
    await first.cancel()
    assert await statuses(turns) == {"completed"}


def test_an_outage_does_not_outlive_its_event_loop():
    capacity = Capacity(1)

    async def fail():
        slot = capacities.Slot(capacity, Place(None, "s", False))
        await asyncio.wait_for(slot.acquire(), 20)
        assert capacity.failed(slot, "HTTP 503", 60)
        slot.release()

    asyncio.run(fail())
    asyncio.run(fail())


async def test_a_full_queue_does_not_refuse_steering_which_adds_no_turn(host):
    runtime = await host.start(Agent(model=limited(Script(Gate()), max_waiting=1)))
    running, _ = await send_to_new(runtime, "a", "b")
    steered = await (await runtime.sessions.get("a")).send("also", when_busy="steer")
    assert steered.id == running.id


async def test_a_held_turn_that_moves_to_a_wrong_address_is_not_held_for_it(host):
    async with FakeOpenAI() as gone:
        wrong = OpenAI(base_url=gone.url, retry_delay=0.001)
    away = limited(Script(ModelUnavailable("HTTP 503", 200)))
    session = await host.session(model=away, runtime={"plugins": [wrong]})
    turn = await session.send("go")
    await waiting(session, "model")
    await session.update(models={"large": "openai:m"})
    assert "is the server running?" in (await turn.result(20)).error


async def test_a_held_turn_is_held_again_if_its_server_is_silent_after_a_restart(host):
    async with FakeOpenAI(default=Fail(503)) as server:
        await (await over_http(host, server)).send("go")
        await until(await host.runtime.sessions.get("s"), "turn.paused")
        await host.stop()
    again = OpenAI(base_url=server.url, retry_delay=0.001)
    runtime = await host.start(Agent(model="openai:m"), plugins=[again])
    async for event in (await runtime.sessions.get("s")).events():
        assert event.topic != "turn.finished"
        if event.topic == "turn.paused" and "cannot connect" in (event.data.error or ""):
            break


@pytest.mark.parametrize("doubling_seconds", [0.02, 3600])
async def test_turns_that_were_held_begin_one_by_one_after_a_restart(
    host, monkeypatch, doubling_seconds
):
    names = [*map(str, range(20))]
    runtime = await host.start(Agent(model=Provider()))
    ids = [turn.id for turn in await send_to_new(runtime, "first")]
    await waiting(await runtime.sessions.get("first"), "model")
    ids += [turn.id for turn in await send_to_new(runtime, *names)]
    await host.stop()

    async def answer(messages):
        asked.append(messages[0].text)
        return await gate.run(None, None)

    asked, gate = [], Gate()
    monkeypatch.setattr(capacities, "_DOUBLING_SECONDS", doubling_seconds)
    runtime = await host.start(Agent(model=limited(FunctionModel(answer), 100)))
    sessions = [await runtime.sessions.get(name) for name in ("first", *names)]
    await asyncio.gather(*(session.status() for session in sessions))
    await send_to_new(runtime, "new")
    await eventually(lambda: "new" in asked)
    if doubling_seconds > 1:
        assert len(asked) == 2
    else:
        gate.open()
        turns = [await session.turn(id) for session, id in zip(sessions, ids, strict=True)]
        assert await statuses(turns) == {"completed"}

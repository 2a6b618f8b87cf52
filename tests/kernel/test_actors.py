"""Loop actors and hosted threading actors, and our contract with pykka's private names."""

import asyncio
import threading
from pathlib import Path

import pykka
import pytest

from greenroom import (
    ActorFailed,
    Child,
    Deadlock,
    FindChild,
    GreenroomError,
    LoopActor,
    MailboxFull,
    Runtime,
    Supervisor,
    ask,
)


class Counting:
    def __init__(self, count=0):
        super().__init__()
        self.count = count

    def add(self, amount):
        self.count += amount
        return self.count

    def on_receive(self, message):
        return message(self) if callable(message) else self.add(message)


class OnLoop(Counting, LoopActor):
    pass


class OnThread(Counting, pykka.ThreadingActor):
    pass


both = pytest.mark.parametrize("kind", [OnLoop, OnThread])


def raising(error):
    def message(_):
        raise error

    return message


@pytest.fixture
async def runtime():
    async with Runtime(":memory:") as runtime:
        yield runtime


@both
async def test_the_ref_is_pykkas_own_from_the_loop_and_from_threads(runtime, kind):
    ref = await runtime.spawn(kind, 10)
    assert isinstance(ref, pykka.ActorRef)
    assert issubclass(ref.actor_class, pykka.Actor)
    ref.tell(1)
    assert await ask(ref, 1) == 12
    assert await ref.ask(1, block=False) == 13
    assert await asyncio.to_thread(ref.ask, 1) == 14
    assert await ref.proxy().add(1) == 15
    assert pykka.ActorRegistry.get_by_urn(ref.actor_urn) is None


@both
@pytest.mark.parametrize("error", [ValueError("bug"), SystemExit(1)])
async def test_the_mailbox_outlives_a_failure_and_no_other_actor_dies(runtime, kind, error):
    bystander = OnThread.start(7)
    ref = await runtime.spawn(kind, 10)
    async with runtime.bus.subscribe("actor.restarted") as restarts:
        for message in (5, raising(error), 1):
            ref.tell(message)
        assert await ask(ref, 1) == 12
        assert (await anext(restarts)).data.name == kind.__name__
    assert await ask(bystander, 0) == 7
    bystander.stop()


@both
async def test_an_asker_gets_the_error_and_only_a_bug_restarts_the_actor(runtime, kind):
    ref = await runtime.spawn(kind)
    await ask(ref, 5)
    with pytest.raises(GreenroomError, match="no"):
        await ask(ref, raising(GreenroomError("no")))
    assert await ask(ref, 0) == 5
    with pytest.raises(KeyError):
        await ask(ref, raising(KeyError()))
    assert await ask(ref, 0) == 0


async def test_a_blocking_ask_on_the_loop_is_a_named_error(runtime):
    ref = await runtime.spawn(OnLoop)
    with pytest.raises(Deadlock):
        ref.ask(1)
    with pytest.raises(Deadlock):
        ref.stop()


async def test_an_actor_that_asks_itself_or_its_asker_gets_a_named_error(runtime):
    one, two, threaded = [await runtime.spawn(kind) for kind in (OnLoop, OnLoop, OnThread)]
    with pytest.raises(Deadlock):
        await ask(one, lambda _: ask(one, 1))
    with pytest.raises(Deadlock):
        await ask(one, lambda _: ask(two, lambda _: ask(one, 1)))
    with pytest.raises(Deadlock):
        await ask(threaded, lambda _: threaded.ask(1))
    with pytest.raises(Deadlock):
        await ask(threaded, lambda actor: actor.actor_ref.ask(1))
    assert await ask(one, lambda _: ask(two, 3)) == 3


async def test_a_timer_that_a_waiting_handler_has_set_may_ask_its_own_actor(runtime):
    async def set_timer(actor):
        asked = asyncio.get_running_loop().create_future()
        asked.get_loop().call_later(0, lambda: asked.set_result(actor.actor_inbox.ask(7)))
        return [await asyncio.wait_for(asked, 5)]

    [reply] = await ask(await runtime.spawn(OnLoop), set_timer)
    assert await reply == 7


async def test_a_full_mailbox_refuses_and_keeps_what_it_has(runtime):
    top = await runtime.spawn(Supervisor, [Child(OnLoop, mailbox=2)])
    ref = await ask(top, FindChild("OnLoop"))
    ref.tell(1)
    ref.tell(1)
    with pytest.raises(MailboxFull):
        ref.tell(1)
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    assert await ask(ref, 0) == 2


@both
async def test_stopping_answers_every_queued_ask(runtime, kind):
    ref = await runtime.spawn(kind, restart="transient")
    before, stopped, after = ref.ask(1, block=False), ref.stop(block=False), ref.ask(1, block=False)
    assert (await before, await stopped) == (1, True)
    with pytest.raises(ActorFailed):
        await after
    assert not ref.is_alive()


async def test_a_failing_task_fails_its_actor_and_ends_its_other_tasks(runtime):
    async def fail():
        raise ValueError

    ref = await runtime.spawn(OnLoop)
    (other,) = await ask(ref, lambda actor: [actor.create_task(asyncio.Event().wait())])
    async with runtime.bus.subscribe("actor.restarted") as restarts:
        ref.tell(lambda actor: [actor.create_task(fail())])
        assert (await anext(restarts)).data.error == "ValueError"
    assert other.cancelled()


@both
async def test_an_actor_that_cannot_start_says_why(runtime, kind):
    class Broken(kind):
        def on_start(self):
            raise OSError("no database")

    with pytest.raises(OSError, match="no database"):
        await runtime.spawn(Broken)


async def test_a_threading_actor_keeps_one_thread_and_hears_of_its_end():
    heard = []

    class Careful(OnThread):
        def on_failure(self, kind, error, traceback):
            heard.append(kind)

        def on_stop(self):
            heard.append(threading.current_thread())

    async with Runtime(":memory:") as runtime:
        ref = await runtime.spawn(Careful)
        first = await ask(ref, lambda _: threading.current_thread())
        ref.tell(raising(KeyError()))
        second = await ask(ref, lambda _: threading.current_thread())
    assert heard == [KeyError, first, second]


def test_only_the_bridge_touches_pykkas_private_names():
    root = Path(__file__).parents[2]
    private = ("pykka._", "_ActorStop", "_handle_receive", "_actor_loop", "_actor_weakref")
    touching = {
        path.name
        for folder in ("bus", "kernel", "actors", "plugins", "host")
        for path in (root / folder).rglob("*.py")
        if any(name in path.read_text() for name in private)
    }
    assert touching == {"pykka_bridge.py"}
    hooks = {"_create_actor_inbox", "_create_future", "_start_actor_loop"}
    assert pykka.Actor.__abstractmethods__ == hooks


@both
async def test_a_handler_that_raises_cancelled_error_fails_like_any_other(runtime, kind):
    ref = await runtime.spawn(kind)
    await ask(ref, 5)
    with pytest.raises(RuntimeError, match="CancelledError"):
        await ask(ref, raising(asyncio.CancelledError()), 5)
    assert await ask(ref, 1, 5) == 1


@both
@pytest.mark.parametrize("hook", ["__init__", "on_start"])
async def test_a_start_that_raises_cancelled_error_is_reported_or_retried(runtime, kind, hook):
    failures = [True, False, True, False]

    def sometimes(self):
        if failures.pop(0):
            raise asyncio.CancelledError
        getattr(kind, hook)(self)

    flaky = type("Flaky", (kind,), {hook: sometimes})
    with pytest.raises(RuntimeError, match="CancelledError"):
        await runtime.spawn(flaky)
    ref = await runtime.spawn(flaky)
    ref.tell(raising(KeyError()))
    assert (await ask(ref, 1, 5), failures) == (1, [])


@both
@pytest.mark.parametrize("hook", ["on_stop", "on_failure"])
async def test_a_stop_hook_that_raises_cancelled_error_is_logged(runtime, caplog, kind, hook):
    def cancelled(self, *_):
        raise asyncio.CancelledError

    ref = await runtime.spawn(type("Flaky", (kind,), {hook: cancelled}))
    await ask(ref, 5)
    ref.stop(block=False) if hook == "on_stop" else ref.tell(raising(KeyError()))
    assert await ask(ref, 1, 5) == 1
    assert "actor failed while stopping" in caplog.text


async def test_a_task_that_raises_cancelled_error_fails_its_actor_unless_it_was_cancelled(runtime):
    async def wait_for(future):
        await future

    ref = await runtime.spawn(OnLoop)
    await ask(ref, 5)
    futures = [asyncio.get_running_loop().create_future() for _ in range(2)]
    tasks = await ask(ref, lambda actor: [actor.create_task(wait_for(f)) for f in futures])
    tasks[0].cancel()
    await asyncio.wait(tasks[:1])
    assert await ask(ref, 0) == 5
    futures[1].cancel()
    await asyncio.wait(tasks)
    assert await ask(ref, 0) == 0

import asyncio
import random
import sys

import pytest

from greenroom import InvalidArgument, Plugin, Runtime, Subscriber, ask
from greenroom.actors import SessionView
from greenroom.bus import Bus, Feed, ledger
from greenroom.kernel.journal import MemoryJournal
from greenroom.runtime import journal_for
from tests.bus.receivers import Receiver, record, standing, until_standing
from tests.plugins.postgres.conftest import server  # noqa: F401

KILLED = """
import asyncio, os, sys, greenroom

def deliver(event):
    raise KeyError

async def main():
    async with greenroom.Runtime(sys.argv[1]) as runtime:
        await runtime.bus.attach("job.*", deliver, name="n", max_attempts=1)
        for name in "ab":
            await (await runtime.sessions.create(name)).record("job.done", name)
        while len(await runtime.bus.parked("n")) < 2:
            await asyncio.sleep(0.005)
        await runtime.bus.retry("n", session_id="b")
        os.kill(os.getpid(), 9)

asyncio.run(main())
"""


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(ledger, "_FIRST_RETRY", 0.001)
    monkeypatch.setattr(ledger, "_LONGEST_RETRY", 0.01)


@pytest.fixture(params=["memory", "folder", "postgres"])
def store(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("server").new_store()
    return journal_for(":memory:") if request.param == "memory" else str(tmp_path)


@pytest.fixture
async def runtime():
    async with Runtime(":memory:") as runtime:
        yield runtime


class Released:
    """A journal of someone else's, with only the calls that the first release asked for."""

    def __init__(self, journal, without=()):
        self._journal, self._without = journal, {"subscriptions", *without}

    def __getattr__(self, name):
        if name in self._without:
            raise AttributeError(name)
        return getattr(self._journal, name)


async def test_a_failing_event_holds_back_its_own_session_across_a_restart(store):
    async with Runtime(store) as runtime:
        await runtime.bus.attach("job.*", first := Receiver("1"), name="n")
        await record(runtime, "bad", 0, 1, 2, 3)
        await record(runtime, "good", 7, 8)
        await first.until(got=3, failed=2)
        assert (first.of("bad"), first.of("good")) == ([0], [7, 8])
        await until_standing(runtime, (3, 1, 0))
    async with Runtime(store) as runtime:
        await record(runtime, "bad", 4)
        assert await standing(runtime) == (4, 1, 0)
        await runtime.bus.attach("job.*", second := Receiver(), name="n")
        await until_standing(runtime, (0, 0, 0))
        assert second.got == [("bad", number) for number in (1, 2, 3, 4)]


async def test_a_parked_event_lets_its_session_go_on_and_comes_again_alone(store):
    async with Runtime(store) as runtime:
        await runtime.bus.attach("job.*", first := Receiver("1"), name="n", max_attempts=3)
        await record(runtime, "a", 0, 1, 2)
        await first.until(got=2)
        assert first.failed == [("a", 1)] * 3
    async with Runtime(store) as runtime:
        [parked] = await runtime.bus.parked("n")
        assert (parked.session_id, parked.seq, parked.data) == ("a", 3, 1)
        assert (parked.topic, parked.attempts, parked.error) == ("job.done", 3, "KeyError")
        assert await standing(runtime) == (0, 0, 1)
        assert [await runtime.bus.retry("n") for _ in range(2)] == [1, 0]
        await record(runtime, "a", 3)
        assert (await runtime.bus.parked("n"), await standing(runtime)) == ([], (2, 0, 0))
        async with runtime.bus.subscribe("job.*", name="n") as events:
            assert [(await anext(events)).data for _ in range(2)] == [1, 3]
        assert await standing(runtime) == (0, 0, 0)
        await runtime.bus.drop("n")
        assert await runtime.bus.named() == []


@pytest.mark.slow
@pytest.mark.parametrize("store", ["folder", "postgres"], indirect=True)
async def test_parking_and_a_retry_survive_a_kill(store):
    killed = await asyncio.create_subprocess_exec(sys.executable, "-c", KILLED, store)
    assert await killed.wait() == -9
    async with Runtime(store) as runtime:
        assert [event.data for event in await runtime.bus.parked("n")] == ["a"]
        await runtime.bus.attach("job.*", receiver := Receiver(), name="n")
        await until_standing(runtime, (0, 0, 1))
        assert receiver.got == [("b", "b")]


async def test_the_lag_follows_writes_reads_and_deletes_with_no_consumer(store):
    async with Runtime(store) as runtime:
        await (await runtime.bus.attach("job.*", print, name="n")).close()
        await record(runtime, "a", 1, 2, 3)
        await record(runtime, "b", 4, 5)
        assert await standing(runtime) == (5, 0, 0)
        async with runtime.bus.subscribe("job.*", name="n") as events:
            await anext(events)
        assert await standing(runtime) == (4, 0, 0)
        await runtime.sessions.delete("b")
        await record(runtime, "b", 6)
        assert await standing(runtime) == (3, 0, 0)
    async with Runtime(store) as runtime:
        assert await standing(runtime) == (3, 0, 0)


@pytest.mark.parametrize("max_attempts", [None, 1])
async def test_nothing_of_a_deleted_session_stays_held_or_parked(tmp_path, max_attempts):
    async with Runtime(tmp_path) as runtime:
        first = Receiver("a")
        attachment = await runtime.bus.attach("job.*", first, name="n", max_attempts=max_attempts)
        await record(runtime, "a", "swordfish")
        await first.until(failed=1)
        await attachment.close()
        await runtime.sessions.delete("a")
        assert not any(b"swordfish" in f.read_bytes() for f in tmp_path.rglob("*.state"))
        await record(runtime, "a", "new")  # at the same seq
        assert await standing(runtime) == (1, 0, 0)
        assert (await runtime.bus.parked("n"), await runtime.bus.retry("n")) == ([], 0)
        await runtime.bus.attach("job.*", second := Receiver(), name="n")
        await until_standing(runtime, (0, 0, 0))
        assert second.got == [("a", "new")]


async def test_a_tombstone_can_be_parked_and_retried(runtime):
    await runtime.bus.attach("session.deleted", got := Receiver("a"), name="n", max_attempts=2)
    await record(runtime, "a")
    [tombstone] = await runtime.journal.delete("a", runtime.clock())
    runtime.bus.emit(tombstone)
    await until_standing(runtime, (0, 0, 1))
    got.bad.clear()
    await runtime.bus.retry("n")
    await got.until(got=1)
    assert got.got == [("a", tombstone.data)]


@pytest.mark.parametrize("name", [None, "n"])
async def test_calls_overlap_up_to_the_concurrency_and_never_in_one_session(runtime, name):
    running, most, full, receiver = [], [], asyncio.Event(), Receiver()

    async def handle(event):
        running.append(event.session_id)
        most.append((len(running), running.count(event.session_id)))
        if len(running) == 3:
            full.set()
        await full.wait()
        await asyncio.sleep(0)
        running.remove(event.session_id)
        await receiver(event)

    await runtime.bus.attach("job.*", handle, name=name, concurrency=3)
    for session_id in "abcde":
        await record(runtime, session_id, *range(4))
    await receiver.until(got=20)
    assert max(most) == (3, 1) and {same for _, same in most} == {1}
    assert [receiver.of(each) for each in "abcde"] == [[0, 1, 2, 3]] * 5


async def test_a_call_that_hangs_holds_up_no_other_session_and_is_not_lost(runtime):
    receiver = Receiver()

    async def handle(event):
        await (asyncio.Event().wait() if event.session_id == "stuck" else receiver(event))

    attachment = await runtime.bus.attach("job.*", handle, name="n", concurrency=2)
    await record(runtime, "stuck", "first", "second")
    await record(runtime, "other", *range(600))
    await receiver.until(got=600)
    await attachment.close()
    await runtime.bus.attach("job.*", second := Receiver(), name="n")
    await until_standing(runtime, (0, 0, 0))
    assert second.got == [("stuck", "first"), ("stuck", "second")]


async def test_a_held_session_takes_one_span_however_many_events_wait(runtime):
    attachment = await runtime.bus.attach("job.*", first := Receiver("a"), name="n")
    await record(runtime, "a", *range(700))
    await record(runtime, "b", 0)
    await first.until(got=1)
    await attachment.close()
    assert [span.count for span in (await runtime.journal.subscriptions.load("n")).held] == [700]
    await runtime.bus.attach("job.*", second := Receiver(), name="n")
    await until_standing(runtime, (0, 0, 0))
    assert second.of("a") == list(range(700))


async def test_an_event_that_is_held_behind_a_running_call_is_counted_once(runtime):
    receiver, running = Receiver("bad"), asyncio.Event()

    async def handle(event):
        if event.session_id == "stuck":
            running.set()
            await asyncio.Event().wait()
        await receiver(event)

    await record(runtime, "stuck", 0)
    await record(runtime, "bad", 1, 2)
    attached = await runtime.bus.attach("job.*", handle, name="n", start="beginning", concurrency=2)
    await asyncio.gather(running.wait(), receiver.until(failed=1))
    assert await standing(runtime) == (3, 1, 0)
    await attached.close()


async def test_at_its_bounds_a_subscription_waits_and_loses_nothing(runtime, monkeypatch):
    monkeypatch.setattr(ledger, "MOST_PARKED", 1)
    monkeypatch.setattr("greenroom.bus.named.MOST_HELD", 2)
    await runtime.bus.attach("job.*", got := Receiver(*"abc"), name="n", max_attempts=1)
    for name in "abc":
        await record(runtime, name, name)
    await until_standing(runtime, (2, 2, 1))
    await record(runtime, "d", "d")
    await got.until(failed=len(got.failed) + 4)
    assert got.got == []
    got.bad.clear()
    await until_standing(runtime, (0, 0, 1))
    assert sorted(got.got) == [(name, name) for name in "bcd"]
    assert (await runtime.bus.discard("n"), await standing(runtime)) == (1, (0, 0, 0))


@pytest.mark.parametrize("seed", range(4))
async def test_random_failures_and_closings_keep_each_session_whole_and_in_order(runtime, seed):
    chance, receiver = random.Random(seed), Receiver()

    async def handle(event):
        for _ in range(chance.randrange(5)):
            await asyncio.sleep(0)
        if chance.random() < 0.2:
            raise OSError
        await receiver(event)

    for batch in range(6):
        attachment = await runtime.bus.attach("job.*", handle, name="n", concurrency=batch + 1)
        for name in chance.sample("abcde", 5):
            await record(runtime, name, *range(3 * batch, 3 * batch + 3))
        if batch < 5:
            await attachment.close()
    await until_standing(runtime, (0, 0, 0))
    assert [receiver.of(name) for name in "abcde"] == [list(range(18))] * 5


async def test_a_journal_with_only_cursors_still_delivers_everything():
    journal = Released(MemoryJournal(SessionView()))
    async with Runtime(journal) as runtime:
        with pytest.raises(InvalidArgument, match="max_attempts"):
            await runtime.bus.attach("job.*", print, name="n", max_attempts=1)
        await runtime.bus.attach("job.*", first := Receiver("1"), name="n")
        await record(runtime, "a", 0, 1, 2)
        await record(runtime, "b", 3)
        await first.until(got=2)
        await until_standing(runtime, (2, 0, 0))
    await journal.open()
    feed: Feed = Released(journal, without=["read"])
    attachment = await Bus(feed, ask).attach("job.*", second := Receiver("1"), name="n")
    await second.until(failed=2)
    second.bad.clear()
    await second.until(got=3)
    await attachment.close()
    assert (second.of("a"), second.of("b")) == ([1, 2], [3])


async def test_a_plugin_subscribes_with_the_same_options():
    class Mail(Plugin):
        name = "mail"

        def provides(self):
            return [Subscriber("job.*", Receiver("a"), "n", concurrency=2, max_attempts=1)]

    async with Runtime(":memory:", plugins=[Mail()]) as runtime:
        await record(runtime, "a", 1)
        await until_standing(runtime, (0, 0, 1))


@pytest.mark.parametrize(
    "options",
    [
        {"concurrency": 0},
        {"concurrency": 1.5},
        {"max_attempts": 2},
        {"name": "n", "max_attempts": 0},
    ],
)
async def test_options_that_cannot_be_honoured_are_refused(runtime, options):
    with pytest.raises(InvalidArgument):
        await runtime.bus.attach("**", print, **options)
    with pytest.raises(InvalidArgument):
        Subscriber("**", print, **options)
    assert await runtime.bus.named() == []

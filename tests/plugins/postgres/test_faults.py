"""Fencing, lost connections and restarts."""

import asyncio
import sys

import pytest

from greenroom import JournalError, SessionExists, StoreLocked
from greenroom.kernel.journal import AT_ONCE, PARTITIONS, partition_of
from tests.kernel.journal.notes import at, drain, history, marked, noted, opened, write
from tests.plugins.postgres.relay import Relay

pytestmark = pytest.mark.slow

asyncpg = pytest.importorskip("asyncpg")

EVEN, ODD = range(0, PARTITIONS, 2), range(1, PARTITIONS, 2)
HOLDER = """
import asyncio, sys
from greenroom import Runtime
async def main():
    async with Runtime(sys.argv[1]):
        print("open", flush=True)
        await asyncio.Event().wait()
asyncio.run(main())
"""


def id_in(partitions):
    return next(name for n in range(99) if partition_of(name := f"s{n}") in partitions)


@pytest.fixture
async def relay(server):
    async with Relay(server) as relay:
        yield relay


async def test_a_second_writer_is_refused_until_the_first_is_killed(start, url):
    first = await asyncio.create_subprocess_exec(
        sys.executable, "-c", HOLDER, url, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert await first.stdout.readline() == b"open\n"
        with pytest.raises(StoreLocked):
            await start(partitions=[5], writer="a shard")
    finally:
        first.kill()
        await first.wait()
    await write(await start(), "a")


async def test_a_writer_displaces_only_its_namesake_who_then_stores_nothing(start):
    old = await start(writer="one")
    events = await write(old, "a", "kept")
    with pytest.raises(StoreLocked):
        await start(writer="two")
    await old.append([noted("a", 3)])
    new = await start(writer="one")
    for call in (old.append([noted("a", 4, "late")]), old.delete("a", at(1))):
        with pytest.raises(StoreLocked):
            await call
    await old.displaced()
    await new.append([noted("a", 4)])
    assert await history(new, "a") == [*events, noted("a", 3), noted("a", 4)]


@pytest.mark.parametrize("deleting", [False, True])
async def test_the_epoch_alone_stops_a_writer_whose_connection_lives(start, sql, deleting):
    journal = await start()
    events = await write(journal, "a")
    await sql("update partitions set epoch = epoch + 1")
    await journal.save_snapshot("a", 1, b"late")
    await journal.save_cursor("late", {})
    with pytest.raises(StoreLocked):
        await (journal.delete("a", at(1)) if deleting else journal.append([noted("a", 2)]))
    reader = await start(read_only=True)
    assert [placed.event for placed in await drain(reader)] == events
    assert (await reader.entry("a")).seq == 1
    assert await reader.load_snapshot("a") is await reader.load_cursor("late") is None


@pytest.mark.parametrize("fate", ["request lost", "reply lost", "held"])
async def test_a_commit_whose_connection_breaks_is_stored_once(start, url, relay, fate):
    journal = await start(relay.route(url))
    events = await write(journal, "a")
    relay.trap = (b"marker", fate)
    later = [noted("a", 2, "marker"), noted("a", 3)]
    await journal.append(later[:1])
    relay.release.set()
    await journal.append(later[1:])
    assert relay.sprung.is_set()
    assert [placed.event for placed in await drain(journal)] == events + later


async def test_a_delete_whose_reply_is_lost_still_gives_its_tombstones(start, url, relay):
    journal = await start(relay.route(url))
    await write(journal, "a")
    relay.trap = (b"session.deleted", "reply lost")
    tombstones = await journal.delete("a", at(1))
    assert relay.sprung.is_set()
    assert [placed.event for placed in await drain(journal)] == tombstones


async def test_a_silent_server_fails_reads_and_leaves_a_sent_commit_to_be_settled(
    start, url, relay
):
    journal = await start(relay.route(url), patience=0.5)
    events = await write(journal, "a")
    await history(journal, "a")
    relay.flowing.clear()
    sent = journal.append([noted("a", 2)])
    for _ in range(2):
        with pytest.raises(JournalError, match="did not answer"):
            await journal.read("a")
    assert not sent.done()
    relay.flowing.set()
    await sent
    assert await history(journal, "a") == [*events, noted("a", 2)]


@pytest.mark.parametrize("crash", [False, True])
async def test_writers_ride_out_a_restart_and_keep_the_store(server, start, crash):
    async def converse(name):
        await journal.append([opened(name)])
        seq = 1
        while not restarting.done():
            await journal.append([noted(name, seq := seq + 1)])
            assert (await journal.read_back(name, limit=1))[0].seq == seq
        await journal.append([noted(name, seq + 1)])
        return [opened(name), *(noted(name, each) for each in range(2, seq + 2))]

    journal = await start()
    restarting = asyncio.ensure_future(asyncio.to_thread(server.restart, crash=crash))
    written = await asyncio.gather(*(converse(f"s{n}") for n in range(8)))
    assert [await history(journal, f"s{n}") for n in range(8)] == written


async def test_a_restart_does_not_hand_the_store_to_a_newcomer(server, start, url, relay):
    journal = await start(relay.route(url))
    relay.refusing = True
    await asyncio.to_thread(server.restart)
    asyncio.get_running_loop().call_later(0.3, setattr, relay, "refusing", False)
    with pytest.raises(StoreLocked):
        await start()
    await write(journal, "a")


async def test_an_append_that_was_never_sent_fails_clearly_and_frees_its_seq(server, start):
    journal = await start(patience=0.5)
    events = await write(journal, "a")
    await asyncio.to_thread(server.stop)
    try:
        with pytest.raises(JournalError, match="same key is safe"):
            await journal.append([noted("a", 2, "failed")])
    finally:
        await asyncio.to_thread(server.start)
    await journal.append([noted("a", 2)])
    assert await history(journal, "a") == [*events, noted("a", 2)]


async def test_a_cursor_misses_nothing_when_commits_overtake_each_other(start, sql):
    slow, fast, reader = [await start(partitions=each) for each in (EVEN, ODD, ())]
    await sql(
        f"begin; select from partitions where number = {partition_of(id_in(EVEN))} for update"
    )
    overtaken = slow.append([opened(id_in(EVEN))])
    while not await sql("select from pg_locks where not granted", fetch=True):
        await asyncio.sleep(0.01)
    await write(fast, id_in(ODD))
    [first] = await drain(reader)
    await sql("commit")
    await overtaken
    [second] = await drain(reader, {first.partition: first.position})
    assert second.event == opened(id_in(EVEN))
    assert second.position < first.position


async def test_writers_of_different_partitions_keep_to_their_own(start):
    even, odd = await start(partitions=EVEN), await start(partitions=ODD)
    for journal, name in ((even, id_in(EVEN)), (odd, id_in(ODD))):
        await journal.append([opened(name), marked(name, 2, wake_at=at(1))])
    for call in (even.append([noted(id_in(ODD), 3)]), even.delete(id_in(ODD), at(1))):
        with pytest.raises(JournalError, match="another writer"):
            await call
    assert await even.due((AT_ONCE, ""), 9) == [(at(1), id_in(EVEN))]
    assert {placed.event.session_id for placed in await drain(odd)} == {id_in(ODD)}
    ends = [await journal.feed_end() for journal in (even, odd)]
    for journal, end in zip((even, odd), ends, strict=True):
        await journal.save_cursor("mail", end)
    assert await (await start(partitions=())).load_cursor("mail") == {**ends[0], **ends[1]}


async def test_of_two_writers_that_make_one_id_at_once_one_wins(start):
    writers = {id_in(each): await start(partitions=each) for each in (EVEN, ODD)}
    for root, journal in writers.items():
        await write(journal, root)
    for name in "abcde":
        appends = [journal.append([opened(name, root)]) for root, journal in writers.items()]
        outcomes = await asyncio.gather(*appends, return_exceptions=True)
        assert {type(each) for each in outcomes} == {type(None), SessionExists}

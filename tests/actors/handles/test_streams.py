import asyncio
import tracemalloc
from contextlib import aclosing
from datetime import timedelta

import pytest

from greenroom import Agent, AgentNotFound, Image, Model, ToolCall, TurnNotFound, Usage
from greenroom.actors import ModelReply, Reasoning, Text
from greenroom.testing import crash
from tests.scripting import Gate, say


class Talker(Model):
    """Streams `before`, waits at the gate, then streams `after`."""

    name = "test:talker"

    def __init__(self, before, after):
        self.gate, self._before, self._after = Gate(), before, after

    async def generate(self, request, stream):
        for piece in self._before:
            stream.text(piece)
        await self.gate.run(None, None)
        for piece in self._after:
            stream.text(piece)
        return ModelReply([Text(self._before + self._after)])


async def shown(events, on_delta):
    """The text that a client has on its screen at the end, and the stored events that it got."""
    text, seqs = "", []
    async for event in events:
        seqs += [event.seq] if event.seq else []
        if event.topic == "turn.reset":
            text = ""
        elif event.topic == "turn.delta":
            text += event.data.text
            await on_delta()
    return text, seqs


async def test_a_client_that_joins_mid_answer_gets_the_text_so_far(host):
    model = Talker("abc", "de")
    turn = await (await host.session(model=model)).send("go")
    await model.gate.reached()

    async def go_on():
        model.gate.open()

    assert await shown(turn.events(), go_on) == ("abcde", [2, 3, 4, 5, 6])
    assert await shown(turn.events(), go_on) == ("abcde", [2, 3, 4, 5, 6])


async def test_a_reader_that_overflows_misses_no_stored_event_and_no_text(host):
    model = Talker("a", "b" * 20_000)
    turn = await (await host.session(model=model)).send("go")

    async def fall_behind():
        model.gate.open()
        await turn.result()

    assert await shown(turn.events(), fall_behind) == ("a" + "b" * 20_000, [2, 3, 4, 5, 6])


async def test_deltas_lost_to_a_crash_are_reset(host):
    model = Talker("abc", "de")
    session = await host.session(model=model)
    turn, crashes = await session.send("go"), [session]

    async def crash_once():
        await crash(crashes.pop()) if crashes else model.gate.open()

    assert (await shown(turn.events(), crash_once))[0] == "abcde"


async def test_a_stream_joined_at_any_moment_has_no_gap_or_repeat(host):
    session = await host.session()
    last = 1 + 12 * 5

    async def read(after):
        seqs = []
        async with aclosing(session.events(after)) as events:
            while last not in seqs:
                seqs += filter(None, [(await anext(events)).seq])
        return seqs

    readers = []
    for number in range(12):
        readers.append(asyncio.create_task(read(number)))
        await say(session)
    for after, seqs in enumerate(await asyncio.gather(*readers)):
        assert seqs == list(range(after + 1, last + 1))


async def test_a_stream_ends_when_its_session_is_deleted(host):
    events = (await host.session()).events()
    await anext(events)
    await host.runtime.sessions.delete("s")
    assert [event.topic async for event in events] == ["session.deleted"]


async def test_a_turn_that_can_never_end_ends_its_stream_with_an_error(host):
    session = await host.session(Gate())
    turn = await session.send("go")
    await host.runtime.sessions.delete("s")
    turn_id = (await (await host.runtime.sessions.create("s")).send("go", at=timedelta(days=1))).id
    with pytest.raises(TurnNotFound):
        await anext(turn.events())
    session = await (await host.start(Agent(name="other", model="offline"))).sessions.get("s")
    with pytest.raises(AgentNotFound):
        await anext((await session.turn(turn_id)).events())


@pytest.mark.parametrize(
    ("usage", "part"),
    [
        (Usage(2.5), Text("ok")),
        (Usage(1, cost="free"), Text("ok")),
        (Usage(), Reasoning("hm", {"signature": object()})),
        (Usage(), ToolCall("tool", provider_data=None)),
        (Usage(), Image(b"", None)),
    ],
)
async def test_what_a_model_gives_never_makes_a_record_that_cannot_be_read(host, usage, part):
    class Careless(Model):
        name = "test:careless"

        async def generate(self, request, stream):
            stream.usage(usage)
            return ModelReply([part])

    assert "cannot be stored" in (await say(await host.session(model=Careless()))).error
    assert len(await (await host.restart()).messages()) == 1


@pytest.mark.parametrize("stored_first", [True, False], ids=["shown", "waiting for the disk"])
async def test_an_answer_in_small_pieces_takes_memory_by_its_bytes(host, stored_first):
    count, gate, held = 3000, Gate(), []

    class Stutterer(Model):
        name = "test:stutterer"

        async def generate(self, request, stream):
            if stored_first:
                await gate.run(None, None)
            tracemalloc.start()
            for number in range(count):
                stream.text(f"{number % 100:02}")
            held.append(tracemalloc.get_traced_memory()[0])
            tracemalloc.stop()
            await end.run(None, None)
            return ModelReply([Text("done")])

    end = Gate()
    turn = await (await host.session(model=Stutterer())).send("go")
    gate.open()
    await end.reached()

    async def go_on():
        end.open()

    text, _ = await shown(turn.events(), go_on)
    assert text == "".join(f"{number % 100:02}" for number in range(count))
    assert held[0] < 40 * count


async def test_an_open_stream_does_not_hold_what_it_has_replayed(host):
    session = await host.session()
    for _ in range(20):
        await session.record("note", {str(key): key for key in range(300)})
    await session.record("last", None)
    tracemalloc.start()
    try:
        async with aclosing(session.events()) as events:
            while (await anext(events)).topic != "last":
                pass
            replayed = tracemalloc.get_traced_memory()[0]
            await session.record("live", None)
            await anext(events)
            assert tracemalloc.get_traced_memory()[0] < replayed / 4
    finally:
        tracemalloc.stop()

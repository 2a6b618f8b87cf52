"""Replies that come in pieces: server-sent events, and an export's text.

Each is read only as fast as its client takes it. A client that falls behind therefore holds
its socket's buffer, one bounded subscription and two backlogs, the one being written and the next.
A backlog ends with the event that fills it. Nothing waits for such a client.
"""

import asyncio
import io
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import msgspec
from litestar.types import Receive, Send

from greenroom.actors.values.resuming import StreamPosition
from greenroom.bus import Event, GreenroomError
from greenroom.client import Batches, wire

from .access import Grant
from .redaction import redacted_failure

Chunks = AsyncGenerator[bytes, None]

_BACKLOG_BYTES = 64 * 1024
_WRITE_BYTES = 256 * 1024


async def write_events(
    batches: Batches[Event], resumed: bool, grant: Grant, receive: Receive, send: Send
) -> None:
    await _respond(_frames(batches, resumed, grant), b"text/event-stream", b":\n\n", receive, send)


async def write_text(batches: Batches[str], receive: Receive, send: Send) -> None:
    chunks = ("".join(batch).encode() async for batch in batches)
    with suppress(GreenroomError):  # the reply is left unfinished, which its client can see
        await _respond(chunks, b"text/plain", b"", receive, send)


async def _frames(batches: Batches[Event], may_hold_text: bool, grant: Grant) -> Chunks:
    """A client that resumes may hold the start of an answer that is about to come again whole."""
    position = StreamPosition(may_hold_text=may_hold_text)
    yield b"retry: 1000\n\n"
    try:
        async for batch in batches:
            yield b"".join([_frame(each) for event in batch for each in position.advance(event)])
    except GreenroomError as error:
        data = msgspec.json.encode(redacted_failure(error, grant))
        yield b"event: %b\ndata: %b\n\n" % (wire.STREAM_ERROR, data)


def _frame(event: Event) -> bytes:
    place = b"" if event.seq is None else b"id: %d\n" % event.seq
    return b"event: %b\n%bdata: %b\n\n" % (event.topic.encode(), place, wire.write_event(event))


async def _joined(chunks: Chunks, heartbeat: bytes) -> Chunks:
    """The chunks that are ready together, as one; so at most one for each round of the loop.

    Neither a backlog nor a fast socket ever suspends. A write for each chunk would hold the loop,
    and go on into a broken socket before the server could hear of the break.
    """
    backlog, filled, emptied = io.BytesIO(), asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    beating: asyncio.TimerHandle

    async def read() -> None:
        async with aclosing(chunks):
            async for chunk in chunks:
                backlog.write(chunk)
                del chunk  # or a stalled client would hold one more copy
                filled.set()
                if backlog.tell() >= _BACKLOG_BYTES:
                    emptied.clear()
                    await emptied.wait()

    def beat() -> None:
        nonlocal beating
        beating = loop.call_later(wire.HEARTBEAT_SECONDS, beat)
        if not backlog.tell():
            backlog.write(heartbeat)
            filled.set()

    beating = loop.call_later(wire.HEARTBEAT_SECONDS, beat)
    reading = asyncio.create_task(read())
    reading.add_done_callback(lambda _: filled.set())
    try:
        while backlog.tell() or not reading.done():
            await filled.wait()
            ready, backlog = backlog.getvalue(), io.BytesIO()
            filled.clear()
            emptied.set()
            # A server copies what it is given, and waits for the client only between two writes.
            for start in range(0, len(ready), _WRITE_BYTES):
                yield ready[start : start + _WRITE_BYTES]
            del ready
    finally:
        beating.cancel()
        reading.cancel()
        await asyncio.wait([reading])
        if not reading.cancelled():
            reading.result()


async def _respond(
    chunks: Chunks, media_type: bytes, heartbeat: bytes, receive: Receive, send: Send
) -> None:
    """Write `chunks` until they end or the client leaves."""

    async def write(data: bytes, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": data, "more_body": more})

    async def write_all() -> None:
        async with aclosing(_joined(chunks, heartbeat)) as pieces:
            async for piece in pieces:
                await write(piece)

    async def departure() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    headers = [
        (b"content-type", media_type + b"; charset=utf-8"),
        (b"x-accel-buffering", b"no"),  # or nginx holds events back
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    writing = asyncio.create_task(write_all())
    tasks = (writing, asyncio.create_task(departure()))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if not writing.cancelled():
        writing.result()
        await write(b"", more=False)

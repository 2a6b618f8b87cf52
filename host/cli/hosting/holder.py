"""Lets this user's other commands work through the process that holds the store."""

import asyncio
import json
import os
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from pathlib import Path

import msgspec

from greenroom import GreenroomError, Plugin, Question, Runtime, RuntimeStopped, SessionNotFound
from greenroom.bus import Log
from greenroom.client import Call, Stream, wire

from ..config.settings import Settings
from ..exits import on_signal, race
from ..ui import terminal
from . import channel, profile
from .channel import Channel

log = Log("greenroom.cli")

CutOff = Callable[[Question], Awaitable[str | None]]
"""Names the tool that asks a question, if leaving now would end its call for good."""

_GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.01
_PERSON_POLL_SECONDS = 0.2


class Holder(Plugin):
    """A plugin starts and stops while the store is locked, so the socket is never another's.

    Stopping waits for no guest. Their turns drain with the runtime's, and resume in the next.
    """

    name = "greenroom.cli"

    def __init__(self, settings: Settings) -> None:
        self.profile = profile.of(settings)
        self.path = channel.socket_path(settings)
        self._runtime: Runtime
        self._server: asyncio.Server | None = None
        self._visits: set[asyncio.Task[None]] = set()
        self._followed: list[str] = []
        """The session of each stream that a guest is reading."""
        self._has_had_guests = False

    async def start(self, runtime: Runtime) -> None:
        self._runtime = runtime
        try:
            self._server = await asyncio.start_unix_server(
                self._accept, sock=_bound(self.path), backlog=1024
            )
        except OSError as error:  # some disks hold no sockets
            log.info("other commands cannot share this store", problem=error.strerror)

    async def linger(self, cut_off: CutOff) -> None:
        """Go on serving until no tool runs, or until Ctrl-C. Then let no further tool start.

        The next holder can repeat a model request, but not a tool that was cut off. A tool that
        asks a question counts while a guest is there to answer it.
        """
        if not (self._has_had_guests and self._runtime.ready):
            return
        busy, pressed = self._runtime._local.busy, asyncio.Event()
        deadline, has_said = time.monotonic() + _GRACE_SECONDS, False
        with on_signal(signal.SIGINT, pressed.set):
            while not pressed.is_set():
                is_late = time.monotonic() > deadline
                if not (
                    any(busy(is_late))
                    or await self._is_asking_a_guest(cut_off)
                    or any(busy(is_late))  # it may have been answered just now
                ):
                    break
                if is_late and not has_said:
                    has_said = True
                    with suppress(OSError):
                        terminal.note("(waiting for another command's tool; Ctrl-C cuts it off)")
                await asyncio.sleep(_POLL_SECONDS)
        self._runtime._ports.settings.working = False

    async def _is_asking_a_guest(self, cut_off: CutOff) -> bool:
        for session_id in filter(None, {*self._followed}):
            with suppress(SessionNotFound):
                for question in await (await self._runtime.sessions.get(session_id)).questions():
                    if await cut_off(question):
                        await asyncio.sleep(_PERSON_POLL_SECONDS)
                        return True
        return False

    async def stop(self) -> None:
        if self._server:
            self._server.close()
            self.path.unlink(missing_ok=True)
        for visit in self._visits:
            visit.cancel()
        await asyncio.gather(*self._visits, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        guest = Channel(reader, writer)
        self._visits.add(visit := asyncio.create_task(self._serve(guest)))
        visit.add_done_callback(self._visits.discard)
        visit.add_done_callback(lambda _: guest.close())

    async def _serve(self, guest: Channel) -> None:
        """The guest hangs up, once it has all of the reply or no longer wants it."""
        greeting = channel.Greeting(os.getpid(), self.profile)
        with suppress(ConnectionError):
            if not (self._runtime.ready and guest.is_trusted(self.path)):
                return
            self._has_had_guests = True
            await guest.send(channel.GREETING, json.dumps(msgspec.to_builtins(greeting)).encode())
            _, request = await guest.receive()
            await race(self._answer(guest, request), guest.closed())

    async def _answer(self, guest: Channel, data: bytes) -> None:
        try:
            await self._run(guest, data)
        except ConnectionError:
            raise
        except Exception as error:
            if not isinstance(error, GreenroomError):
                error = GreenroomError(f"{type(error).__name__}: {error}")
            await guest.send(channel.FAILURE, msgspec.json.encode(wire.Failure.of(error)))
        await asyncio.Future()

    async def _run(self, guest: Channel, data: bytes) -> None:
        request, key = channel.read_request(data)
        if isinstance(request, Call):
            value = await channel.run(request, key, self._runtime)
            return await guest.send(channel.VALUE, channel.write_value(value))
        assert isinstance(request, Stream)
        self._followed.append(session_id := getattr(request, "session_id", ""))
        try:
            async with aclosing(request.run(self._runtime)) as batches:
                async for batch in batches:
                    for item in batch:
                        await guest.send(channel.VALUE, channel.write_value(item))
        finally:
            self._followed.remove(session_id)
        if not self._runtime.ready:  # the stop may have cut the stream short
            raise RuntimeStopped("the process that holds the store is stopping")
        return await guest.send(channel.END)


def _bound(path: Path) -> socket.socket:
    """Nobody can connect before it listens, and by then only its owner may."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # a holder that was killed has left it
    listener = socket.socket(socket.AF_UNIX)
    try:
        with channel.address(path) as address:
            listener.bind(address)
        path.chmod(0o600)
    except OSError:
        listener.close()
        raise
    return listener

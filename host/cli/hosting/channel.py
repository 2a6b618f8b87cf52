"""The Unix socket by which a command reaches the process that holds its store.

A connection carries one request. The holder speaks first, with its settings, so a guest checks
every holder before it sends anything, and knows that a request has not run if no greeting came.
"""

import asyncio
import json
import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from greenroom import Event, Runtime, Wait
from greenroom.client import TABLE, Call, wire
from greenroom.client.calls import R, Request, Route

from ..config.settings import Settings
from .loading import GetTools
from .profile import Profile
from .prompts import FillPrompt, ListPrompts
from .replaying import GetProblem

GREETING, REQUEST, VALUE, FAILURE, END = range(5)

_HEADER = struct.Struct("!BQ")
_CREDENTIALS = struct.Struct("iII")
_LONGEST_ADDRESS = 100


class Greeting(Struct, frozen=True):
    pid: int
    profile: Profile


class HasDormantWork(Call[bool], frozen=True):
    """Whether waking a session would let a turn run that the runtime was to leave alone."""

    route = Route("GET", "", 200, bool, repeatable=True)
    session_id: str
    is_cancelling: bool

    async def run(self, runtime: Runtime) -> bool:
        ports = runtime._ports
        row = await ports.store.listing(self.session_id)
        is_attended = ports.settings.resume or runtime._local.actors.get(self.session_id)
        has_work = row.queued or row.timers or (row.running and not self.is_cancelling)
        return bool(has_work and ports.agents.find(row.agent) and not is_attended)


class GetLiveWaits(Call[tuple[Wait, ...]], frozen=True):
    """What a session waits for, if it is awake. A wait for a model's reply is only in memory."""

    route = Route("GET", "", 200, tuple[Wait, ...], repeatable=True)
    session_id: str

    async def run(self, runtime: Runtime) -> tuple[Wait, ...]:
        if not runtime._local.actors.get(self.session_id):  # to wake it could start a turn
            return ()
        return (await (await runtime.sessions.get(self.session_id)).status()).waiting_for


_REQUESTS: list[type[Request]] = [
    *TABLE,
    *(GetProblem, GetTools, GetLiveWaits, HasDormantWork, ListPrompts, FillPrompt),
]
_KINDS = {kind.__name__: kind for kind in _REQUESTS}


def socket_path(settings: Settings) -> Path:
    """A place that no tool reaches: in the store, or for a database in the user's home."""
    if settings.in_folder:
        return Path(settings.store).resolve() / "socket"
    name = sha256(os.fsencode(settings.store)).hexdigest()[:24]
    return Path(os.path.expanduser("~"), ".cache", "greenroom", name)


@contextmanager
def address(path: Path) -> Iterator[str]:
    """`path`, through a link if it is longer than a socket's address may be."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield str(path)
        return
    with TemporaryDirectory(dir="/tmp") as folder:
        os.symlink(path.parent, f"{folder}/link")
        yield f"{folder}/link/{path.name}"


async def run(call: Call[R], key: str | None, runtime: Runtime) -> R:
    """An input or a signal is stored with `key`, so it counts once whichever process gets it."""
    if call.route.keyed and getattr(call, "key") is None:  # noqa: B009
        call = replace(call, key=key)
    return await call.run(runtime)


class Channel:
    """Either end of a connection. Each call raises `ConnectionError` once the other has gone."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def is_trusted(self, path: Path) -> bool:
        """Whether the peer is this user's, with no sandbox between the two.

        Where the system does not name a peer, the socket's owner and mode stand for it.
        """
        if sys.platform != "linux":
            return path.lstat().st_uid == os.geteuid()
        peer = self._writer.get_extra_info("socket")
        found = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, user, _ = _CREDENTIALS.unpack(found)  # the pid is 0 if it is hidden from us
        if not pid or user != os.geteuid():
            return False
        try:
            return not os.path.exists("/proc/self") or _nesting(pid) == _nesting("self")
        except OSError:
            raise ConnectionResetError from None

    async def send(self, kind: int, data: bytes = b"") -> None:
        self._writer.write(_HEADER.pack(kind, len(data)) + data)
        await self._writer.drain()

    async def receive(self) -> tuple[int, bytes]:
        try:
            kind, size = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
            return kind, await self._reader.readexactly(size)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError from None

    async def closed(self) -> None:
        await self._reader.read()

    def close(self) -> None:
        self._writer.transport.abort()


def _nesting(process: int | str) -> int:
    """A process has an id in each namespace that it is in, and a sandbox adds one."""
    status = Path(f"/proc/{process}/status").read_bytes().splitlines()
    return sum(len(line.split()) for line in status if line.startswith(b"NSpid:"))


def write_request(request: Request, key: str | None) -> bytes:
    """The standard library's JSON carries half a surrogate pair, which a runtime then mends."""
    return json.dumps([type(request).__name__, key, msgspec.to_builtins(request)]).encode()


def read_request(data: bytes) -> tuple[Request, str | None]:
    name, key, fields = json.loads(data)
    return msgspec.convert(fields, _KINDS[name]), key


def write_value(value: object) -> bytes:
    return wire.write_event(value) if isinstance(value, Event) else msgspec.json.encode(value)


def read_value(request: Request, data: bytes) -> Any:
    kind = request.route.reply
    return wire.read_event(data) if kind is Event else msgspec.json.decode(data, type=kind)

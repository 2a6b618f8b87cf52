"""The worker process of `isolation="process"`: runs calls from a socket, one at a time.

A call comes as a pickle. Reports go back as typed data, so the host runs nothing that a broken
worker says. The socket is the worker's own, and so no print can corrupt it.
"""

import asyncio
import faulthandler
import inspect
import os
import pickle
import signal
import socket
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from greenroom.bus import GreenroomError
from greenroom.kernel import well_formed

from ..ports.plain import is_builtin
from ..ports.results import ToolOutput
from ..ports.tools import Context
from ..values.errors import ToolError
from ..values.messages import Document, Image
from .failures import Crash, hides_outcome
from .lazy import awaited, drained

LENGTH = struct.Struct("!Q")
LARGEST_REPORT = 256 * 1024 * 1024


class Started(Struct, tag=True):
    """The call is loaded. From here on it may have effects."""


class Progress(Struct, tag=True):
    text: str


class Returned(Struct, tag=True):
    output: ToolOutput
    value: bytes | None = None
    """The result as JSON that loads as its own type, if the text for the model does not."""


class Failed(Struct, tag=True):
    text: str
    unknown: bool = False


Report = Started | Progress | Returned | Failed | Crash


class HostOnly:
    """Stands for a part of the `Context` that lives in the host."""

    def __init__(self, name: str, **known: object) -> None:
        vars(self).update(known, _name=name)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return self[attribute]

    def __getitem__(self, key: object) -> Any:
        raise ToolError(f"a tool with isolation='process' cannot use context.{self._name}")


def serve(descriptor: int) -> None:
    _die_with_host(descriptor)
    faulthandler.enable()
    os.set_inheritable(descriptor, False)
    channel, sending = socket.socket(fileno=descriptor), threading.Lock()

    def send(report: Report) -> None:
        data = msgspec.msgpack.encode(report)
        if len(data) > LARGEST_REPORT:
            data = msgspec.msgpack.encode(Failed("The tool ran, but its result is too large."))
        with sending:
            channel.sendall(LENGTH.pack(len(data)) + data)

    with channel.makefile("rb") as calls, asyncio.Runner() as runner:
        while header := calls.read(LENGTH.size):
            report = _run(calls.read(*LENGTH.unpack(header)), send, runner)
            with suppress(OSError, ValueError):  # the tool may have closed it
                sys.stdout.flush()
            send(report)


def _die_with_host(channel: int) -> None:
    """Standard input ends when the host does. A thread could not act on that while a tool's C code
    holds the interpreter's lock, so a process watches it, and takes the tool's children too.
    """
    if os.fork() == 0:
        try:
            os.close(channel)
            os.read(0, 1)
        finally:
            os.killpg(0, signal.SIGKILL)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)


def _run(call: bytes, send: Callable[[Report], None], runner: asyncio.Runner) -> Report:
    try:
        function, (args, kwargs) = pickle.loads(call)
    except BaseException as error:
        return Crash.of(error, "The tool did not run: its worker cannot load it. ")
    send(Started())
    # The next call may be another tenant's, so it must not see the context variables of this one.
    return copy_context().run(_call, function, args, kwargs, send, runner)


def _call(
    function: Callable[..., Any],
    args: Sequence[object],
    kwargs: dict[str, object],
    send: Callable[[Report], None],
    runner: asyncio.Runner,
) -> Report:
    def progress(text: str) -> None:
        send(Progress(well_formed(str(text))))

    def at_home(value: object) -> object:
        return replace(value, progress=progress) if isinstance(value, Context) else value

    try:
        value = function(*map(at_home, args), **{k: at_home(v) for k, v in kwargs.items()})
        if inspect.iscoroutine(value):
            result = runner.run(awaited(lambda: value), context=copy_context())
        else:
            result = drained(value)
        try:
            output = _sendable(result)
        except ToolError as error:
            return Failed(well_formed(f"The tool ran, but its result is unusable: {error}"))
        return Returned(output, _typed_json(result, output.text))
    except GreenroomError as error:
        return Failed(well_formed(str(error)), hides_outcome(error))
    except BaseException as error:
        return Crash.of(error)


def _typed_json(value: object, text: str) -> bytes | None:
    """For a workflow. The model's text has an object for a named tuple, a note for an image."""
    if isinstance(value, (str, bytes, bytearray, Image, Document, ToolOutput)) or is_builtin(value):
        return None
    try:
        encoded = msgspec.json.encode(value)
    except (TypeError, ValueError, RecursionError):
        return None
    return None if encoded == text.encode() else encoded


def _sendable(value: object) -> ToolOutput:
    output = ToolOutput.of(value)
    return ToolOutput(
        well_formed(output.text),
        [Image(bytes(image.data), well_formed(image.media_type)) for image in output.images],
        [well_formed(str(command)) for command in output.commands],
        [well_formed(str(file)) for file in output.files],
        bool(output.error),
        bool(output.unfinished),
        [Document(bytes(d.data), d.media_type, well_formed(d.name)) for d in output.documents],
    )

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
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from greenroom.bus import GreenroomError
from greenroom.kernel import well_formed

from ..ports.results import ToolOutput
from ..ports.tools import Context
from ..values.errors import OutcomeUnknown, ToolError
from ..values.messages import Image

LENGTH = struct.Struct("!Q")
LARGEST_REPORT = 256 * 1024 * 1024


class Started(Struct, tag=True):
    """The call is loaded. From here on it may have effects."""


class Progress(Struct, tag=True):
    text: str


class Returned(Struct, tag=True):
    output: ToolOutput


class Failed(Struct, tag=True):
    text: str
    unknown: bool = False


Report = Started | Progress | Returned | Failed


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
    def progress(text: str) -> None:
        send(Progress(well_formed(str(text))))

    try:
        function, arguments = pickle.loads(call)
    except BaseException as error:
        return Failed(f"The tool did not run: its worker cannot load it. {_describe(error)}")
    for name, value in arguments.items():
        if isinstance(value, Context):
            arguments[name] = replace(value, progress=progress)
    send(Started())
    try:
        value = function(**arguments)
        return Returned(_sendable(runner.run(value) if inspect.iscoroutine(value) else value))
    except BaseException as error:
        return Failed(_describe(error), isinstance(error, OutcomeUnknown))


def _describe(error: BaseException) -> str:
    kind = "" if isinstance(error, GreenroomError) else f"{type(error).__name__}: "
    return well_formed(f"{kind}{error}")


def _sendable(value: object) -> ToolOutput:
    output = ToolOutput.of(value)
    return ToolOutput(
        well_formed(output.text),
        [Image(bytes(image.data), well_formed(image.media_type)) for image in output.images],
        [well_formed(str(command)) for command in output.commands],
        [well_formed(str(file)) for file in output.files],
        bool(output.error),
        bool(output.unfinished),
    )

"""Tools that run in worker processes, so that a segfault or an endless loop costs one call.

Each worker actor owns one process at a time, and starts another when that one has gone. The actor
itself does not fail with its process: a restart's backoff would be paid by the next call.
"""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Self, Unpack

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from greenroom.bus import InvalidArgument, Log
from greenroom.kernel import ActorFailed, Cell, Child, LoopActor, Reply, answer

from ..ports.results import RunOutput, ToolOutput
from ..ports.tools import Context
from ..values.errors import OutcomeUnknown, ToolError
from .failures import Crash, RaisedInWorker
from .functions import FunctionTool, ToolOptions
from .process_pickling import at_top_of_module, pack
from .process_worker import (
    LARGEST_REPORT,
    LENGTH,
    Failed,
    HostOnly,
    Progress,
    Report,
    Returned,
    Started,
)
from .runner import TimedOut
from .signature import Signature

log = Log("greenroom.tools")

_PROCESSES = 4
_EXIT_SECONDS = 0.25  # for a worker that has hung up to give its own exit status
_FLUSH_SECONDS = 0.01  # for the loop to read what a dead worker had sent
_BOOT = (
    "import sys; channel, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]\n"
    f"from {__package__}.process_worker import serve; serve(int(channel))"
)
_reports: msgspec.msgpack.Decoder[Report] = msgspec.msgpack.Decoder(Report)


class _Call(Struct, frozen=True):
    packed: bytes
    timeout: float | None
    progress: Callable[[str], None]


class _Abandon(Struct, frozen=True):
    """Comes by mail, so it can neither overtake its own call nor hit the next."""


class _NeverBegan(ToolError):
    pass


class _Process:
    """A worker process, which leads a group that dies with it and with the host."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        held: ExitStack,
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer
        self._held = held
        self._killed = False
        self.ended = asyncio.create_task(self._watch())

    @classmethod
    async def start(cls) -> Self:
        with ExitStack() as ours, ExitStack() as theirs:
            near, far = socket.socketpair()
            ours.enter_context(near)
            theirs.enter_context(far)
            watched, lifeline = os.pipe()
            ours.callback(os.close, lifeline)
            theirs.callback(os.close, watched)
            reader, writer = await asyncio.open_unix_connection(sock=near)
            ours.callback(writer.transport.abort)
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", _BOOT, str(far.fileno()), *map(str, sys.path)),
                stdin=watched,
                stdout=2,  # the host's own output may be data for another program
                pass_fds=[far.fileno()],
                start_new_session=True,
            )
            return cls(process, reader, writer, ours.pop_all())

    @property
    def alive(self) -> bool:
        return self._process.returncode is None and not self._killed

    def kill(self) -> None:
        if not self._killed:
            self._killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _watch(self) -> int:
        with self._held:
            try:
                status = await self._process.wait()
                if not self._killed:
                    log.warning("a tool's process died", pid=self._process.pid, status=status)
                return status
            finally:
                self.kill()
                await asyncio.sleep(_FLUSH_SECONDS)

    async def run(self, call: _Call) -> ToolOutput | TimedOut:
        try:
            async with asyncio.timeout(None) as limit:
                return await self._exchange(call, limit)
        except TimeoutError:
            self.kill()
            await asyncio.shield(self.ended)
            return TimedOut(stopped=True)

    async def _exchange(self, call: _Call, limit: asyncio.Timeout) -> ToolOutput:
        started = False
        with suppress(EOFError, OSError, msgspec.DecodeError):
            self._writer.write(LENGTH.pack(len(call.packed)) + call.packed)
            while True:
                match await self._receive():
                    case Started():
                        started = True
                        if call.timeout:
                            limit.reschedule(asyncio.get_running_loop().time() + call.timeout)
                    case Progress(text):
                        call.progress(text)
                        await asyncio.sleep(0)  # a flood of these must not hold the loop
                    case Returned(output, None):
                        return output
                    case Returned(output, bytes(value)):
                        return RunOutput(
                            output.text,
                            output.images,
                            documents=output.documents,
                            value=msgspec.json.decode(value),
                        )
                    case Crash() as crash:
                        raise crash.exception()
                    case Failed(text, unknown):
                        raise (OutcomeUnknown if unknown else ToolError)(text)
        await asyncio.wait([self.ended], timeout=_EXIT_SECONDS)
        self.kill()
        status = await asyncio.shield(self.ended)
        how = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
        if not started:
            raise _NeverBegan(f"The tool did not run: its process ended first ({how}).")
        raise OutcomeUnknown(
            f"Outcome unknown: the tool's process died ({how}), and it may have taken effect."
        )

    async def _receive(self) -> Report:
        (size,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
        if size > LARGEST_REPORT:
            raise msgspec.DecodeError("not a report")
        return _reports.decode(await self._reader.readexactly(size))


class ProcessWorker(LoopActor):
    def __init__(self) -> None:
        super().__init__()
        self._process: _Process | None = None
        self._wanted = False

    def on_receive(self, message: _Call | _Abandon) -> None:
        if isinstance(message, _Call):
            self._wanted = True
            self.create_task(self._serve(message, self.actor_inbox.defer()))
        elif self._wanted:
            self._wanted = False
            if self._process:
                self._process.kill()

    async def _serve(self, call: _Call, reply: Reply | None) -> None:
        try:
            answer(reply, await self._run(call))
        except OSError as error:
            answer(reply, error=ToolError(f"The tool did not run: no process for it ({error})."))
        except (ToolError, RaisedInWorker) as error:
            answer(reply, error=error)
        finally:
            self._wanted = False
            answer(reply, error=OutcomeUnknown("Outcome unknown: the tool's worker was stopped."))

    async def _run(self, call: _Call) -> ToolOutput | TimedOut | None:
        if self._process and self._process.alive:
            with suppress(_NeverBegan):  # it died while idle, and we had not heard yet
                return await self._process.run(call)
        await self.on_stop()
        if self._wanted:
            self._process = await _Process.start()
        return await self._process.run(call) if self._process and self._wanted else None

    async def on_stop(self) -> None:
        if self._process:
            self._process.kill()
            await asyncio.shield(self._process.ended)

    async def on_failure(self, exception_type: Any, exception_value: Any, traceback: Any) -> None:
        await self.on_stop()


class ProcessTool(FunctionTool):
    """A plain or async function, run in a pool of processes that start when they are needed."""

    worker = Child(ProcessWorker, name="worker")
    warmup = 120.0

    def __init__(
        self, function: Callable[..., Any], signature: Signature, **options: Unpack[ToolOptions]
    ) -> None:
        super().__init__(function, signature, **ToolOptions(concurrency=_PROCESSES) | options)
        refusal = f"tool {self.name!r} cannot have isolation='process'"
        if not hasattr(os, "fork"):
            raise InvalidArgument(f"{refusal}: that needs Linux, macOS or another Unix")
        if not at_top_of_module(function):
            try:
                pack(function, {})
            except Exception as error:
                raise InvalidArgument(
                    f"{refusal}: it uses something that cannot be copied to another process "
                    f"({error}); make that inside the function, or move the function to the top "
                    "level of a module that can be imported"
                ) from error

    def request(self, arguments: Any, context: Context[Any]) -> object:
        session: Any = HostOnly("session", id=context.session_id)
        portable = replace(context, deps=HostOnly("deps"), session=session, progress=print)
        try:
            packed = pack(self.function, self.signature.bind(arguments, portable))
        except Exception as error:
            raise ToolError(f"The tool did not run: it cannot be copied ({error}).") from error
        return _Call(packed, self.timeout, context.progress)

    def abandon(self, worker: Cell, timed_out: bool) -> None:
        with suppress(ActorFailed):  # it has stopped, and its process with it
            worker.post(_Abandon(), urgent=True)

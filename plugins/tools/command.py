"""Runs a program with time, memory and output limits. None of its processes outlives the call.

The program leads a process group. Beside it in the group, a watcher reads a pipe that only the
host holds open, and kills the group when that pipe ends. So it dies even if the host is killed.
"""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

# RLIMIT_DATA and not RLIMIT_AS: Node, Java and Go reserve far more addresses than they use.
_WATCHED = """
exec 3<&0 </dev/null
( (read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 & )
ulimit -c 0; ulimit -d "$0" 2>/dev/null
exec "$@" 3<&-
"""
_MOST_OUTPUT_BYTES = 64 * 1024 * 1024
_PROCESSES = 1024
_POLL_SECONDS = 0.2
_DRAIN_SECONDS = 1.0


class CommandLimits(Struct, frozen=True):
    seconds: float
    memory: int
    output: int


class CommandResult(Struct, frozen=True):
    output: str
    status: int
    stopped: str | None
    """Why it was killed, if it was."""


class _Output(asyncio.SubprocessProtocol):
    """Keeps the start and the end of the output."""

    def __init__(self, room: int) -> None:
        self.over = asyncio.Event()
        self.exited = asyncio.Event()
        self.drained = asyncio.Event()
        self.too_much_output = False
        self._room = room
        self._kept = bytearray()
        self._dropped = 0

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - self._room) > 0:
            del self._kept[self._room // 2 : self._room // 2 + excess]
            self._dropped += excess
            if self._dropped > _MOST_OUTPUT_BYTES:
                self.too_much_output = True
                self.over.set()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.drained.set()

    def process_exited(self) -> None:
        self.exited.set()
        self.over.set()

    def text(self) -> str:
        note = f"\n[{self._dropped:,} bytes of output cut]\n".encode() if self._dropped else b""
        half = self._room // 2
        return (self._kept[:half] + note + self._kept[half:]).decode(errors="replace")


async def run(
    program: Sequence[str],
    limits: CommandLimits,
    folder: Path,
    environment: Mapping[str, str],
    descriptors: Sequence[int] = (),
) -> CommandResult:
    transport, output = await asyncio.get_running_loop().subprocess_exec(
        lambda: _Output(limits.output),
        *("/bin/sh", "-c", _WATCHED, str(limits.memory // 1024), *program),
        stderr=asyncio.subprocess.STDOUT,
        cwd=folder,
        env=environment,
        pass_fds=descriptors,
        start_new_session=True,
    )
    try:
        async with asyncio.timeout(limits.seconds):
            stopped = await _watch(transport.get_pid(), output, limits)
    except TimeoutError:
        stopped = f"it timed out after {limits.seconds:g} s"
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(transport.get_pid(), signal.SIGKILL)
        try:
            await output.exited.wait()
            await _within(_DRAIN_SECONDS, output.drained)
        finally:
            transport.close()
    return CommandResult(output.text(), transport.get_returncode() or 0, stopped)


async def _watch(pid: int, output: _Output, limits: CommandLimits) -> str | None:
    while not await _within(_POLL_SECONDS, output.over):
        processes, memory = await asyncio.to_thread(_tree_usage, pid)
        if memory > limits.memory:
            return f"it used more than {limits.memory:,} bytes of memory"
        if processes > _PROCESSES:
            return f"it had more than {_PROCESSES:,} processes"
    return (
        f"it wrote more than {_MOST_OUTPUT_BYTES:,} bytes of output"
        if output.too_much_output
        else None
    )


async def _within(seconds: float, event: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


def _tree_usage(top: int) -> tuple[int, int]:
    """A process tree's size and its bytes in memory, which no rlimit covers. Linux only."""
    pids, kibibytes = [str(top)], 0
    for pid in pids:
        if len(pids) > _PROCESSES:
            break
        with suppress(OSError):  # it has just ended
            for thread in os.listdir(f"/proc/{pid}/task"):
                pids += Path(f"/proc/{pid}/task/{thread}/children").read_text().split()
        with suppress(OSError):
            for line in Path(f"/proc/{pid}/status").read_bytes().splitlines():
                if line.startswith((b"RssAnon:", b"RssShmem:")):
                    kibibytes += int(line.split()[1])
    return len(pids), kibibytes * 1024

"""Kills a shard whose event loop has stopped turning, so that Ray starts it again.

The watchdog is a process beside the shard. A thread could not act while the shard is stopped or C
code holds the interpreter's lock, and a front end cannot tell a hang from a broken network.

This file is also the watchdog's program, and so imports only the standard library.
"""

import asyncio
import os
import select
import signal
import sys

_BEAT_SECONDS = 0.25


async def kill_on_hang(seconds: float) -> None:
    """Until this is cancelled, the process is killed if its loop stands still for `seconds`."""
    program = (sys.executable, "-I", "-S", __file__, str(os.getpid()), str(seconds))
    watchdog = await asyncio.create_subprocess_exec(*program, stdin=asyncio.subprocess.PIPE)
    assert watchdog.stdin
    try:
        while watchdog.returncode is None:
            watchdog.stdin.write(b".")
            await asyncio.sleep(_BEAT_SECONDS)
    finally:
        if watchdog.returncode is None:
            watchdog.kill()
        await watchdog.wait()


def _watch(shard: int, seconds: float) -> None:
    """It counts missed beats and reads no clock, so a machine that was suspended kills nothing."""
    missed = 0
    while os.getppid() == shard:
        if missed * _BEAT_SECONDS >= seconds:
            os.kill(shard, signal.SIGKILL)
            sys.exit(f"greenroom: killed the shard in process {shard}, silent for {seconds:g} s")
        if not select.select([0], [], [], _BEAT_SECONDS)[0]:
            missed += 1
        elif os.read(0, 4096):
            missed = 0
        else:
            return


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]))

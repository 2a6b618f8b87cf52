import signal
import subprocess
import sys

import pytest

from greenroom.shards import watchdog

PROGRAM = """
import asyncio, re, runpy, sys

async def main():
    watched = asyncio.create_task(runpy.run_path(sys.argv[1])["kill_on_hang"](1))
    await asyncio.sleep(1.5)
    print("alive", flush=True)
    re.match("(a+)+$", "a" * 99 + "!")

asyncio.run(main())
"""


@pytest.mark.slow
def test_a_process_is_killed_only_once_its_loop_stands_still():
    program = [sys.executable, "-c", PROGRAM, watchdog.__file__]
    ended = subprocess.run(program, capture_output=True, text=True, timeout=30)
    assert (ended.returncode, ended.stdout) == (-signal.SIGKILL, "alive\n")
    assert "silent for 1 s" in ended.stderr

import subprocess
import sys

AS_ON_WINDOWS = """
import asyncio, signal, sys, zoneinfo  # the standard library must still see Linux
del signal.SIGPIPE, signal.SIGHUP, signal.SIGKILL
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios"]))
sys.platform = "win32"
from greenroom.cli import main
main(["--help"])
"""


def test_the_command_says_in_one_line_that_windows_is_not_supported():
    done = subprocess.run([sys.executable, "-c", AS_ON_WINDOWS], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "greenroom: Windows is not supported; use Linux, macOS or WSL\n"

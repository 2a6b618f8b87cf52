"""Runs an MCP server, and kills its process group when the server or the host exits.

    python launcher.py HOST_PID COMMAND [ARGUMENT ...]

A host that is killed closes the server's input, but not every server exits on that, and `npx` and
similar commands leave child processes. This script leads a new process group.
"""

import os
import signal
import subprocess
import sys
import threading

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 1.0


def main(host: int, command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # it is meant for the server
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    os.close(0)
    os.close(1)
    waiting = threading.Thread(target=server.wait, daemon=True)
    waiting.start()
    try:
        while waiting.is_alive() and os.getppid() == host:
            waiting.join(_POLL_SECONDS)
        os.killpg(os.getpid(), signal.SIGTERM)
        waiting.join(_GRACE_SECONDS)
        print(f"\n(exit status {server.returncode})", file=sys.stderr, flush=True)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

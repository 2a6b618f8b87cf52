"""Reads the code blocks of the README and the docs, and runs them as a reader would.

A `python` or `sh` block that is followed at once by a `text` block is an example, and the text is
what it prints. There, `…` stands for any part of a line. A `python` block whose first line is
`# name.py` is a file, which the examples after it can use.
"""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

ROOT = Path(__file__).parents[1]

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\s*^```text\n(.*?)^```\n)?", re.S | re.M)
_DEFAULT_PORT = "8321"


class Block(NamedTuple):
    language: str
    code: str
    shown: str | None
    start: int

    @property
    def file_name(self):
        named = self.language == "python" and re.match(r"# (\w+\.py)\n", self.code)
        return named[1] if named else None

    @property
    def is_example(self):
        return self.language in ("python", "sh") and self.shown is not None

    @property
    def command(self):
        """What a reader does with it, in bash."""
        if self.language == "sh":
            return self.code
        name = self.file_name or "example.py"
        save = f"cat > {name} <<'END OF BLOCK'\n{self.code}END OF BLOCK\n"
        return f"{save}python {name} || echo failed\n" if self.is_example else save

    def check(self, printed):
        pattern = ".*".join(map(re.escape, self.shown.split("…")))
        assert re.fullmatch(pattern, printed), (
            f"{self.code}\nprints:\n{printed}\nnot:\n{self.shown}"
        )


def blocks(page):
    return [Block(*found.groups(), found.start()) for found in _BLOCK.finditer(page.read_text())]


def follow(steps, folder, timeout=100):
    """Type the blocks into one shell, and check what each prints. Ends all that they started."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    environment = {k: v for k, v in os.environ.items() if not k.startswith("GREENROOM_")} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "GREENROOM_PORT": port,
        "no_proxy": "127.0.0.1,localhost",
    }
    script = "".join(f"{step.command}printf '\\0'\n" for step in steps)
    with TemporaryFile("w+") as output:  # a pipe would stay open for a server in the background
        shell = subprocess.Popen(
            ["bash", "-c", script.replace(_DEFAULT_PORT, port)],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            start_new_session=True,
        )
        try:
            shell.wait(timeout)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()
        output.seek(0)
        printed = output.read().split("\0")[:-1]
    for step, text in zip(steps, printed, strict=True):
        if step.is_example:
            step.check(text.replace(f":{port}", f":{_DEFAULT_PORT}"))

"""Drives the command as a person or a script would."""

import fcntl
import json
import os
import pty
import re
import select
import shlex
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path
from typing import NamedTuple

COMMAND = str(Path(sys.executable).with_name("greenroom"))
CTRL_C, CTRL_D, UP = "\x03", "\x04", "\x1b[A"
ESCAPES = "\x1b]0;owned\x07\x1b[2J\x9b31m\rover\x08\u202e"

_STYLING = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r")
_PROMPT_IS_READY = b"\x1b[?2004h"  # bracketed paste is switched on after raw mode
# Gives the command its terminal, so that Ctrl-C becomes a signal.
_ADOPT = "import fcntl,os,sys,termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); os.execv(sys.argv[1], sys.argv[1:])"  # noqa: E501

APP = '''
import asyncio
from pathlib import Path

from greenroom import Agent, Context, tool

def did(what):
    with Path("effects").open("a") as effects:
        effects.write(what + "\\n")
    return what

@tool(approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    return did(f"refunded {order}")

@tool
async def slow(context: Context, seconds: float) -> str:
    """Take a while."""
    did("began")
    context.progress("under way")
    await asyncio.sleep(seconds)
    return did("ended")

clerk = Agent(name="clerk", model="offline", tools=[refund, slow])
boss = Agent(name="boss", model="offline", tools=[clerk])
team = [boss, clerk]
'''

FLOWS = '''
import asyncio
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from greenroom import Agent, Run, tool, workflow

def did(what: str) -> str:
    with Path("effects").open("a") as effects:
        effects.write(what + "\\n")
    return what

@dataclass
class Address:
    street: str
    number: int

class Size(Enum):
    small = "small"
    large = "large"

KINDS = {"text": str, "bool": bool, "int": int, "address": Address, "size": Size}

@tool(approval=True)
async def pay(cents: int) -> str:
    """Pay."""
    return did(f"paid {cents}")

@workflow
async def asks(run: Run, text: str) -> str:
    return repr(await run.ask("Which?", KINDS[text]))

@workflow
async def claim(run: Run, text: str) -> str:
    await run.step(did, "looked")
    return repr(await run.wait("paid"))

@workflow
async def pays(run: Run, text: str) -> str:
    return await run.call(pay, cents=450)

@workflow
async def naps(run: Run, text: str) -> str:
    await run.sleep(float(text))
    return "rested"

async def slowly() -> str:
    await asyncio.sleep(0.5)
    return did("ended")

@workflow
async def busy(run: Run, text: str) -> str:
    return repr(await asyncio.gather(run.ask("Which?"), run.step(slowly)))

@workflow
async def lead(run: Run, text: str) -> str:
    name, task = text.split()
    return "led " + await run.delegate({"asks": asks, "claim": claim, "naps": naps}[name], task)

boss = Agent(name="boss", model="offline", tools=[lead])
every = [boss, busy, pays]
'''


def advised(ended, purpose):
    """The arguments of the first command that the output advises."""
    return shlex.split(re.search(f"To {purpose} it: greenroom (.*)", ended.err)[1])


def effects():
    """What the tools and steps of `APP` and `FLOWS` have done."""
    return Path("effects").read_text().splitlines() if Path("effects").exists() else []


def write(path, content="text"):
    """What makes the offline model call `write_file`."""
    return f"!write_file {json.dumps({'path': path, 'content': content})}"


def has_control_codes(text):
    return re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", text) is not None


class Ended(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


class Process:
    """Standard output and standard error are read as one stream. `terminal` may be its size."""

    def __init__(self, arguments, terminal, patience=30):
        self._patience = patience
        command = [COMMAND, *map(str, arguments)]
        if terminal:
            self._from, theirs = pty.openpty()
            self._to, given = os.dup(self._from), os.dup(theirs)
            self.resize(*((40, 200) if terminal is True else terminal))
            command = [sys.executable, "-ISc", _ADOPT, *command]
        else:
            (self._from, theirs), (given, self._to) = os.pipe(), os.pipe()
        self.popen = subprocess.Popen(
            command,
            stdin=given,
            stdout=theirs,
            stderr=theirs,
            start_new_session=True,
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        )
        os.close(theirs)
        os.close(given)
        self.raw = b""
        self._at = 0

    @property
    def text(self):
        return _STYLING.sub("", self.raw.decode(errors="replace"))

    def expect(self, wanted):
        """Wait for output that comes after what was last expected."""
        wanted = wanted.encode() if isinstance(wanted, str) else wanted
        deadline = time.monotonic() + self._patience
        while (found := self.raw.find(wanted, self._at)) < 0:
            assert self._read(deadline), f"no {wanted!r} in:\n{self.text}"
        self._at = found + len(wanted)

    def resize(self, lines, columns):
        fcntl.ioctl(self._from, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._from)[3] & termios.ECHO)

    def type(self, keys):
        os.write(self._to, keys.encode())

    def at_prompt(self, keys):
        self.expect(_PROMPT_IS_READY)
        self.type(keys)

    def say(self, line):
        self.at_prompt(f"{line}\r")

    def finish(self):
        """Wait for the end, and give the exit code."""
        deadline = time.monotonic() + self._patience
        while self._read(deadline):
            pass
        assert "Traceback" not in self.text, self.text
        return self.popen.wait(5)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def close(self):
        self.kill()
        os.close(self._from)
        os.close(self._to)

    def _read(self, deadline):
        if not select.select([self._from], [], [], max(0, deadline - time.monotonic()))[0]:
            return False
        try:
            piece = os.read(self._from, 65536)
        except OSError:  # the terminal has been closed
            return False
        self.raw += piece
        return bool(piece)

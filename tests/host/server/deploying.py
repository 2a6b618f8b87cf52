"""`greenroom serve` in real processes, and a load through our client that checks its own work."""

import asyncio
import itertools
import json
import os
import sys
import time
from contextlib import asynccontextmanager

from tests.host.server.rig import TOKEN


class Server:
    def __init__(self, process, url):
        self.process, self.url = process, url
        self.port = int(url.rpartition(":")[2])
        self._log = []
        self._grown = asyncio.Event()
        self.reading = asyncio.create_task(self._read())

    async def _read(self):
        async for line in self.process.stderr:
            event = json.loads(line)["event"] if line.startswith(b"{") else line.decode()
            self._log.append((event, time.monotonic()))
            self._grown.set()
        self._grown.set()

    async def logged(self, wanted):
        """Waits for a log line, and gives the time at which it came."""
        while not (times := [at for event, at in self._log if wanted in event]):
            assert not self.reading.done(), self._log
            self._grown.clear()
            await self._grown.wait()
        return times[0]


@asynccontextmanager
async def serving(store, folder, *flags, port=0):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "greenroom", "serve", "--model", "offline"),
        *("--store", str(store), "--port", str(port), *flags),
        cwd=folder,
        env={**os.environ, "GREENROOM_TOKEN": TOKEN},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        line = await process.stdout.readline()
        assert line, (await process.stderr.read()).decode()
        yield Server(process, line.decode().split()[-1].rstrip("/"))
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


class Load:
    """Each session runs turns. With `notes`, it also makes a call that must not run twice."""

    def __init__(self, sessions, notes):
        self._notes = notes
        self._rounds = dict.fromkeys(sessions, 0)
        self._advanced = asyncio.Event()
        self._stopping = False
        self.answered = []
        """The time of each answer to a `send`."""
        self._tasks = [asyncio.create_task(self._work(session)) for session in sessions]
        for task in self._tasks:
            task.add_done_callback(lambda _: self._advanced.set())

    async def _work(self, session):
        for number in itertools.takewhile(lambda _: not self._stopping, itertools.count()):
            turn = await session.send(f"n{number}")
            self.answered.append(time.monotonic())
            assert [event async for event in turn.events()][-1].data.status == "completed"
            if self._notes:
                await session.add_message("system", f"n{number}")
            self._rounds[session] += 1
            self._advanced.set()

    async def advance(self, rounds):
        """Waits until every session has done so many more."""
        goals = {session: done + rounds for session, done in self._rounds.items()}
        while any(self._rounds[session] < goal for session, goal in goals.items()):
            self._advanced.clear()
            await self._advanced.wait()
            for task in filter(asyncio.Task.done, self._tasks):
                task.result()

    async def finish(self):
        """Checks that each request was stored exactly once."""
        self._stopping = True
        await asyncio.gather(*self._tasks)
        roles = ["user", "system"] if self._notes else ["user"]
        for session, rounds in self._rounds.items():
            stored = [(m.role, m.text) for m in await session.messages() if m.role != "assistant"]
            assert stored == [(role, f"n{number}") for number in range(rounds) for role in roles]

"""For how long a deploy pauses 20 sessions that send as fast as they are answered.

    python -m benchmarks.deploys [ROUNDS]

The pause is the longest time in which no `send` was answered, and includes the drain. "After" is
from the old server's last log line, or its kill, to the next answer. Each round also checks that
every request was stored exactly once.
"""

import asyncio
import sys
import tempfile
import time
from itertools import pairwise

import greenroom
from tests.host.server.deploying import Load, serving
from tests.host.server.rig import TOKEN
from tests.postgres_server import PostgresServer


async def deploy(store: str, ending: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        async with (
            serving(store, folder) as old,
            serving(store, folder, "--standby", port=old.port) as new,
            greenroom.connect(old.url, token=TOKEN) as client,
        ):
            await new.logged("standing by")
            sessions = [await client.sessions.create() for _ in range(20)]
            load = Load(sessions, notes=ending == "terminate")
            await load.advance(10)
            getattr(old.process, ending)()
            gone = await old.logged("stopped") if ending == "terminate" else time.monotonic()
            await new.logged("took over")
            await load.advance(5)
            await load.finish()
    pause, resumed = max((b - a, b) for a, b in pairwise(load.answered) if b > gone)
    return pause, resumed - gone


async def main(rounds: int) -> None:
    with PostgresServer(fsync=True) as postgres:
        for name, new_store in (("folder", lambda: "store"), ("PostgreSQL", postgres.new_store)):
            for ending in ("terminate", "kill"):
                taken = [await deploy(new_store(), ending) for _ in range(rounds)]
                pause, after = map(max, zip(*taken, strict=True))
                print(f"{name:12}{ending:11}pause {pause:.2f} s, after {after:.2f} s", flush=True)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 3))

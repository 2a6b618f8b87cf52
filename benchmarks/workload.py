"""The tool turn, and the driver that times it the same way for every runtime.

200 characters go in, the model calls `add(2, 3)`, and it answers with 200 characters.
"""

import asyncio
import resource
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

_WORDS = "please work out the sum of these two numbers and then explain what you did with care "
PROMPT = (_WORDS * 3)[:200]
ANSWER = ("the sum is five because two and three more make five in all as the tool says " * 3)[:200]

TakeTurn = Callable[[], Awaitable[str]]
OpenSession = Callable[[str], Awaitable[TakeTurn]]
"""Makes the session with this id, and gives a function that takes one turn in it."""


@dataclass
class Run:
    seconds: float
    latencies: list[float]

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds

    def percentile_ms(self, percent: int) -> float:
        return 1000 * statistics.quantiles(self.latencies, n=100, method="inclusive")[percent - 1]


async def drive(open_session: OpenSession, sessions: int, turns: int, prefix: str = "s") -> Run:
    """Run `sessions` conversations at once. Making the sessions is part of the time."""
    latencies: list[float] = []

    async def converse(number: int) -> None:
        take_turn = await open_session(f"{prefix}{number}")
        for _ in range(turns):
            began = time.perf_counter()
            if (answer := await take_turn()) != ANSWER:
                raise AssertionError(f"wrong answer: {answer!r}")
            latencies.append(time.perf_counter() - began)

    began = time.perf_counter()
    await asyncio.gather(*map(converse, range(sessions)))
    return Run(time.perf_counter() - began, latencies)


def disk_bytes(folder: str) -> int:
    return sum(path.stat().st_blocks * 512 for path in Path(folder).rglob("*"))


def allow_many_files() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65_536) if most > 0 else 10_240, most))

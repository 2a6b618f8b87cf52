"""PostgreSQL beside LangGraph, one shard against two, each process's CPU, and failover.

It prints a Markdown table. It starts its own PostgreSQL, which syncs to disk, and a Ray cluster of
three local nodes, all in a network namespace that has loopback alone.
"""

import argparse
import asyncio
import os
import signal
import statistics
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from importlib.metadata import version
from io import StringIO
from typing import Any

import psutil

from benchmarks import conversation, ours, peers, realistic
from benchmarks.workload import OpenSession, Run, drive
from greenroom import Agent, Runtime, tool
from greenroom.shards import Shards
from greenroom.testing import FunctionModel
from tests.host.shards import isolation
from tests.host.shards.cast import place_of, setup
from tests.host.shards.ray_nodes import ray_cluster
from tests.postgres_server import PostgresServer

SESSIONS, TURNS = 200, 3
BUSY_SECONDS = 0.005
CHUNKS = {2: "chunks 2 ms apart", 0: "chunks together"}
GROUPS = ("turns", "realistic", "failover")


@tool(name="add")
async def add_slowly(a: int, b: int) -> int:
    """Add two numbers."""
    until = time.thread_time() + BUSY_SECONDS
    while time.thread_time() < until:
        pass
    return a + b


def application(busy: bool) -> dict[str, Any]:
    busy_agent = Agent(model=FunctionModel(ours.respond), tools=[add_slowly])
    return {"agents": [busy_agent if busy else ours.agent()]}


@asynccontextmanager
async def langgraph(url: str) -> AsyncIterator[OpenSession]:
    """With a pool of connections, as a server would have."""
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from psycopg.rows import dict_row
    from psycopg_pool import AsyncConnectionPool

    settings = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(url, max_size=10, kwargs=settings, open=False) as pool:
        await (saver := AsyncPostgresSaver(pool)).setup()
        yield peers.langgraph_sessions(saver)


async def race(
    runners: list[OpenSession], sessions: int, turns: int, repeats: int, name: str
) -> list[Run]:
    """The median run of each. They take turns, so that a slow spell falls on all alike."""
    for runner in runners:
        await drive(runner, 4, 1, f"{name}-warm")
    rounds = [
        [await drive(runner, sessions, turns, f"{name}-{n}-") for runner in runners]
        for n in range(repeats)
    ]
    columns = zip(*rounds, strict=True)
    return [sorted(runs, key=lambda run: run.rate)[repeats // 2] for runs in columns]


def row(label: str, figure: str) -> None:
    print(f"| {label} | {figure} |", file=sys.__stdout__, flush=True)


def speed(run: Run) -> str:
    return f"{run.rate:,.0f}/s (p50 {run.percentile_ms(50):,.1f} ms)"


async def beside_langgraph(server: PostgresServer, repeats: int) -> None:
    async with (
        Runtime(server.new_store(), agents=[ours.agent()]) as runtime,
        langgraph(server.url) as peer,
    ):
        for label, sessions, turns in (
            (f"{SESSIONS} sessions x {TURNS}", SESSIONS, TURNS),
            ("one session x 50", 1, 50),
        ):
            runners = [ours.sessions_of(runtime), peer]
            mine, theirs = await race(runners, sessions, turns, repeats, label)
            figure = f"**{mine.rate / theirs.rate:.1f}x**: {speed(mine)}; langgraph {speed(theirs)}"
            row(f"turns on PostgreSQL, {label}", figure)


async def one_against_two(server: PostgresServer, address: str, repeats: int) -> None:
    for label, busy, turns in (
        ("the tool turn", False, 10),
        (f"a tool that takes {1000 * BUSY_SECONDS:g} ms of CPU", True, TURNS),
    ):
        front = partial(Shards, ray=address, setup=partial(application, busy))
        async with (
            front(server.new_store(), shards=1) as one,
            front(server.new_store(), shards=2) as two,
        ):
            runners = [ours.sessions_of(one), ours.sessions_of(two)]
            single, double = await race(runners, SESSIONS, turns, repeats, "s")
        figure = f"**{double.rate / single.rate:.2f}x**: {speed(double)} against {speed(single)}"
        row(f"two shards against one, {label}, {SESSIONS} x {turns}", figure)


def processes(*words: str) -> list[psutil.Process]:
    """Those that this benchmark has started, and whose name holds any of the words."""
    found = []
    for each in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if any(word in each.name() for word in words) and each.status() != psutil.STATUS_ZOMBIE:
                found.append(each)
    return found


async def cpu_by_process(
    label: str, runtime: Any, clocks: dict[str, realistic.Clock], repeats: int
) -> None:
    runs = [
        await realistic.costs(realistic.asking(runtime), clocks, 20, 10, f"run{number}-")
        for number in range(repeats)
    ]
    costs = {name: statistics.median(statistics.mean(run[name]) for run in runs) for name in clocks}
    figure = ", ".join(f"{name} **{cost:.1f} ms**" for name, cost in costs.items())
    row(f"CPU a realistic turn, 20 x 10, {label}", figure)


def postgres_cpu() -> float:
    """A backend that has ended counts among its parent's children."""
    return realistic.cpu_of(*processes("postgres"))()


async def realistic_on_postgres(server: PostgresServer, repeats: int) -> None:
    for gap_ms, chunks in CHUNKS.items():
        with conversation.model_server(gap_ms) as url:
            async with Runtime(server.new_store(), **realistic.application(url)) as runtime:
                clocks = {"runtime": time.process_time, "PostgreSQL": postgres_cpu}
                await cpu_by_process(f"on PostgreSQL, {chunks}", runtime, clocks, repeats)


async def realistic_on_shards(server: PostgresServer, address: str, repeats: int) -> None:
    """Each figure is divided by all the turns, so a turn costs the sum of the two shards'."""
    for gap_ms, chunks in CHUNKS.items():
        with conversation.model_server(gap_ms) as url:
            app = partial(realistic.application, url)
            async with Shards(server.new_store(), ray=address, shards=2, setup=app) as front:
                first, second = processes("ray::Shard")
                clocks = {
                    "front end": time.process_time,
                    "one shard": realistic.cpu_of(first),
                    "the other": realistic.cpu_of(second),
                    "PostgreSQL": postgres_cpu,
                    "Ray's daemons": realistic.cpu_of(*processes("raylet", "gcs_server")),
                }
                await cpu_by_process(f"on two shards, {chunks}", front, clocks, repeats)


async def failover(server: PostgresServer, cluster: Any, repeats: int) -> None:
    """From the loss to the end of the next turn of a session that lived there."""
    plugins = partial(setup, os.environ["RAY_TMPDIR"])
    async with Shards(server.new_store(), ray=cluster.address, shards=2, setup=plugins) as shards:
        session = await shards.sessions.create()
        (pid, node_id), seconds = await place_of(session), []
        for _ in range(repeats):
            began = time.perf_counter()
            os.kill(pid, signal.SIGKILL)
            pid, node_id = await place_of(session)
            seconds.append(time.perf_counter() - began)
        row("failover, a shard's process killed", f"**{statistics.median(seconds):.1f} s**")

        node = next(each for each in cluster.worker_nodes if each.node_id == node_id)
        began = time.perf_counter()
        node.kill_raylet()
        os.kill(pid, signal.SIGKILL)
        await place_of(session)
        row("failover, its node killed (once)", f"**{time.perf_counter() - began:.1f} s**")
        cluster.remove_node(node, allow_graceful=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    arguments = parser.parse_args()
    repeats, only = arguments.repeats, arguments.only
    if not isolation.is_isolated():
        if reason := isolation.obstacle():
            sys.exit(f"skipped: {reason}")
        again = isolation.run(sys.executable, "-m", "benchmarks.cluster", *sys.argv[1:])
        sys.exit(again.returncode)
    versions = ", ".join(f"{name} {version(name)}" for name in ("ray", "langgraph"))
    print(f"{len(os.sched_getaffinity(0))} cores, {versions}; median of {repeats}\n")
    print("| what | measured |\n|---|---|")
    with PostgresServer(fsync=True) as server:
        if "turns" in only:
            asyncio.run(beside_langgraph(server, repeats))
        if "realistic" in only:
            asyncio.run(realistic_on_postgres(server, repeats))
        # Ray reports each loss that we cause, at length.
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()), ray_cluster(2) as cluster:
            if "turns" in only:
                asyncio.run(one_against_two(server, cluster.address, repeats))
            if "realistic" in only:
                asyncio.run(realistic_on_shards(server, cluster.address, repeats))
            if "failover" in only:
                asyncio.run(failover(server, cluster, repeats))


if __name__ == "__main__":
    main()

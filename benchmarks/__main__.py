"""Runs every probe, greenroom's and the peers' in turn, and prints the table as Markdown."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

Figures = dict[str, float]
Row = tuple[str, str, str, bool]
PEERS = ("openai-agents", "langgraph")


class Bench:
    def __init__(self, scratch: str, repeats: int) -> None:
        self._scratch = scratch
        self.repeats = repeats

    def folder(self) -> str:
        return tempfile.mkdtemp(dir=self._scratch)

    def probe(self, name: str, *arguments: object, folder: str | None = None) -> Figures:
        os.sync()  # so that no probe pays for the last one's writes
        call = json.dumps([name, folder or self.folder(), *arguments])
        command = [sys.executable, "-m", "benchmarks.probes", call]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    def medians(self, *calls: tuple, folders: tuple[str, ...] = ()) -> list[Figures]:
        """The calls take turns, so that a slow spell of the machine falls on all alike."""
        places = folders or (None,) * len(calls)
        rounds = [
            [self.probe(*call, folder=place) for call, place in zip(calls, places, strict=True)]
            for _ in range(self.repeats)
        ]
        return [
            {key: statistics.median(run[key] for run in runs) for key in runs[0]}
            for runs in zip(*rounds, strict=True)
        ]


def _speed(figures: Figures, rate: str = "rate") -> str:
    return f"{figures[rate]:,.0f}/s (p50 {figures['p50']:,.1f} ms, p99 {figures['p99']:,.1f} ms)"


def _race(label: str, ours: Figures, peers: list[Figures], goal: int, rate: str = "rate") -> Row:
    times = ours[rate] / max(peer["rate"] for peer in peers)
    theirs = "; ".join(f"{name} {_speed(peer)}" for name, peer in zip(PEERS, peers, strict=True))
    return label, f"**{times:.1f}x**: {_speed(ours, rate)}; {theirs}", f"{goal}x", times >= goal


def realistic(bench: Bench) -> Iterator[Row]:
    loads = [(system, gap) for gap in (2, 0) for system in ("greenroom", "openai-agents")]
    calls = [("realistic_turns", *load, 20, 10) for load in (*loads, ("serve", 2))]
    apart, sdk_apart, together, sdk_together, served = (f["cpu_ms"] for f in bench.medians(*calls))
    for label, ours, sdk, goal in (
        ("chunks 2 ms apart", apart, sdk_apart, 10),
        ("chunks together", together, sdk_together, 20),
        ("through `serve`, chunks 2 ms apart", served, sdk_apart, 4.5),
    ):
        figure = f"**{sdk / ours:.1f}x** less: {ours:.1f} ms; openai-agents {sdk:.1f} ms"
        yield f"CPU a realistic turn, 20 x 10, {label}", figure, f"{goal}x", sdk / ours >= goal


def growth(bench: Bench) -> Iterator[Row]:
    (cost,) = bench.medians(("realistic_turns", "greenroom", 0, 5, 300))
    label = "CPU a realistic turn, turns 281-300 against 1-20"
    yield _growth(label, cost["early_ms"], cost["late_ms"], 2)


def turns(bench: Bench) -> Iterator[Row]:
    burst, sustained, *peers = bench.medians(
        ("throughput", "greenroom", 200, 3),
        ("throughput", "greenroom", 200, 100),
        *(("throughput", peer, 200, 3) for peer in PEERS),
    )
    yield _race("turns, 200 sessions x 3", burst, peers, 30)
    yield _race("turns sustained, 200 x 100", sustained, peers, 20, "rate_with_closing")


def alone(bench: Bench) -> Iterator[Row]:
    ours, *peers = bench.medians(*(("throughput", each, 1, 50) for each in ("greenroom", *PEERS)))
    yield _race("turns, one session x 50", ours, peers, 4)


def _growth(label: str, small: float, large: float, most: float) -> Row:
    figure = f"**{large / small:.2f}x**: {large:.2f} ms against {small:.2f} ms"
    return label, figure, f"at most {most}x", large / small <= most


def history(bench: Bench) -> Iterator[Row]:
    (cost,) = bench.medians(("long_session",))
    yield _growth("turn 2,000 against turn 20", cost["early_ms"], cost["late_ms"], 1.5)
    few, many = (bench.probe("disk", count)["kib_a_turn"] for count in (25, 100))
    figure = f"**{many:.2f} KiB** a turn at 20,000 turns; {few:.2f} KiB at 5,000"
    yield "disk", figure, "at most 5 KiB", max(few, many) <= 5
    folders = bench.folder(), bench.folder()
    for folder, messages in zip(folders, (1_000, 100_000), strict=True):
        bench.probe("fill", 1, messages // 4, folder=folder)
    short, long = bench.medians(("wake",), ("wake",), folders=folders)
    yield _growth("waking, 100,000 messages against 1,000", short["ms"], long["ms"], 3)


def crowd(bench: Bench) -> Iterator[Row]:
    folders = bench.folder(), bench.folder()
    for folder, sessions in zip(folders, (1_000, 100_000), strict=True):
        bench.probe("fill", sessions, 1, folder=folder)
    few, many = bench.medians(("start_and_list",), ("start_and_list",), folders=folders)
    yield _growth("start and list, 100,000 sessions against 1,000", few["ms"], many["ms"], 2)
    seen = bench.probe("crowd", 10_000, folder=folders[1])
    yield (
        f"100,000 sessions stored, {seen['awake']:,} awake",
        f"**{seen['peak_mib']:.0f} MiB** resident at the peak, {seen['threads']} threads",
        "under 400 MiB, 50 threads",
        seen["awake"] == 10_000 and seen["peak_mib"] < 400 and seen["threads"] < 50,
    )


def streams(bench: Bench) -> Iterator[Row]:
    ours, sdk = bench.probe("greenroom_streams", 2_000), bench.probe("sdk_streams", 2_000)
    share = ours["cpu_us"] / sdk["cpu_us"]
    yield (
        "2,000 turns streaming at once",
        f"**{share:.2f}** of the openai SDK's CPU a chunk: {ours['cpu_us']:.0f} µs against "
        f"{sdk['cpu_us']:.0f} µs; {ours['finished']:,} finished",
        "all finish; at most 0.5",
        ours["finished"] == 2_000 and share <= 0.5,
    )


def workflows(bench: Bench) -> Iterator[Row]:
    for kind in ("async", "plain"):
        ours, dbos = bench.medians(
            *((f"{name}_steps", kind, 200, 20) for name in ("greenroom", "dbos"))
        )
        times = ours["rate"] / dbos["rate"]
        figure = f"**{times:.1f}x**: {ours['rate']:,.0f} steps/s; DBOS {dbos['rate']:,.0f}"
        yield f"{kind} steps, 200 runs x 20", figure, "30x", times >= 30
    (woken,) = bench.medians(("wake_run", 1_000))
    figure = f"**{woken['cpu_ms']:.0f} ms** of CPU"
    yield "waking a run with 1,000 finished steps", figure, "under 100 ms", woken["cpu_ms"] < 100


def waiting(bench: Bench) -> Iterator[Row]:
    waits, idle = (bench.probe("waiting_runs", 100_000, each)["peak_mib"] for each in (True, False))
    figure = f"**{waits:.0f} MiB** resident at the peak, against {idle:.0f} MiB"
    yield "100,000 waiting runs against as many idle sessions", figure, "no more", waits <= idle


def hosting(bench: Bench) -> Iterator[Row]:
    stores = {"pydantic-ai": "DBOS", "openai-agents": "SQLiteSession", "langgraph": "SQLite"}
    for name, store in stores.items():
        calls = [("framework_turns", name, is_hosted) for is_hosted in (True, False)]
        ours, theirs = (each["cpu_ms"] for each in bench.medians(*((*c, 50, 10) for c in calls)))
        figure = f"**{ours:.1f} ms** against {theirs:.1f} ms on {store}"
        yield f"hosted {name}: CPU a turn, 50 x 10", figure, "less", ours < theirs
        ours, theirs = (bench.probe(*call, 1, 200)["mib"] for call in calls)
        figure = f"**{ours:.1f} MiB** against {theirs:.1f} MiB on {store}"
        yield f"hosted {name}: disk at turn 200", figure, "less", ours < theirs


def imports(bench: Bench) -> Iterator[Row]:
    ours, theirs = bench.medians(("importing", "greenroom"), ("importing", "agents"))
    yield _growth("`import greenroom` against `import agents`", theirs["ms"], ours["ms"], 0.25)


def main() -> int:
    measures = (
        *(realistic, growth, turns, alone, history, crowd, streams),
        *(workflows, waiting, hosting, imports),
    )
    groups = {each.__name__: each for each in measures}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    parser.add_argument("--repeats", type=int, default=3, help="runs behind each median")
    parser.add_argument("--folder", default="build", help="a folder on the disk to measure")
    arguments = parser.parse_args()
    versions = ", ".join(
        f"{name} {version(name)}" for name in (*PEERS, "pydantic-ai-slim", "openai", "dbos")
    )
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores; {versions}\n")
    print("| measure | result | goal | met |\n|---|---|---|---|", flush=True)
    missed = 0
    Path(arguments.folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=Path(arguments.folder).resolve()) as scratch:
        for name in arguments.only:
            for label, figure, goal, met in groups[name](Bench(scratch, arguments.repeats)):
                print(f"| {label} | {figure} | {goal} | {'yes' if met else 'NO'} |", flush=True)
                missed += not met
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())

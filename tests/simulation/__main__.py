"""`python -m tests.simulation --seeds 10000` runs many seeds; `--seed N` tells one's story."""

import argparse
import gc
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulation.world import FEATURES, simulate


def outcome(forced, seed):
    if seed % 20 == 0:
        gc.collect()  # a run switches the collector off, so old garbage is never looked at
    try:
        record = simulate(seed, forced).record
    except Exception:
        return seed, [traceback.format_exc(limit=-3)], 0, 0, 0
    events = sum(len(story.events) for story in record.stories)
    return seed, record.broken, len(record.of("ended")), events, len(record.of("ran"))


def run_one(seed, forced):
    world = simulate(seed, forced)
    print(f"seed {seed}:", ", ".join(world.features))
    print(*world.record.trace(), *world.record.broken, sep="\n")
    return bool(world.record.broken)


def run_many(seeds, jobs, forced):
    started, failures, totals = time.monotonic(), 0, [0, 0, 0]
    with ProcessPoolExecutor(jobs, initializer=gc.freeze) as pool:
        for seed, broken, *counts in pool.map(partial(outcome, forced), seeds, chunksize=10):
            totals = [total + count for total, count in zip(totals, counts, strict=True)]
            if broken:
                failures += 1
                print(f"seed {seed}: {broken[0]:.600}", flush=True)
    seconds = time.monotonic() - started
    print(
        f"{failures:,} of {len(seeds):,} seeds broke a promise, in {seconds:.0f} s:",
        "{:,} processes, {:,} events, {:,} tool runs".format(*totals),
    )
    return bool(failures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--seed", type=int, help="run this seed alone, and print all that happens")
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many at a time")
    parser.add_argument(
        "--with", dest="forced", nargs="+", choices=FEATURES, default=(), help="in every run"
    )
    given = parser.parse_args()
    if given.seed is not None:
        sys.exit(run_one(given.seed, given.forced))
    sys.exit(run_many(range(given.first, given.first + given.seeds), given.jobs, given.forced))

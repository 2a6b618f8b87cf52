"""Exponential backoff, for everything that retries."""

import random


def backoff(failures: int, first: float, longest: float, rng: random.Random | None = None) -> float:
    """The seconds to wait after this many failures in a row, counted from 1.

    The limit doubles from `first` up to `longest`. The wait is a random time between half of the
    limit and all of it, so that callers who failed together do not retry together.
    """
    limit = min(longest, first * 2.0 ** min(failures - 1, 32))
    return (rng or random).uniform(limit / 2, limit)

"""What `crash_test` returns."""

from typing import Literal

from msgspec import Struct

from greenroom.actors import TurnResult

Kind = Literal["repeated", "held", "stuck", "failed", "check"]


class Problem(Struct, frozen=True):
    kind: Kind
    detail: str
    crash: str
    """Where the run was crashed, such as "after event 7 (tool.started charge)"."""


class CrashReport(Struct, frozen=True):
    """It is true if there is no problem, so `assert report` works."""

    results: list[TurnResult]
    """Of the run with no crash."""
    crashes: int
    problems: list[Problem]
    notes: list[str]
    """What crashes led to that is allowed, and worth knowing."""

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        places: dict[str, list[str]] = {}
        for problem in self.problems:
            places.setdefault(f"{problem.kind}: {problem.detail}", []).append(problem.crash)
        found = {0: "no problem", 1: "1 problem"}.get(len(places), f"{len(places)} problems")
        lines = [f"{self.crashes} crashes, {found}"]
        for what, (first, *others) in places.items():
            lines += [what, f"  {first}" + (f", and {len(others)} more" if others else "")]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])

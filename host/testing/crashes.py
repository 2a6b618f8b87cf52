"""`crash_test`: runs an agent once for each place where it could crash, and judges each run."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from greenroom.actors import Agent, TurnResult
from greenroom.bus import InvalidArgument

from .report import CrashReport, Kind, Problem
from .responder import Approve, Responder, value_of
from .trial import Trial

Setup = Callable[[], Agent | Mapping[str, Any]]
Check = Callable[[list[TurnResult]], object]

_OWN_OPTIONS = {"store", "clock", "read_only", "resume", "drain_seconds"}


async def crash_test(
    agent: Agent | Setup,
    *inputs: str,
    approve: Approve = True,
    answers: Mapping[str, Any] = {},
    signals: Mapping[str, Any] = {},
    check: Check | None = None,
    timeout: float = 10.0,
    **options: Any,
) -> CrashReport:
    """Send `inputs` to a session: once with no crash, then with one after each stored event.

    After a crash, a new runtime goes on from what was stored. Sleeps and timeouts pass at once.
    If the run with no crash has a problem, no crash is tried.

    Args:
        agent: An agent, or a function that is called before each run to make fresh state. It
            returns an agent, or options for `Runtime` with `agents` among them.
        approve: Whether calls are approved; the repeat of a call with an unknown outcome is not.
            Or a function of the `Approval` that returns True, False or edited arguments.
        answers: By a part of the prompt. Each is a value, or a function of the `Question`.
        signals: By name, sent for each wait. Each is a value, or a function of the `Wait`.
        check: Called with the turns' results after each run. It fails an `assert` or returns
            False to report a problem.
        timeout: Real seconds that the turns may take, before a crash and again after it.
        options: For `Runtime`.

    Raises:
        InvalidArgument: There is no input, an option is one that the test sets itself, or an
            answer does not fit its question.
    """
    if not inputs:
        raise InvalidArgument("crash_test needs at least one input")
    if not (timeout > 0 and (check is None or callable(check))):
        raise InvalidArgument("crash_test takes a function as check, and a timeout above 0")
    responder = Responder(approve, answers, signals)
    problems: list[Problem] = []
    notes: set[str] = set()

    async def attempt(usual: Trial | None, writes: int | None, early: bool = False) -> Trial:
        trial = Trial(_runtime_options(agent, options), inputs, responder, writes, early)
        await trial.run(timeout)
        found = await _problems(trial, usual or trial, check)
        problems.extend(Problem(kind, detail, trial.crash) for kind, detail in found)
        notes.update(_notes(trial))
        return trial

    usual, crashes = await attempt(None, None), 0
    for writes in () if problems else count(1):
        trial = await attempt(usual, writes)
        if trial.started_a_tool:  # the same events are stored whether or not the tool then ran
            await attempt(usual, writes, early=True)
        crashes += 1 + trial.started_a_tool
        if not trial.was_cut_short:
            break
    return CrashReport(usual.results, crashes, problems, sorted(notes))


def _runtime_options(agent: Agent | Setup, options: Mapping[str, Any]) -> dict[str, Any]:
    made = agent() if callable(agent) else agent
    if isinstance(made, Agent):
        merged = {**options, "agents": [made, *options.get("agents", ())]}
    elif not (isinstance(made, Mapping) and made.get("agents")):
        raise InvalidArgument(f"crash_test needs an Agent, or options with agents: {made!r:.80}")
    elif twice := sorted(made.keys() & options.keys()):
        raise InvalidArgument(f"crash_test was given {twice[0]} twice")
    else:
        merged = {**options, **made}
    if own := sorted(_OWN_OPTIONS & merged.keys()):
        raise InvalidArgument(f"crash_test sets {own[0]} itself")
    return merged


async def _problems(trial: Trial, usual: Trial, check: Check | None) -> list[tuple[Kind, str]]:
    found: list[tuple[Kind, str]] = [
        ("repeated", detail) for detail in trial.executions.repeats(usual.executions)
    ]
    if trial.obstacle:
        return [*found, trial.obstacle]
    if trial is usual or not trial.unknown_calls:
        found += [("failed", error) for error in _errors(trial)]
    try:
        if await value_of(check, trial.results) is False:
            found.append(("check", "it returned False"))
    except AssertionError as error:
        found.append(("check", str(error) or "an assert failed"))
    return found


def _errors(trial: Trial) -> list[str]:
    return [str(result.error) for result in trial.results if result.status == "failed"]


def _notes(trial: Trial) -> list[str]:
    notes = [
        f"{each} runs again if a crash hides its result" for each in trial.executions.run_again
    ]
    if _errors(trial):
        unknown = trial.unknown_calls
        notes += [f"the turn fails if a crash hides the outcome of {name!r}" for name in unknown]
    return notes

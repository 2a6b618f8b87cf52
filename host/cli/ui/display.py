"""Formats sessions, usage, timers, waits, approvals and questions for the terminal."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct

from greenroom import Approval, Question, SessionInfo, Status, Timer, Todo, Usage, Wait
from greenroom.actors import Summary

from . import answers
from .terminal import Style, as_json, one_line, out, table

_MARKS = {"pending": "[ ]", "in_progress": "[~]", "completed": "[x]", "failed": "[!]"}
_DIFF_STYLES: dict[str, Style] = {"+": "green", "-": "red", "@": "cyan", " ": "plain", "\\": "dim"}


class Change(Struct, frozen=True):
    """What a call would do to a file, or the `problem` for which that cannot be shown."""

    path: str
    is_new: bool = False
    diff: list[str] = []
    problem: str | None = None


def when(at: datetime) -> str:
    return at.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def cost(usage: Usage) -> str:
    if usage and usage.cost is None:
        return "unknown"
    return f"${usage.cost or 0:.4f}"


def spending(usage: Usage) -> str:
    tokens = f"{usage.prompt_tokens:,} tokens in, {usage.completion_tokens:,} out"
    return f"{'about ' if usage.estimated else ''}{tokens}, cost {cost(usage)}"


def call(name: str, arguments: dict[str, Any], most: int = 160) -> str:
    return one_line(f"{name} {as_json(arguments)}" if arguments else name, most)


def sessions(infos: Iterable[SessionInfo]) -> None:
    rows = (
        (
            info.hash,
            one_line(info.id, 32),
            when(info.updated_at),
            "archived" if info.archived else _state(info),
            info.message_count,
            cost(info.usage),
            one_line(info.title, 60),
        )
        for info in infos
    )
    table(rows, ("HASH", "ID", "UPDATED", "STATE", "MESSAGES", "COST", "TITLE"))


def _state(info: SessionInfo) -> str:
    is_waiting = info.state in ("streaming", "tool_exec") and info.waiting_for
    return "waiting" if is_waiting else info.state


def wait(each: Wait) -> str:
    """Words that follow "waiting for"."""
    name = one_line(each.name)
    what = {
        "approval": f"approval of call {name}",
        "question": f"an answer to question {name}",
        "signal": f"the signal {name!r}",
        "sleep": "a sleep",
        "model": f"the model {name}" if each.error else f"a free slot of the model {name}",
        "reply": f"a reply from the model {name}",
        "quota": f"room in the tenant's quota of {name.replace('_', ' ')}",
    }[each.kind]
    if each.since:
        what += f", since {when(each.since)}"
    if each.error:
        what += f"; last error: {one_line(each.error, 500)}"
    return f"{what}, until {when(each.until)}" if each.until else what


def record(info: SessionInfo, waits: Sequence[Wait]) -> None:
    _fields(
        {
            "id": info.id,
            "hash": info.hash,
            "title": info.title,
            "agent": info.agent,
            "state": info.state + ", archived" * info.archived + ", incognito" * info.incognito,
            "waits for": "; ".join(map(wait, waits)),
            "parent": info.parent,
            "fork of": info.forked_from,
            "model": info.models.get("large"),
            "small model": info.models.get("small"),
            "created": when(info.created_at),
            "updated": when(info.updated_at),
            "history": f"{count(info.message_count, 'message')}, {count(info.turn_count, 'turn')}",
            "usage": spending(info.usage),
            "metadata": info.metadata and as_json(info.metadata),
        }
    )


def model(now: Status) -> str | None:
    return now.model if now.provider in (None, now.model) else f"{now.provider}:{now.model}"


def status(now: Status, info: SessionInfo) -> None:
    context = f"{now.tokens_used:,} tokens"
    if now.tokens_max:
        context = f"{now.tokens_used:,} of {now.tokens_max:,} tokens, {now.percent}%, {now.level}"
    _fields(
        {
            "session": f"{info.hash} {info.title}",
            "state": now.state,
            "waits for": "; ".join(map(wait, now.waiting_for)),
            "model": model(now),
            "context": context,
            "turns": f"{now.turn_count:,}, and {now.queued_inputs:,} queued",
            "usage": spending(info.usage),
            "problem": now.problem,
        }
    )


def summary(done: Summary) -> None:
    _fields(
        {
            "tasks": f"{done.tasks_run} run, {done.tasks_succeeded} succeeded, "
            f"{done.tasks_failed} failed",
            "commands run": str(done.commands_run),
            "files modified": str(done.files_modified),
            "agents spawned": str(done.agents_spawned),
            "duration": f"{done.duration:,.0f} s",
        }
    )


def todos(items: Sequence[Todo]) -> None:
    for todo in items:
        doing = todo.status == "in_progress" and todo.active_form
        out(f"{_MARKS[todo.status]} {one_line(doing or todo.content)}")


def timers(items: Sequence[Timer]) -> None:
    repeats = any(timer.cron for timer in items)
    rows = (
        (timer.turn_id, when(timer.at), *[schedule(timer)] * repeats, one_line(timer.text, 60))
        for timer in items
    )
    table(rows, ("TIMER", "DUE", *["REPEATS"] * repeats, "TEXT"))


def schedule(timer: Timer) -> str:
    return f"{timer.cron} ({timer.zone})" if timer.cron else ""


def id_of(asked: Approval | Question) -> str:
    return asked.call_id if isinstance(asked, Approval) else asked.id


def request(asked: Approval | Question) -> str:
    """Format an approval or a question. Nothing is truncated, so the user sees all of it."""
    return _approval(asked) if isinstance(asked, Approval) else question(asked)


def styled_request(
    asked: Approval | Question, change: Change | None, asker: str = ""
) -> list[tuple[str, Style]]:
    """As `request`, but a `change` to a file takes the place of the arguments."""
    if change is None or isinstance(asked, Question):
        return [(asker + request(asked), "yellow")]
    if change.problem:
        why = one_line(f"No diff can be shown. {change.problem}")
        return [(f"{asker}{request(asked)}\n  {why}", "yellow")]
    verb = "create" if change.is_new else "change" if change.diff else "write, unchanged,"
    path = change.path.encode("unicode_escape").decode() if "\n" in change.path else change.path
    return [
        (f"{asker}{asked.name} needs approval to {verb} {path}", "yellow"),
        *((f"  {line}", _DIFF_STYLES[line[0]]) for line in change.diff),
        *((line, "yellow") for line in _caveats(asked)),
    ]


def question(asked: Question, *, with_hint: bool = True) -> str:
    lines = ["? " + asked.prompt.replace("\n", "\n| ")]
    if with_hint:
        lines.append(f"  Answer with {one_line(answers.hint(asked.schema))}")
    if asked.expires_at:
        lines.append(f"  It expires at {when(asked.expires_at)}.")
    return "\n".join(lines)


def _approval(approval: Approval) -> str:
    lines = [f"{one_line(approval.name)} needs approval"]
    for name, value in approval.arguments.items():
        text = value if isinstance(value, str) else as_json(value)
        if "\n" in text:
            text = "".join(f"\n    | {line}" for line in text.removesuffix("\n").split("\n"))
        lines.append(f"  {one_line(name)}: {text}")
    return "\n".join(lines + _caveats(approval))


def _caveats(approval: Approval) -> list[str]:
    lines = []
    if approval.repeat:
        lines.append("  The same call was made before, and may already have taken effect.")
    if approval.expires_at:
        lines.append(f"  It counts as denied at {when(approval.expires_at)}.")
    return lines


def _fields(values: dict[str, object]) -> None:
    table((name, value) for name, value in values.items() if value)

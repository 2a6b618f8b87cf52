"""Says how a turn ended, or what it is left waiting for and which command gives it that."""

import asyncio
import shlex
from typing import Any

import msgspec

from greenroom import Session, Turn, TurnResult
from greenroom.actors import codec_for

from ..config import flags
from ..config.settings import Settings
from ..exits import FAILED, INTERRUPTED, OK, WAITING
from ..hosting import hosts
from ..hosting.hosts import Host
from ..ui import display, terminal

_EXIT_CODES = {"completed": OK, "failed": FAILED, "cancelled": INTERRUPTED}
_CUT_OFF = (
    "It cannot be answered later: the call of {} ends with this command, and its outcome is "
    "unknown. Such a question needs an answer at the prompt, or `greenroom serve` to keep it open."
)


async def report(
    host: Host, settings: Settings, session: Session, turn: Turn, result: TurnResult | None
) -> int:
    """Print a turn's JSON result or what it waits for, and return the exit code."""
    names = {"session_id": session.id, "turn_id": turn.id}
    if result:
        if settings.json:
            output = {"output": codec_for(Any).dump(result.output)}
            terminal.out_json(names | msgspec.structs.asdict(result) | output)
        return _EXIT_CODES[result.status]
    if settings.json:
        now = await session.status()
        asks = now.state == "awaiting_approval"
        details = {
            "status": "held" if now.problem else "awaiting_approval" if asks else "waiting",
            "approvals": await session.approvals(),
            "questions": await session.questions(),
            "waiting_for": now.waiting_for,
            "problem": now.problem,
        }
        terminal.out_json(names | details)
    return await report_unfinished(host, settings, session)


async def report_unfinished(host: Host, settings: Settings, session: Session) -> int:
    """Print the commands that let a session's turn go on, and return the exit code."""
    info, now = await session.info(), await session.status()
    if now.problem:
        terminal.print_error(f"the turn of session {info.hash} is held: {now.problem}")
        return FAILED
    gone = info.incognito and not settings.url

    def advise(purpose: str, command: str) -> None:
        if not gone:
            terminal.note(f"To {purpose}: greenroom {command}{flags.to_repeat(settings)}", "plain")

    for approval in await session.approvals():
        preview = await hosts.preview_for(host, settings, approval)
        change = await asyncio.to_thread(preview, approval) if preview else None
        for text, style in display.styled_request(approval, change):
            terminal.note(text, style)
        for verb in ("approve", "deny"):
            advise(f"{verb} it", f"approvals {verb} {approval.call_id}")
    for question in await session.questions():
        tool = await hosts.tool_cut_off(host, question)
        terminal.note(display.question(question, with_hint=not tool), "yellow")
        if tool:
            terminal.note(_CUT_OFF.format(tool), "plain")
            advise("go on without an answer", f"chat --session {info.hash}")
        else:
            advise("answer it", f"questions answer {question.id} ANSWER")
    for wait in now.waiting_for:
        if wait.kind == "signal":
            advise("send it", f"signal {info.hash} {shlex.quote(wait.name)} VALUE")
        elif wait.kind == "sleep" and not settings.url:
            advise("go on then, unless `greenroom serve` runs", f"chat --session {info.hash}")
    if gone:
        terminal.note("An incognito session cannot wait for an answer; use a terminal, or --allow.")
    return WAITING

"""Puts an approval or a question to the person at the keyboard, and stores the answer."""

from greenroom import Approval, InvalidArgument, LimitExceeded, Question, Session

from ..ui import answers, terminal
from ..ui.keyboard import Keyboard
from ..ui.transcript import Transcript

_ALLOW = "Allow? [y]es, [a]lways in this session, [e]dit, [n]o [reason]: "


async def ask(
    session: Session, request: Approval | Question, keyboard: Keyboard, transcript: Transcript
) -> bool:
    """Ask until an answer fits. Returns False if the input ends first."""
    while True:
        try:
            if isinstance(request, Approval):
                return await _approval(session, request, keyboard, transcript)
            return await _question(session, request, keyboard)
        except (InvalidArgument, LimitExceeded) as refusal:
            transcript.notice(terminal.one_line(str(refusal)), "red")


async def _question(session: Session, question: Question, keyboard: Keyboard) -> bool:
    while (line := await keyboard.answer("Answer: ")) is not None:
        if line.strip():
            await session.answer(question.id, answers.answer(question.schema, line))
            return True
    return False


async def _approval(
    session: Session, approval: Approval, keyboard: Keyboard, transcript: Transcript
) -> bool:
    call = approval.call_id
    while (line := await keyboard.answer(_ALLOW)) is not None:
        word, _, rest = line.strip().partition(" ")
        match word.lower().rstrip(",.:"), rest.strip():
            case "y" | "yes", "":
                await session.approve(call)
            case "a" | "always", "":
                await session.approve(call, always=True)
            case "n" | "no", reason:
                await session.deny(call, reason)
            case "e" | "edit", typed:
                shown = terminal.as_json(approval.arguments)
                if not (typed := typed or await keyboard.answer("Arguments: ", shown) or ""):
                    continue
                await session.approve(call, arguments=answers.arguments(typed))
            case _ if keyboard.interactive:
                continue
            case _:
                transcript.notice("The next line of input is not y, a, e or n.", "yellow")
                break
        return True
    return False

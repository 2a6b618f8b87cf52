"""Puts an approval or a question to the person at the keyboard, and stores the answer."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from greenroom import Approval, InvalidArgument, LimitExceeded, Question, Session

from ..ui import answers, display, forms, keyboard, terminal
from ..ui.display import Change
from ..ui.keyboard import Keyboard
from ..ui.transcript import Transcript

Preview = Callable[[Approval], Change | None]

_ALLOW = "Allow? [y]es, [a]lways in this session, [e]dit, [n]o [reason]: "


class Asking:
    """Asks one request. `asker` goes before it, and `preview` tells what a call does to a file."""

    def __init__(
        self,
        session: Session,
        keys: Keyboard,
        transcript: Transcript,
        asker: str,
        preview: Preview | None,
    ) -> None:
        self._session = session
        self._keys = keys
        self._transcript = transcript
        self._asker = asker
        self._preview = preview
        self._shown: Change | None = None

    async def ask(self, request: Approval | Question) -> bool:
        """Ask until an answer fits. Returns False if the input ends first."""
        is_typed = self._keys.interactive  # a pipe gives each answer as one line
        if is_typed and isinstance(request, Question) and forms.has_fields(request.schema):
            return await self._form(request)
        self._shown = await self._change(request)
        self._show(request, self._shown)
        while True:
            try:
                if isinstance(request, Approval):
                    return await self._approval(request)
                return await self._question(request)
            except (InvalidArgument, LimitExceeded) as refusal:
                self._transcript.notice(terminal.one_line(str(refusal)), "red")

    async def _form(self, question: Question) -> bool:
        say = self._transcript.notice
        say(self._asker + display.question(question, with_hint=False), "yellow")
        form = forms.Form(question.schema, self._keys, say)
        while True:
            try:
                await self._session.answer(question.id, await form.fill())
                return True
            except EOFError:
                return False
            except (InvalidArgument, LimitExceeded) as refusal:
                say(terminal.one_line(str(refusal)), "red")

    async def _question(self, question: Question) -> bool:
        while (line := await self._keys.answer("Answer: ")) is not None:
            if line.strip():
                await self._session.answer(question.id, answers.answer(question.schema, line))
                return True
        return False

    async def _approval(self, approval: Approval) -> bool:
        session, call = self._session, approval.call_id
        while (line := await self._keys.answer(_ALLOW)) is not None:
            word, _, rest = line.strip().partition(" ")
            match word.lower().rstrip(",.:"), rest.strip():
                case ("y" | "yes" | "a" | "always") as choice, "":
                    if await self._shows_anew(approval):
                        continue
                    await session.approve(call, always=choice.startswith("a"))
                case "n" | "no", reason:
                    await session.deny(call, reason)
                case "e" | "edit", typed:
                    shown = terminal.as_json(approval.arguments)
                    if not (typed := typed or await self._keys.answer("Arguments: ", shown) or ""):
                        continue
                    edited = replace(approval, arguments=answers.arguments(typed))
                    if not await self._confirms(edited):
                        self._show(approval, self._shown)
                        continue
                    await session.approve(call, arguments=edited.arguments)
                case _ if self._keys.interactive:
                    continue
                case _:
                    self._transcript.notice("The next line of input is not y, a, e or n.", "yellow")
                    break
            return True
        return False

    async def _shows_anew(self, approval: Approval) -> bool:
        """A yes is for the diff that was read, and the file may have changed since."""
        if not self._keys.interactive or (now := await self._change(approval)) == self._shown:
            return False
        self._transcript.notice("The file has changed meanwhile.", "red")
        self._shown = now
        self._show(approval, now)
        return True

    async def _confirms(self, edited: Approval) -> bool:
        if not (self._keys.interactive and (change := await self._change(edited))):
            return True
        self._show(edited, change)
        return await keyboard.confirm(self._keys, "Allow this in its place?")

    async def _change(self, request: Approval | Question) -> Change | None:
        if self._preview is None or isinstance(request, Question):
            return None
        return await asyncio.to_thread(self._preview, request)

    def _show(self, request: Approval | Question, change: Change | None) -> None:
        for text, style in display.styled_request(request, change, self._asker):
            self._transcript.notice(text, style)

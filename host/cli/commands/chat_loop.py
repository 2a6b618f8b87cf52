"""The prompt loop of `greenroom chat`, and its state."""

from collections.abc import Awaitable, Callable, Sequence

from greenroom import Document, GreenroomError, Image, Session, SessionNotFound, Turn

from ..config import flags
from ..config.settings import Settings
from ..config.turn_flags import TurnFlags
from ..exits import FAILED, OK, CommandError, Interrupted, race
from ..hosting import agents_md, turn_setup
from ..hosting.follower import Follower
from ..hosting.hosts import Host
from ..ui import attachments, terminal
from ..ui.attachments import Attachments
from ..ui.keyboard import Keyboard
from ..ui.transcript import Transcript
from .reports import report_unfinished

_REPLAYED = 6  # messages
_HISTORY_SIZE = 200


class _Unanswered(Exception):
    """A turn needs an approval or an answer, and this chat has no input left to answer with."""


class Chat:
    """One chat. Its session is created on first use, so an empty chat stores nothing."""

    def __init__(
        self,
        host: Host,
        settings: Settings,
        choices: TurnFlags,
        keys: Keyboard,
        run_command: Callable[["Chat", str], Awaitable[bool]],
    ) -> None:
        """`run_command` gets each line first, and returns whether it was a command."""
        self.host = host
        self.settings = settings
        self.choices = choices
        self.transcript = Transcript.for_chat()
        self.images: list[Image] = []
        """Attachments for the next message."""
        self.finished = False
        self._keys = keys
        self._run_command = run_command
        self._follower: Follower | None = None
        self._exit_code = OK

    @property
    def has_session(self) -> bool:
        return self._follower is not None

    async def session(self) -> Session:
        return (await self._begin("")).session

    async def join(self, session: Session, choices: TurnFlags | None = None) -> None:
        """Switch to `session`: resume its unfinished turn, or else show its last messages."""
        info, recent = await session.info(), await session.messages(last=_HISTORY_SIZE)
        if info.archived or info.state == "closed":
            state, verb = ("archived", "unarchive") if info.archived else ("closed", "restore")
            raise CommandError(
                f"session {info.hash} is {state}; run `greenroom sessions {verb} {info.hash}`"
            )
        turn, seen = await turn_setup.wake(self.host, self.settings, session, choices)
        self._follower = follower = self._follower_of(session)
        follower.seen = seen
        self._keys.recall(message.text for message in recent if message.role == "user")
        self.transcript.notice(terminal.one_line(f"Session {info.hash} {info.title}"))
        if turn:
            await self._follow(follower, turn, with_input=True)
        elif self._keys.interactive:
            for message in recent[-_REPLAYED:]:
                self.transcript.message(message)

    def leave(self) -> None:
        self._follower = None

    def attachments(self, text: str) -> Attachments:
        """The files that `text` names. If one is amiss, a person gets to mend the message.

        Nobody can mend a line from a pipe, so that is sent without the file.
        """
        found = attachments.named_in(text, self.settings.working_folder, self._keys.pasted)
        if problems := "; ".join(found.problems):
            if self._keys.interactive:
                raise CommandError(f"{problems}. Mend the name, or put it in `backticks` as text")
            terminal.print_error(f"{problems}. The message is sent without it")
        for note in found.notes:
            self._remark(f"({note})")
        return found

    async def run(self) -> int:
        if said := agents_md.read(self.settings)[1]:
            self._remark(said)
        try:
            if found := await turn_setup.existing(self.host, self.choices):
                await self.join(found, self.choices)
            else:
                turn_setup.require_model(self.settings)
                turn_setup.require_agent(self.host, self.choices.agent)
            if self._keys.interactive:
                self.transcript.notice(
                    "/help lists commands. Ctrl-C cancels a turn; Ctrl-D leaves."
                )
            while not self.finished:
                await self._step()
        except _Unanswered:
            return await report_unfinished(self.host, self.settings, await self.session())
        if self._follower and self._follower.left_waiting and not self._keys.interactive:
            return await report_unfinished(self.host, self.settings, self._follower.session)
        if self._follower and self._keys.interactive and not self.choices.incognito:
            short = (await self._follower.session.info()).hash
            again = f"greenroom chat --session {short}{flags.to_repeat(self.settings)}"
            self.transcript.notice(f"To go on: {again}")
        return OK if self._keys.interactive else self._exit_code

    async def _step(self) -> None:
        """Show a turn that started or moved by itself, as by a timer, or handle a line of input."""
        follower = self._follower
        try:
            if follower is None:
                received: Turn | str | None = await self._keys.message()
            else:
                received = await follower.next_turn(wait=False) or await race(
                    self._listen(), follower.next_turn(wait=True)
                )
        except Interrupted:
            return
        try:
            if received is None:
                self.finished = True
            elif isinstance(received, str):
                await self._act(received)
            elif follower:
                await self._follow(follower, received, after=follower.seen, with_input=True)
        except BrokenPipeError:
            raise
        except (GreenroomError, OSError) as error:
            if not isinstance(received, str) or (
                follower and await self._is_gone(follower.session)
            ):
                raise
            self._exit_code = FAILED
            terminal.print_error(terminal.explain(error))

    async def _listen(self) -> Turn | str | None:
        return await self._keys.message()

    async def _is_gone(self, session: Session) -> bool:
        try:
            await session.info()
        except SessionNotFound:
            return True
        return False

    async def _act(self, line: str) -> None:
        if not line.strip() or await self._run_command(self, line):
            return
        text = line[1:] if line.startswith("//") else line
        try:
            attached = self.attachments(text)
            follower, turn = await self._store(text, attached.images, attached.documents)
        except GreenroomError:
            self._keys.offer_again(line)
            raise
        await self._follow(follower, turn)

    async def send(self, text: str, images: Sequence[Image], documents: Sequence[Document]) -> None:
        """Run a turn for text that the user did not type, in which `@file` means nothing."""
        await self._follow(*await self._store(text, images, documents))

    async def _store(
        self, text: str, images: Sequence[Image], documents: Sequence[Document]
    ) -> tuple[Follower, Turn]:
        follower, options = await self._begin(text), self.choices.turn_options()
        sending = follower.session.send(
            text, images=[*self.images, *images], documents=documents, options=options
        )
        turn = await follower.sent(sending)
        self.images = []
        return follower, turn

    def _remark(self, text: str) -> None:
        """On standard error, so that a pipe gets the conversation alone."""
        terminal.note(terminal.one_line(text))

    def _follower_of(self, session: Session) -> Follower:
        return Follower(self.host, self.settings, session, self.transcript, self._keys)

    async def _begin(self, opening: str) -> Follower:
        if self._follower is None:
            session = await turn_setup.create(self.host, self.settings, self.choices, opening)
            self._follower = self._follower_of(session)
        elif opening and not self.settings.auto_title:
            info = await self._follower.session.info()
            if not (info.title or info.message_count):
                await self._follower.session.rename(turn_setup.title_from(opening))
        return self._follower

    async def _follow(
        self, follower: Follower, turn: Turn, after: int = 0, with_input: bool = False
    ) -> None:
        result = await follower.follow(turn, after=after, with_input=with_input)
        if follower.unanswered and result is None:
            raise _Unanswered
        if result is None:
            return await self._explain_wait(follower.session, turn)
        if result.status == "failed":
            self._exit_code = FAILED
        if self._keys.interactive:
            status = await follower.session.status()
            if status.level != "ok":
                warning = f"(the context is {status.percent:.0f}% full; /compact makes room)"
                self.transcript.notice(warning, "yellow")
            terminal.out()
        return None

    async def _explain_wait(self, session: Session, turn: Turn) -> None:
        status = await session.status()
        if status.problem:
            self.transcript.notice(terminal.one_line(f"The turn is held: {status.problem}"), "red")
        if status.turn_id != turn.id:
            self.transcript.notice("(queued behind a turn that is not yet finished)")
        if self._keys.interactive:
            self.transcript.notice("/signal sends a signal, /cancel ends the turn; Ctrl-D leaves.")

"""The prompt loop of `greenroom chat`, and its state."""

from collections.abc import Awaitable, Callable

from greenroom import GreenroomError, Image, Session, SessionNotFound, Turn

from ..config import flags
from ..config.settings import Settings
from ..config.turn_flags import Wishes
from ..exits import AWAITING_APPROVAL, FAILED, OK, Interrupted, Mistake, first
from ..hosting import turn_setup
from ..hosting.follower import Follower
from ..hosting.hosts import Host
from ..ui import terminal
from ..ui.keyboard import Keyboard
from ..ui.transcript import Transcript
from .run import say_how_to_answer

_RECAP = 6  # messages
_RECALLED = 200


class _LeftWaiting(Exception):
    """A turn waits for an approval that this chat will not get."""


class Chat:
    """Its session is made at the first need, so a chat in which nothing is said leaves nothing."""

    def __init__(
        self,
        host: Host,
        settings: Settings,
        wishes: Wishes,
        keys: Keyboard,
        run_command: Callable[["Chat", str], Awaitable[bool]],
    ) -> None:
        """`run_command` gets each line first, and returns whether it was a command."""
        self.host = host
        self.settings = settings
        self.wishes = wishes
        self.transcript = Transcript.for_people()
        self.images: list[Image] = []
        """For the next message."""
        self.over = False
        self._keys = keys
        self._run_command = run_command
        self._follower: Follower | None = None
        self._exit_code = OK

    @property
    def has_session(self) -> bool:
        return self._follower is not None

    async def session(self) -> Session:
        return (await self._begin("")).session

    async def join(self, session: Session, wishes: Wishes | None = None) -> None:
        """Make `session` the current one: show where it stood, and finish what was cut off."""
        info, recent = await session.info(), await session.messages(last=_RECALLED)
        if info.archived or info.state == "closed":
            state, verb = ("archived", "unarchive") if info.archived else ("closed", "restore")
            raise Mistake(
                f"session {info.hash} is {state}; run `greenroom sessions {verb} {info.hash}`"
            )
        turn, seen = await turn_setup.wake(self.host, self.settings, session, wishes)
        self._follower = follower = Follower(self.host, session, self.transcript, self._keys)
        follower.seen = seen
        self._keys.recall(message.text for message in recent if message.role == "user")
        self.transcript.aside(terminal.one_line(f"Session {info.hash} {info.title}"))
        if turn:
            await self._follow(follower, turn, with_input=True)
        elif self._keys.interactive:
            for message in recent[-_RECAP:]:
                self.transcript.message(message)

    def leave(self) -> None:
        self._follower = None

    async def converse(self) -> int:
        try:
            if found := await turn_setup.existing(self.host, self.wishes):
                await self.join(found, self.wishes)
            else:
                turn_setup.require_model(self.settings)
                turn_setup.require_agent(self.host, self.wishes.agent)
            if self._keys.interactive:
                self.transcript.aside("/help lists commands. Ctrl-C cancels a turn; Ctrl-D leaves.")
            while not self.over:
                await self._step()
        except _LeftWaiting:
            await say_how_to_answer(self.settings, await self.session())
            return AWAITING_APPROVAL
        if self._follower and self._keys.interactive and not self.wishes.incognito:
            short = (await self._follower.session.info()).hash
            again = f"greenroom chat --session {short}{flags.again(self.settings)}"
            self.transcript.aside(f"To go on: {again}")
        return OK if self._keys.interactive else self._exit_code

    async def _step(self) -> None:
        """Show a turn that has started by itself, or else take a line and act on it."""
        follower = self._follower
        try:
            if follower is None:
                heard: Turn | str | None = await self._keys.message()
            else:
                heard = await follower.next_turn(wait=False) or await first(
                    self._listen(), follower.next_turn(wait=True)
                )
        except Interrupted:
            return
        try:
            if heard is None:
                self.over = True
            elif isinstance(heard, str):
                await self._act(heard)
            elif follower:
                await self._follow(follower, heard, with_input=True)
        except BrokenPipeError:
            raise
        except (GreenroomError, OSError) as error:
            if not isinstance(heard, str) or (follower and await self._is_gone(follower.session)):
                raise
            self._exit_code = FAILED
            terminal.complain(terminal.explain(error))

    async def _listen(self) -> Turn | str | None:
        return await self._keys.message()

    async def _is_gone(self, session: Session) -> bool:
        try:
            await session.info()
        except SessionNotFound:
            return True
        return False

    async def _act(self, line: str) -> None:
        if line.strip() and not await self._run_command(self, line):
            text = line[1:] if line.startswith("//") else line
            follower = await self._begin(text)
            options = self.wishes.turn_options()
            turn = await follower.session.send(text, images=self.images, options=options)
            self.images = []
            await self._follow(follower, turn)

    async def _begin(self, opening: str) -> Follower:
        if self._follower is None:
            session = await turn_setup.create(self.host, self.settings, self.wishes, opening)
            self._follower = Follower(self.host, session, self.transcript, self._keys)
        elif opening and not self.settings.auto_title:
            info = await self._follower.session.info()
            if not (info.title or info.message_count):
                await self._follower.session.rename(turn_setup.title_from(opening))
        return self._follower

    async def _follow(self, follower: Follower, turn: Turn, with_input: bool = False) -> None:
        result = await follower.follow(turn, with_input=with_input)
        if result is None:
            raise _LeftWaiting
        if result.status == "failed":
            self._exit_code = FAILED
        if self._keys.interactive:
            status = await follower.session.status()
            if status.level != "ok":
                warning = f"(the context is {status.percent:.0f}% full; /compact makes room)"
                self.transcript.aside(warning, "yellow")
            terminal.out()

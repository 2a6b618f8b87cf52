"""Finds what a server refused, by experiment, so that no one item can end a session.

A history only grows, so whatever is refused once would be refused at every later turn. Servers
word their reasons in too many ways to list. The causes are ruled out in this order:

1. A setting or the key. The request fails in the server's words.
2. A tool, and then a file. It is left out.
3. Text that this model has not answered. It is left out, unless it is the user's newest message.
4. The model's own earlier reasoning. It is left out.
5. The history as a whole: `ContextOverflow`. This comes last, since a compaction loses detail.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from math import inf

from msgspec import Struct, structs

from greenroom.actors import (
    ContextOverflow,
    Message,
    ModelError,
    ModelReply,
    ModelRequest,
    ModelStream,
    Text,
    ToolSpec,
)
from greenroom.bus import Log

from . import history
from .attachments import File, files_of, wrapped
from .experiments import (
    PLAIN_TOOL,
    Ask,
    Experiments,
    Inconclusive,
    Refusal,
    narrowed,
    plain_file_like,
)
from .history_cache import HistoryCache
from .omissions import Omissions, newest_question

log = Log("greenroom.models")

ABOUT_FILES = re.compile(r"image|multimodal|\b(document|pdf)s?\b", re.IGNORECASE)

_PASSAGE = 2000
"""So few characters that only what they say, and not their number, can be refused."""
_TOOL_INDEX = re.compile(r"(?:tools|functions|declarations)[.\[]'?(\d{1,4})", re.IGNORECASE)


class Refusals:
    """What one model's refusals have shown, and the way round the next."""

    def __init__(self, model: str, cache: HistoryCache, *, takes_pdfs: bool) -> None:
        self.model = model
        self.cache = cache
        self.omissions = Omissions(cache, takes_pdfs=takes_pdfs)
        self.tool_search = asyncio.Lock()
        """Sessions share their tools, so one looks for the bad one while the others wait."""
        self.overflow: tuple[str, float] = "", inf
        """The server's words for too many characters, and how many an experiment showed that of."""

    async def ask(
        self, ask: Ask, request: ModelRequest, stream: ModelStream, known: int
    ) -> ModelReply:
        """Ask, and go on without whatever is refused. The first `known` messages stay as given."""
        sent = self.omissions.apply(request, known)
        if not isinstance(answer := await _answer(ask, sent, stream), Refusal):
            return answer
        # A session checks its budgets before the first request. Its stream can check the rest.
        if check_budget := getattr(stream, "check_budget", None):
            ask = partial(_ask_after, check_budget, ask)
        experiments = Experiments(ask, request, stream)
        while isinstance(answer, Refusal):
            if not await _Inquiry(self, experiments, sent, answer).leave_out_cause():
                return await self._ask_plainly(ask, sent, stream)
            self.cache.forget(sent.messages)  # or what is left out would count as `known`
            refused, sent = sent, self.omissions.apply(request)
            if sent == refused:
                raise ModelError(str(answer))
            answer = await _answer(ask, sent, stream)
        return answer

    async def _ask_plainly(self, ask: Ask, sent: ModelRequest, stream: ModelStream) -> ModelReply:
        """Again as it was, in case the refusal was a fluke, and then without private parts."""
        if not isinstance(answer := await _answer(ask, sent, stream), Refusal):
            return answer
        own = [m for m in sent.messages if m.role == "assistant" and history.has_private_parts(m)]
        if own:
            plain = structs.replace(sent, messages=history.seen_by("", sent.messages))
            answer = await _answer(ask, plain, stream)
        if isinstance(answer, Refusal):
            raise (ModelError if _is_one_short_message(sent) else ContextOverflow)(str(answer))
        for message in own:
            self.omissions.add(message)
        self.cache.forget(sent.messages)
        return answer


class _Inquiry(Struct):
    """Into one refusal of `sent`."""

    refusals: Refusals
    experiments: Experiments
    sent: ModelRequest
    refusal: Refusal

    async def leave_out_cause(self) -> bool:
        """False if no one item is at fault. Raises `ModelError` if leaving out cannot help."""
        sent, refusal = self.sent, self.refusal
        files = [(message, file) for message in sent.messages for file in files_of(message)]
        if refusal.too_large and not files:
            raise ContextOverflow(str(refusal))
        if not (files or sent.tools) and _is_one_short_message(sent):
            raise ModelError(str(refusal))
        try:
            if words := await self.experiments.refusal(sent.tools):
                await self._leave_out_tools(words)
                return True
            if files and await self._leave_out_files(files):
                return True
            if refusal.too_large:
                raise ContextOverflow(str(refusal))
            if len(sent.messages) == len(sent.messages[0].parts) == 1:
                return False  # nothing would be left, so a search would only cost tokens
            return await self._leave_out_text()
        except Inconclusive:
            raise ModelError(str(refusal)) from None

    async def _leave_out_tools(self, words: str) -> None:
        if not self.sent.tools or await self.experiments.refusal([PLAIN_TOOL]):
            raise ModelError(str(self.refusal))  # it is a setting, or the model takes no tools
        async with self.refusals.tool_search:
            if len(self.refusals.omissions.offered(self.sent)) == len(self.sent.tools):
                await self._search_tools(words)

    async def _search_tools(self, words: str | None) -> None:
        refusal, tools = self.experiments.refusal, list(self.sent.tools)
        while words:
            named = _named_in(words, tools)
            bad = await narrowed(named if named and await refusal(named) else tools, refusal)
            # Too many, or one that clashes with a setting: what to keep is for the user to say.
            if len(bad) > 1 or not await self.experiments.is_refused_to_all(bad):
                raise ModelError(str(self.refusal))
            self.refusals.omissions.add_tool(bad[0])
            self._warn("a tool", tool=bad[0].name, error=words)
            tools.remove(bad[0])
            words = await refusal(tools) if tools else None

    async def _leave_out_files(self, files: Sequence[tuple[Message, File]]) -> bool:
        async def refusal(some: Sequence[tuple[Message, File]]) -> str | None:
            return await self.experiments.refusal(self.sent.tools, [file for _, file in some])

        if not await refusal(files):
            # Some servers take files from the user, as in the experiment, but not from a tool.
            bad: Sequence[tuple[Message, File]] = [each for each in files if each[0].result]
            if not (bad and ABOUT_FILES.search(str(self.refusal))):
                return False
        elif len(bad := await narrowed(files, refusal)) > 1:
            bad = files[: len(files) // 2]  # there are too many, and the oldest matter least
        elif await self.experiments.refusal(self.sent.tools, [plain := plain_file_like(bad[0][1])]):
            if await self.experiments.is_refused_to_all((), [plain]):
                self.refusals.omissions.add_kind(type(plain))
                self._warn("a kind of file", media_type=bad[0][1].media_type)
                return True
            bad = [each for each in files if type(each[1]) is type(plain)]
        for message, file in bad:
            self.refusals.omissions.add(message, file)
        self._warn("a file", count=len(bad), media_type=bad[0][1].media_type)
        return True

    async def _leave_out_text(self) -> bool:
        async def refusal(some: Sequence[tuple[Message, str]]) -> str | None:
            quoted = wrapped("".join(text for _, text in some), "sample")
            return await self.experiments.refusal(self.sent.tools, [Text(f"{quoted}\n")])

        def length(some: Sequence[tuple[Message, str]]) -> int:
            return len(self.sent.instructions) + sum(len(text) for _, text in some)

        passages = [*_unanswered_passages(self.sent.messages, self.refusals.model)]
        words, (overflow, least) = _without_numbers(self.refusal), self.refusals.overflow
        if words == overflow and length(passages) >= 0.9 * least:
            raise ContextOverflow(str(self.refusal))
        if not (passages and await refusal(passages)):
            return False
        if len(bad := await narrowed(passages, refusal)) > 1:
            if len(bad) > 4:  # or else a refused phrase may lie across two of them
                self.refusals.overflow = words, length(bad)
            raise ContextOverflow(str(self.refusal))
        self.refusals.omissions.add(message := bad[0][0])
        if message is newest_question(self.sent.messages):
            raise ModelError(str(self.refusal))
        self._warn("a message", message_id=message.id, role=message.role)
        return True

    def _warn(self, what: str, **fields: object) -> None:
        log.warning(f"{what} is refused, and is left out", model=self.refusals.model, **fields)


def _ask_after(
    check: Callable[[], None], ask: Ask, request: ModelRequest, stream: ModelStream
) -> Awaitable[ModelReply]:
    check()
    return ask(request, stream)


async def _answer(ask: Ask, request: ModelRequest, stream: ModelStream) -> ModelReply | Refusal:
    try:
        return await ask(request, stream)
    except Refusal as refusal:
        return refusal


def _named_in(words: str, tools: Sequence[ToolSpec]) -> list[ToolSpec]:
    """The tools that an error seems to point to, by name or by index."""
    names, places = set(re.findall(r"[\w-]+", words)), set(map(int, _TOOL_INDEX.findall(words)))
    return [tool for place, tool in enumerate(tools) if tool.name in names or place in places]


def _unanswered_passages(messages: Sequence[Message], model: str) -> Iterator[tuple[Message, str]]:
    """Text that no answer of this model follows. The rest was accepted."""
    suspects, is_answered, following = [], False, None
    for message in reversed(messages):
        if message.role == "assistant":
            is_answered = message.model in (model, None)
        elif not is_answered or message.role == following == "user":
            suspects.append(message)
        following = message.role
    for message in reversed(suspects):
        text = f"{message.text}\n"
        for start in range(0, len(text), _PASSAGE):
            yield message, text[start : start + _PASSAGE]


def _is_one_short_message(request: ModelRequest) -> bool:
    return len(request.messages) == 1 and len(request.messages[0].text) <= _PASSAGE


def _without_numbers(refusal: Refusal) -> str:
    return re.sub(r"\S*\d\S*", "", str(refusal))

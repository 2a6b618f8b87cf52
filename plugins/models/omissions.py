"""What one model's requests go without, because its server cannot take it or has refused it.

The stored history keeps everything. An item of a conversation is remembered with its message's id,
so that a refusal in one session takes nothing from another.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from functools import partial

from msgspec import structs

from greenroom.actors import Document, Image, Message, ModelRequest, Text, ToolSpec

from . import history
from .attachments import File, is_text, with_files_as_text
from .history_cache import HistoryCache

_MOST_TOOLS = 512
_MOST_ITEMS = 50_000
_NEVER_CUT = 100  # a long message may be cut for one request, and is then known by its start
_KIND_SECONDS = 600.0  # a local server may come back with vision, under the same name
_WITHHELD = "(This is left out, because the model's server refused it.)"


class Omissions:
    def __init__(self, cache: HistoryCache, *, takes_pdfs: bool) -> None:
        self.takes_images = True
        self._takes_pdfs = takes_pdfs
        self._cache = cache
        self._tools: deque[ToolSpec] = deque(maxlen=_MOST_TOOLS)
        self._items: OrderedDict[int, None] = OrderedDict()
        self._kinds_until: dict[type[File], float] = {}

    def add_tool(self, tool: ToolSpec) -> None:
        """It is offered again once its description or its schema changes."""
        self._tools.append(tool)

    def add_kind(self, kind: type[File]) -> None:
        self._kinds_until[kind] = time.monotonic() + _KIND_SECONDS

    def add(self, message: Message, file: File | None = None) -> None:
        """Leave out one file, or else the message. An assistant's loses only its private parts."""
        self._items[_key(message, file)] = None
        if len(self._items) > _MOST_ITEMS:
            self._items.popitem(last=False)

    def apply(self, request: ModelRequest, known: int = 0) -> ModelRequest:
        """The request as it is to be sent. Its first `known` messages need no change."""
        messages = list(request.messages)
        question = newest_question(messages)
        for place in range(known, len(messages)):
            message = messages[place]
            if len(message.parts) != 1 or isinstance(message.parts[0], File):
                message = self._with_files_as_text(message)
            if self._items and _key(message) in self._items and messages[place] is not question:
                message = self._cache.rewritten(message, "withheld", _withheld)
            messages[place] = message
        return structs.replace(request, messages=messages, tools=self.offered(request))

    def _with_files_as_text(self, message: Message) -> Message:
        places = tuple(
            place
            for place, part in enumerate(message.parts)
            if isinstance(part, File) and not self._takes(message, part)
        )
        if not places:
            return message
        return self._cache.rewritten(message, places, partial(with_files_as_text, places=places))

    def _takes(self, message: Message, file: File) -> bool:
        if isinstance(file, Image):
            can = self.takes_images
        else:
            can = self._takes_pdfs and not is_text(file) and message.role in ("user", "tool")
        return (
            can
            and self._kinds_until.get(type(file), 0) <= time.monotonic()
            and not (self._items and _key(message, file) in self._items)
        )

    def offered(self, request: ModelRequest) -> Sequence[ToolSpec]:
        """A tool that the turn must call stays, so that the turn fails in the server's words."""
        if not self._tools:
            return request.tools
        choice = request.tool_choice
        kept = [tool for tool in request.tools if tool.name == choice or tool not in self._tools]
        return kept if kept or choice != "required" else request.tools


def newest_question(messages: Sequence[Message]) -> Message | None:
    """The user's message that the turn is answering. It is never left out: the request fails."""
    for message in reversed(messages):
        if message.role == "user":
            return message
        if message.role == "assistant" and not message.tool_calls:
            break
    return None


def _key(message: Message, file: Image | Document | None = None) -> int:
    text = message.text[:_NEVER_CUT] if message.id else message.text
    content = file.data if file else (text, *(call.id for call in message.tool_calls))
    return hash((message.id, message.role, content))


def _withheld(message: Message) -> Message:
    if message.role == "assistant":
        return history.public(message)
    note = structs.replace(result, text=_WITHHELD) if (result := message.result) else None
    return structs.replace(message, parts=(note or Text(_WITHHELD),))

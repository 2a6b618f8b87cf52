"""Puts imported messages in rounds, so that each call is followed by exactly one result."""

from collections import Counter
from collections.abc import Iterator
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from ..rules.record import Record
from ..values import events as ev
from ..values.history import paired
from ..values.messages import Message, ToolCall, ToolResult
from .reading import LATEST


class _Round(Struct):
    """A message and its results, with the other events that came before the next message."""

    messages: list[Message] = []
    others: list[ev.ContextCompacted | ev.HistorySaved | ev.ActorSaved | Record] = []
    saved: list[ev.ActorSaved] = []
    """By its calls. They go before it, so that any fork that has the round has them."""


class History:
    """Puts each result behind its call, whatever ids the two have."""

    def __init__(self) -> None:
        self.sorts_results = False
        """Whether a round's results go in the order of its calls, and not as they came."""
        self._rounds = [_Round()]
        self._open: list[tuple[str, ToolCall, _Round]] = []
        """Unanswered calls, each with the id that it came with. The last that fits is answered."""
        self._open_ids: Counter[str] = Counter()
        self._numbers = count()

    @property
    def unanswered(self) -> int:
        return len(self._open)

    def add(self, message: Message) -> None:
        parts, calls = list(message.parts), []
        self._rounds.append(current := _Round())
        for place, part in enumerate(parts):
            if isinstance(part, ToolCall):
                parts[place] = call = replace(part, id=f"call {next(self._numbers)}")
                calls.append((part.id, call, current))
                self._open_ids[part.id] += 1
        current.messages.append(replace(message, parts=tuple(parts)))
        self._open += reversed(calls)

    def answer(self, message: Message, result: ToolResult) -> bool:
        """Add a result, and say whether a call was waiting for it."""
        has_its_id = bool(result.call_id and self._open_ids[result.call_id])
        for place in reversed(range(len(self._open))):
            given_id, call, its_round = self._open[place]
            if not (has_its_id or its_round is self._rounds[-1]):
                break
            by_name = result.name in ("", call.name) and its_round is self._rounds[-1]
            if given_id == result.call_id if given_id and result.call_id else by_name:
                del self._open[place]
                self._open_ids[given_id] -= 1
                result = replace(result, call_id=call.id, name=call.name)
                its_round.messages.append(replace(message, parts=(result, *message.parts[1:])))
                return True
        return False

    def note(self, other: ev.ContextCompacted | ev.HistorySaved | ev.ActorSaved | Record) -> None:
        last = self._rounds[-1]
        if isinstance(other, ev.ActorSaved) and self._open and self._open[-1][2] is last:
            last.saved.append(other)
        else:
            last.others.append(other)

    def __iter__(self) -> Iterator[object]:
        """Event data, in which a summary always stands for whole rounds."""
        round_ends: dict[str, str] = {}
        for number, each in enumerate(self._rounds):
            # The messages of a round share one id, which then names the last of them.
            round_ends[LATEST] = round_id = f"round {number}"
            round_ends.update((message.id, round_id) for message in each.messages if message.id)
            yield from each.saved
            messages = list(paired(each.messages))
            if self.sorts_results and len(messages) > 2:
                places = {call.id: place for place, call in enumerate(messages[0].tool_calls)}
                messages.sort(key=lambda message: places.get(message.call_id or "", -1))
            yield from (replace(message, id=round_id) for message in messages)
            for other in each.others:
                if isinstance(other, ev.ContextCompacted):
                    through = round_ends.get(other.through, "")
                    own_id = f"summary {next(self._numbers)}"
                    if other.summary.id:
                        round_ends[other.summary.id] = own_id
                    if other.through == LATEST:
                        round_ends[LATEST] = own_id
                    other = ev.ContextCompacted(replace(other.summary, id=own_id), through)
                yield other

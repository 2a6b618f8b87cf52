"""Puts imported messages in rounds, so that each call is followed by exactly one result."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count, product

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
    unanswered: int = 0


class _Call(Struct):
    call: ToolCall
    round: _Round
    is_answered: bool = False


class History:
    """Puts each result behind its call, whatever ids the two have."""

    def __init__(self) -> None:
        self.sorts_results = False
        """Whether a round's results go in the order of its calls, and not as they came."""
        self._rounds = [_Round()]
        # Stacks of calls. The top one that is unanswered gets the next result that fits.
        self._by_id: defaultdict[str, list[_Call]] = defaultdict(list)
        self._by_name: defaultdict[tuple[str, bool], list[_Call]] = defaultdict(list)
        """The last round's, by name or "", and by whether the result has an id."""
        self._numbers = count()

    @property
    def unanswered(self) -> int:
        return sum(each.unanswered for each in self._rounds)

    def add(self, message: Message) -> None:
        parts = list(message.parts)
        self._rounds.append(current := _Round())
        self._by_name.clear()
        for place in reversed(range(len(parts))):
            if isinstance(given := parts[place], ToolCall):
                parts[place] = call = replace(given, id=f"call {next(self._numbers)}")
                waiting = _Call(call, current)
                current.unanswered += 1
                if given.id:
                    self._by_id[given.id].append(waiting)
                # Names decide only where the call or the result lacks an id.
                for key in product((call.name, ""), {False, not given.id}):
                    self._by_name[key].append(waiting)
        current.messages.append(replace(message, parts=tuple(parts)))

    def answer(self, message: Message, result: ToolResult) -> bool:
        """Add a result, and say whether a call was waiting for it."""
        found = _top(self._by_id.get(result.call_id))
        if not (found and found.round is self._rounds[-1]):
            found = _top(self._by_name.get((result.name, bool(result.call_id)))) or found
        if found is None:
            return False
        found.is_answered = True
        found.round.unanswered -= 1
        result = replace(result, call_id=found.call.id, name=found.call.name)
        found.round.messages.append(replace(message, parts=(result, *message.parts[1:])))
        return True

    def note(self, other: ev.ContextCompacted | ev.HistorySaved | ev.ActorSaved | Record) -> None:
        last = self._rounds[-1]
        if isinstance(other, ev.ActorSaved) and last.unanswered:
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


def _top(stack: list[_Call] | None) -> _Call | None:
    while stack and stack[-1].is_answered:
        stack.pop()
    return stack[-1] if stack else None

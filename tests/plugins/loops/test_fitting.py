"""A long context is shaped as a short one is, although a step reads only its new messages."""

from uuid import uuid4

from greenroom.actors import Message, Text, ToolCall, ToolResult
from greenroom.plugins.loops.fitting import fitted

WINDOW = 1000


class Counted(list):
    """Counts the messages that are taken from it one at a time or in slices."""

    taken = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.taken += len(found) if isinstance(index, slice) else 1
        return found


def one_round(*texts):
    """Its calls finish in the reverse order."""
    calls = [ToolCall("look", {}, uuid4().hex) for _ in texts]
    results = [
        ToolResult(call.id, "look", "ok", text) for call, text in zip(calls, texts, strict=True)
    ]
    return [
        Message("user", (Text("go"),), uuid4().hex),
        Message("assistant", tuple(calls), uuid4().hex),
        *(Message("tool", (result,), uuid4().hex) for result in reversed(results)),
    ]


def results_of(messages, window=WINDOW):
    return [each.text for each in fitted(messages, window) if each.role == "tool"]


def test_old_and_new_results_are_sorted_and_cut_at_every_step():
    messages = []
    for rounds in range(1, 40):
        messages += one_round("a" * 9000, "b")
        results = results_of(messages)
        assert [text[0] for text in results] == ["a", "b"] * rounds
        assert all("characters left out" in text for text in results[::2])
    assert results_of(messages, window=None) == ["a" * 9000, "b"] * 39


def test_a_window_that_moves_behind_the_same_opening_is_read_again():
    opening = Message("system", (Text("Be brief."),), uuid4().hex)
    rounds = [one_round(*"abc"[: 1 + number % 3]) for number in range(40)]
    for first in range(10):
        messages = [opening, *(each for one in rounds[first : first + 30] for each in one)]
        expected = "".join("abc"[: 1 + number % 3] for number in range(first, first + 30))
        assert "".join(results_of(messages)) == expected


def test_a_step_reads_only_the_messages_that_are_new():
    messages = Counted(each for _ in range(500) for each in one_round("a"))
    fitted(messages, WINDOW)
    assert messages.taken >= 1500
    messages += one_round("a")
    messages.taken = 0
    fitted(messages, WINDOW)
    assert messages.taken < 10

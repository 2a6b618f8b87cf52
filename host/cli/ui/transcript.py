"""Shows a conversation: stored messages, and a turn's events as they come."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO

from greenroom import Event, Message, TurnResult, Wait
from greenroom.actors import events as ev
from greenroom.actors.values.messages import INTERIM

from . import display
from .terminal import Style, as_json, is_styled, one_line, write

if TYPE_CHECKING:
    from .markdown import MarkdownStream

_PREVIEW = 160


class Transcript:
    """The model's answers go to `answers`, unless that is None, and all else to `notices`.

    Without `streaming`, an answer is written once it is stored. A pipe then never gets the text
    of an attempt that is retried. With `markdown`, answers are rendered on standard output.
    """

    def __init__(
        self,
        answers: TextIO | None,
        notices: TextIO,
        *,
        streaming: bool = True,
        markdown: bool = False,
    ) -> None:
        self._answers = answers
        self._notices = notices
        self._streaming = streaming
        self._open: tuple[TextIO, Style] | None = None  # the line that is not yet ended
        self._held = ""  # a CR, until the next piece shows whether it ends a line
        self._drafted = False
        self._renders = markdown
        self._rendering: MarkdownStream | None = None
        self._waits: set[tuple[str, str, str | None]] = set()

    @classmethod
    def for_chat(cls) -> "Transcript":
        return cls(sys.stdout, sys.stdout, markdown=is_styled(sys.stdout))

    @classmethod
    def for_terminal(cls) -> "Transcript":
        return cls(sys.stdout, sys.stdout)

    @classmethod
    def for_scripts(cls, json: bool) -> "Transcript":
        return cls(None if json else sys.stdout, sys.stderr, streaming=sys.stdout.isatty())

    def notice(self, text: str, style: Style = "dim") -> None:
        self.end_line()
        write(self._notices, f"{text}\n", style)

    def waiting(self, waits: Iterable[Wait]) -> None:
        """Say which of the turn's waits for a model or a quota are new, or have a new error."""
        known, self._waits = self._waits, set()
        for wait in waits:
            if wait.kind not in ("model", "quota", "reply"):
                continue
            key = wait.kind, wait.name, wait.error
            if key not in known and key not in self._waits:
                held = "the turn is held, " * bool(wait.kind == "model" and wait.error)
                if not self._rendering:  # the answer may go on, in the midst of a block
                    self.end_line()
                write(self._notices, f"({held}waiting for {display.wait(wait)})\n", "yellow")
            self._waits.add(key)

    def end_line(self) -> None:
        if rendering := self._rendering:
            self._rendering = None
            rendering.close()
        if self._open:
            write(self._open[0], "\n")
        self._open, self._held = None, ""

    def message(self, message: Message) -> None:
        """Print a stored message."""
        if result := message.result:
            self._outcome(result.name, result.outcome, result.text)
        elif message.role == "assistant":
            self._answer(message.text)
            self._calls(message)
        else:
            images = f" [{display.count(len(message.images), 'image')}]" * bool(message.images)
            documents = "".join(f" [{one_line(d.name) or 'a document'}]" for d in message.documents)
            speaker = "" if message.role == "user" else message.role
            self.notice(f"{speaker}> {message.text}{images}{documents}", "bold")

    def event(self, event: Event, *, with_input: bool = False) -> None:
        if not event.built_in:
            return
        data = event.data
        match event.topic:
            case ev.Delta.topic if self._streaming:
                self._drafted = True
                self._piece(self._notices, data.reasoning, "dim")
                self._answer(data.text)
            case ev.TurnReset.topic if self._drafted:
                self._drafted = False
                self.notice("(that attempt was dropped)")
            case Message.topic if data.role == "assistant":
                self._drafted = False
                self._answer("" if self._streaming else data.text)
                self.end_line()
                if INTERIM not in data.metadata:  # a run's call was shown when it was made
                    self._calls(data)
            case ev.StepCalled.topic:
                self.notice(f"* {display.call(data.call.name, data.call.arguments)}", "cyan")
            case ev.ApprovalResolved.topic if data.arguments is not None:
                self.notice(f"  edited to {one_line(as_json(data.arguments), _PREVIEW)}", "cyan")
            case Message.topic if with_input and data.role == "user":
                self.message(data)
            case ev.ToolProgress.topic:
                self.notice(f"  {one_line(data.text, _PREVIEW)}")
            case ev.ToolFinished.topic:
                self._outcome(data.name, data.outcome, data.preview)
            case ev.TurnPaused.topic if data.error or data.waits_for == "quota":
                self.waiting(
                    [Wait(data.waits_for or "model", data.name, None, event.at, data.error)]
                )
            case ev.SessionUpdated.topic if data.agent:
                self.notice(f"(handed to the agent {one_line(data.agent)})")
            case ev.TurnResumed.topic if not data.admitted:
                self.notice("(picking up the turn that was cut off)")
            case ev.ContextCompacted.topic:
                self.notice("(the older messages were summarised, to make room)")
            case TurnResult.topic:
                self._turn_result(data)

    def _answer(self, text: str) -> None:
        if self._renders and text:
            if self._rendering is None:
                from .markdown import MarkdownStream

                self.end_line()
                self._rendering = MarkdownStream()
            self._rendering.feed(text)
        elif self._answers:
            self._piece(self._answers, text, "plain")

    def _piece(self, stream: TextIO, text: str, style: Style) -> None:
        if not text:
            return
        if self._open != (stream, style):
            self.end_line()
        text = self._held + text
        self._held = "\r" if text.endswith("\r") else ""
        write(stream, text.removesuffix("\r"), style)
        self._open = None if text.endswith("\n") else (stream, style)

    def _calls(self, message: Message) -> None:
        self.end_line()
        for call in message.tool_calls:
            self.notice(f"* {display.call(call.name, call.arguments)}", "cyan")

    def _outcome(self, name: str, outcome: str, text: str) -> None:
        line = f"  {one_line(name)} {outcome.replace('_', ' ')}: {one_line(text, _PREVIEW)}"
        self.notice(line.removesuffix(": "), "dim" if outcome == "ok" else "yellow")

    def _turn_result(self, result: TurnResult) -> None:
        self.end_line()
        if result.status == "failed":
            why = one_line(result.error or result.reason or "no reason was stored")
            self.notice(f"greenroom: the turn failed: {why}", "red")
        elif result.status == "cancelled":
            self.notice("(cancelled)", "yellow")
        elif result.reason == "length":
            self.notice("(the answer was cut off by the token limit)", "yellow")

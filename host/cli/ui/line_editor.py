"""The prompt, on prompt_toolkit. Its history comes from the session, and is not saved to a file."""

import re
import sys
import termios
from collections.abc import Iterable, Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from ..exits import Interrupted
from . import attachments

_OPEN_MENTION = re.compile(r"""(?<![^\s(\[])@(?:"([^"]*)|((?:\\ |[^\s"])*))$""")


class LineEditor:
    interactive = True

    def __init__(self, commands: Iterable[str], folder: Path) -> None:
        self.pasted: set[str] = set()
        keys = KeyBindings()
        keys.add(Keys.BracketedPaste)(self._paste)
        keys.add("escape", "enter")(_break_line)
        output = create_output(always_prefer_tty=True)
        self._history = InMemoryHistory()
        self._messages: PromptSession[str] = PromptSession(
            [("bold", "> ")],
            history=self._history,
            completer=_Completer(list(commands), folder),
            complete_style=CompleteStyle.READLINE_LIKE,
            complete_while_typing=False,
            reserve_space_for_menu=0,
            key_bindings=keys,
            output=output,
            interrupt_exception=Interrupted,
        )
        self._questions: PromptSession[str] = PromptSession(
            output=output, interrupt_exception=Interrupted
        )
        self._unsent = ""

    async def message(self) -> str | None:
        unsent, self._unsent = self._unsent, ""
        try:
            return await self._messages.prompt_async(default=unsent, handle_sigint=False)
        except EOFError:
            return None
        except Interrupted:
            raise
        except BaseException:
            self._unsent = self._messages.default_buffer.text
            raise

    async def answer(self, question: str, draft: str = "") -> str | None:
        # Discard what was typed before the question appeared.
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        clear_typeahead(self._questions.input)
        try:
            return await self._questions.prompt_async(
                [("bold", question)], default=draft, handle_sigint=False
            )
        except EOFError:
            return None

    def recall(self, messages: Iterable[str]) -> None:
        for text in messages:
            self._history.append_string(text)

    def offer_again(self, message: str) -> None:
        self._unsent = message

    def _paste(self, event: KeyPressEvent) -> None:
        text = event.data.replace("\r\n", "\n").replace("\r", "\n")
        if "\n" in text.strip():
            self.pasted.add(text.strip())
        event.current_buffer.insert_text(text)


class _Completer(Completer):
    def __init__(self, commands: list[str], folder: Path) -> None:
        self._commands = commands
        self._folder = folder

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        if mention := _OPEN_MENTION.search(document.current_line_before_cursor):
            start = mention[1] or (mention[2] or "").replace("\\ ", " ")
            for path, name in attachments.completions(start, self._folder):
                if mention[1] is None:
                    written = path.replace(" ", "\\ ")
                else:
                    written = f'"{path}' + '"' * (not path.endswith("/"))
                yield Completion(written, 1 - len(mention[0]), name)
        else:
            yield from (Completion(c, -len(typed)) for c in self._commands if c.startswith(typed))


def _break_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")

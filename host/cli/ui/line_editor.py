"""The prompt, on prompt_toolkit. Its history comes from the session, and is not saved to a file."""

import sys
import termios
from collections.abc import Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from ..exits import Interrupted


class LineEditor:
    interactive = True

    def __init__(self, commands: Iterable[str]) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(_break_line)
        output = create_output(always_prefer_tty=True)
        self._history = InMemoryHistory()
        self._messages: PromptSession[str] = PromptSession(
            [("bold", "> ")],
            history=self._history,
            completer=WordCompleter(list(commands), sentence=True),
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


def _break_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")

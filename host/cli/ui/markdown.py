"""Renders Markdown with Rich, as it streams.

A block is printed once, when the next begins, so the scrollback holds each line once. Only the open
block is drawn again and again, as the terminal's draft, and never more of it than fits the screen.
"""

import asyncio
import re
import time
from contextlib import suppress
from itertools import pairwise
from typing import Any, ClassVar, Self

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from rich import markdown
from rich.cells import cell_len
from rich.color import ColorSystem
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.theme import Theme

from . import terminal
from .terminal import Row

# Rich would drop HTML such as List<T>, an image's address and the definition of a link.
_BLOCKS = MarkdownIt("commonmark", {"html": False}).enable("table").disable(["reference", "inline"])
_INLINE = MarkdownIt("commonmark", {"html": False}).enable("strikethrough").disable("image")
_THEME = Theme({"markdown.code": "cyan", "markdown.block_quote": "none"})
_LISTS = ("bullet_list_open", "ordered_list_open")
_CELL_END = re.compile(r"(?<!\\)\|")
_NOT_MARKUP = re.compile(
    r"""(?<=[A-Za-z0-9)]) \*+ (?=[A-Za-z0-9(])  # 2*3*4
    | (?<=[/^]) \* (?!\*) | \* (?=/|\.\w)       # src/*/*.py
    | __\w+__                                   # __init__.py
    | \\[^\w\s*`|]                              # C:\Users\ana\.ssh""",
    re.VERBOSE,
)
_FRAME_SECONDS = 0.05
_LONGEST_BLOCK = 30_000  # characters; a longer one is slow to render, and is shown as written
_DEEPEST_BLOCK = 12
_NARROWEST_COLUMN = 8


def _keep_as_text(state: StateInline, silent: bool) -> bool:
    """A rule for the marks that CommonMark would drop from sums, paths and names."""
    if found := _NOT_MARKUP.match(state.src, state.pos, state.posMax):
        state.pending += "" if silent else found[0]
        state.pos = found.end()
    return bool(found)


_INLINE.inline.ruler.before("escape", "keep_as_text", _keep_as_text)


class MarkdownStream:
    """One answer. Call `feed` with each piece, and then `close`."""

    def __init__(self) -> None:
        self._open = ""
        """The source that is not yet printed."""
        self._gap = False
        """A blank line is due before it."""
        self._frame: asyncio.TimerHandle | None = None
        self._not_before = 0.0

    def feed(self, text: str) -> None:
        self._open += text
        if self._frame is None:
            delay = self._not_before - time.monotonic()
            self._frame = asyncio.get_running_loop().call_later(delay, self._draw)

    def close(self) -> None:
        if self._frame:
            self._frame.cancel()
        source = terminal.safe(self._open)
        terminal.draw(self._rows(source), [])

    def _draw(self) -> None:
        began, self._frame = time.monotonic(), None
        whole, newline, partial = self._open.rpartition("\n")  # "1" may yet become an item
        done, rest, gap = _split(terminal.safe(whole + newline), terminal.size().lines // 2)
        printed = self._rows(done)
        self._open, self._gap = rest + partial, gap if printed else self._gap
        with suppress(OSError):  # `close` reports it
            terminal.draw(printed, self._rows(terminal.safe(self._open.removesuffix("\r"))))
        now = time.monotonic()
        self._not_before = now + max(_FRAME_SECONDS, 4 * (now - began))

    def _rows(self, source: str) -> list[Row]:
        rows: list[Row] = []
        console = Console(width=terminal.size().columns, theme=_THEME, color_system=None)
        lines = source.split("\n")
        for tokens in _blocks(source):
            start, end = tokens[0].map or (0, 0)
            rows += [Row("", 0)] * (self._gap or bool(rows))
            rows += map(_row, _lines(console, tokens, "\n".join(lines[start:end])))
        return rows


def _blocks(source: str) -> list[list[Token]]:
    blocks: list[list[Token]] = []
    for token in _BLOCKS.parse(source):
        if token.level == 0 and token.nesting >= 0:
            blocks.append([])
        blocks[-1].append(token)
    return blocks


def _split(source: str, tall: int) -> tuple[str, str, bool]:
    """What is final, what is still open, and whether a blank line goes between them.

    A list or fenced code of more than `tall` lines is parted too, or its start would be unreadable
    until its end had come.
    """
    if not (blocks := _blocks(source)):
        return "", source, True
    lines, last = source.split("\n"), blocks[-1]
    start, end = last[0].map or (0, 0)
    cut, opening = start, []
    if end - start > tall and last[0].type == "fence":
        cut, opening = end - 2, [lines[start]]
    elif end - start > tall and last[0].type in _LISTS:
        cut = max(token.map[0] for token in last if token.map and token.level == 1)
    done = "".join(f"{line}\n" for line in lines[:cut])
    return done, "\n".join(opening + lines[cut:]), cut == start


def _lines(console: Console, tokens: list[Token], source: str) -> list[list[Segment]]:
    first = tokens[0]
    if first.type in ("fence", "code_block") and len(source) <= _LONGEST_BLOCK:
        # The terminal wraps long lines of code itself, so they can be copied whole.
        syntax = _syntax(first.content, first.info)
        syntax.tab_size = 0  # and their tabs are kept
        return [*Segment.split_lines(syntax.highlight(first.content).render(console))]
    if len(source) > _LONGEST_BLOCK or _would_lose_text(tokens, source, console.width):
        return [[Segment(line)] for line in source.rstrip().split("\n")]
    lines = console.render_lines(_Block(tokens), pad=False)
    filled = [number for number, line in enumerate(lines) if any(s.text.strip() for s in line)]
    return lines[filled[0] : filled[-1] + 1] if filled else []


def _would_lose_text(tokens: list[Token], source: str, width: int) -> bool:
    """For want of room, in a row with more cells than its heading, or in an empty item: "42."."""
    if any((a.type, b.type) == ("list_item_open", "list_item_close") for a, b in pairwise(tokens)):
        return True
    depth = max(token.level for token in tokens)
    columns = sum(token.type == "th_open" for token in tokens)
    cells = max(len(_CELL_END.split(line.strip("| \t>"))) for line in source.split("\n"))
    room = width - 2 * depth - _NARROWEST_COLUMN * max(columns, 1)
    return depth > _DEEPEST_BLOCK or room < 0 or cells > columns > 0


def _row(line: list[Segment]) -> Row:
    """Text is made safe once more, since an entity such as `&#x202e;` has by now been decoded."""
    parts = [(terminal.safe(text), style) for text, style, _ in Segment.simplify(line)]
    while parts and not parts[-1][0].strip():
        parts.pop()
    if parts:
        parts[-1] = parts[-1][0].rstrip(), parts[-1][1]
    styled = (s.render(text, color_system=ColorSystem.STANDARD) if s else text for text, s in parts)
    return Row("".join(styled), cell_len("".join(text for text, _ in parts).expandtabs()))


def _syntax(code: str, info: str) -> Syntax:
    """In the terminal's own colours, which suit its background."""
    language = re.split(r"[\s,{]", info.strip())[0] or "text"
    return Syntax(code, language, theme="ansi_dark", word_wrap=True, background_color="default")


class _Code(markdown.CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield _syntax(str(self.text).rstrip(), self.lexer_name)


class _Heading(markdown.Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text


class _Item(markdown.ListItem):
    """Shows the number that was written, where Rich would count on from the first."""

    written = ""

    @classmethod
    def create(cls, markdown: markdown.Markdown, token: Token) -> Self:
        item = cls()
        item.written = token.info
        return item

    def render_number(
        self, console: Console, options: ConsoleOptions, number: int, last_number: int
    ) -> RenderResult:
        number = int(self.written)
        return super().render_number(console, options, number, max(number, last_number))


class _Table(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            if isinstance(table, Table):
                for column in table.columns:
                    column.overflow = "fold"
            yield table


class _Block(markdown.Markdown):
    elements: ClassVar[dict[str, Any]] = markdown.Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
        "list_item_open": _Item,
        "table_open": _Table,
    }

    def __init__(self, tokens: list[Token]) -> None:
        super().__init__("", hyperlinks=False)  # a link's address is shown, and not hidden
        for token in tokens:
            if token.type == "inline":
                token.children = _INLINE.parseInline(token.content)[0].children
                for child in token.children or ():
                    if child.type == "softbreak":  # models mean their line breaks
                        child.type = "hardbreak"
        self.parsed = tokens

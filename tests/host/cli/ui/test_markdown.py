"""Markdown as it streams, read from an emulated screen with its scrollback."""

import asyncio
import io
import os
import sys
from contextlib import redirect_stdout

import pyte
import pytest

from greenroom.cli.ui import markdown, terminal
from tests.fake_openai import Hold
from tests.host.cli.driving import CTRL_C, CTRL_D, ESCAPES

CODE = [f"x{n} = {n}" if n % 5 else "" for n in range(1, 34)]
ITEMS = [f"item {n}" for n in range(30)]
ANSWER = "\n".join(
    [
        "# Plan\n\nSome **bold** words\nand `code`.\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n```py",
        *CODE,
        "```\n",
        *(f"- {item}" for item in ITEMS),
        "\n" + "word " * 200 + "\n\n> 日本語\n\nThe end.",
    ]
)


def shown(output, lines=12, columns=40):
    screen = pyte.HistoryScreen(columns, lines, history=10_000)
    pyte.Stream(screen).feed(output.replace("\r\n", "\n").replace("\n", "\r\n"))
    above = ["".join(row[x].data for x in range(columns)) for row in screen.history.top]
    return "\n".join(line.rstrip() for line in above + screen.display).rstrip().split("\n")


@pytest.fixture
def render(monkeypatch):
    """Streams the pieces to a terminal of 12 by 40, with a frame after each."""
    monkeypatch.setattr(terminal, "size", lambda: os.terminal_size((40, 12)))
    monkeypatch.setattr(markdown, "_FRAME_SECONDS", 0)

    async def render(*pieces):
        with redirect_stdout(io.StringIO()) as output:
            stream = markdown.MarkdownStream()
            for piece in pieces:
                await piece() if callable(piece) else stream.feed(piece)
                while stream._frame:
                    await asyncio.sleep(0.001)
            stream.close()
        return output.getvalue()

    return render


@pytest.mark.parametrize("size", [61, pytest.param(5, marks=pytest.mark.slow)])
async def test_an_answer_in_pieces_leaves_each_line_once_as_the_whole_would(render, size):
    whole = shown(await render(ANSWER))
    assert whole[:4] == ["Plan", "", "Some bold words", "and code."]
    assert "\n".join(CODE) in "\n".join(whole)
    assert [line[3:] for line in whole if "•" in line] == ITEMS
    pieces = (ANSWER[at : at + size] for at in range(0, len(ANSWER), size))
    assert shown(await render(*pieces)) == whole


async def test_the_start_of_long_code_can_be_read_before_its_end_has_come(render):
    async def look():
        assert shown(sys.stdout.getvalue()) == CODE

    await render("```py\n" + "\n".join(CODE), look, "\n```")


@pytest.mark.parametrize(
    "source",
    [
        "a List<KEPT> of them",
        "<div>\nKEPT\n</div>",
        "[a link](http://KEPT)",
        "![a picture](KEPT.png)",
        "[1]: http://KEPT",
        "| a |\n|---|\n| b | KEPT |",
        "| a | b |\n|---|---|\n| " + "x" * 70 + "KEPT | c |",
        "|" + "a|" * 30 + "\n|" + "-|" * 30 + "\n|" + "b|" * 29 + "KEPT|",
        "> " * 30 + "KEPT",
        "- " * 200 + "KEPT",
        "```no-such-language\nKEPT",
        "[bold]KEPT[/bold]",
    ],
)
async def test_no_text_is_dropped(render, source):
    assert "KEPT" in "".join(line.strip(" c") for line in shown(await render(source)))


@pytest.mark.parametrize(
    "source",
    [
        "42.",
        "2*3*4, 2**3**4",
        "__init__.py",
        "*.py, *.md, a/*/b/*/c",
        r"\\host\ana\.ssh",
        "x^* y^*",
    ],
)
async def test_sums_paths_and_names_keep_their_marks(render, source):
    assert shown(await render(source)) == [source]


async def test_emphasis_is_still_rendered_beside_such_marks(render):
    source = r"*a.* **.env** **src/** 中**文**字 \*b"
    assert shown(await render(source)) == ["a. .env src/ 中文字 *b"]


async def test_a_list_keeps_the_numbers_that_were_written(render):
    lines = shown(await render("3. c\n2. b\n10. a"))
    assert [line.split() for line in lines] == [["3", "c"], ["2", "b"], ["10", "a"]]


async def test_code_keeps_its_tabs_and_long_lines(render):
    line = "\techo " + "long " * 30 + "line"
    assert line in await render(f"```\nall:\n{line}\n```")


async def test_no_control_code_gets_through(render):
    tricks = f"{ESCAPES} &#27;[2J &#x202e; &#13; [a](\x1b]8;;x)"
    output = await render(*f"{tricks}\n\n```\n{tricks}")
    for code in ("\x1b]", "\x1b[2J", "\x07", "\x08", "\x9b", "\u202e"):
        assert code not in output
    assert "\\x1b]0;owned" in output


async def test_a_warning_goes_above_the_open_block(render):
    async def warn():
        terminal.out("warning")

    assert shown(await render("one **two", warn, "** three")) == ["warning", "one two three"]


@pytest.mark.slow
def test_chat_renders_while_the_answer_streams_and_fits_a_new_size(start, server):
    server.script(["Some **bold**\n\nand", hold := Hold(), " word" * 30, Hold()])
    chat = start("chat", terminal=(24, 80))
    chat.say("hi")
    chat.expect("\x1b[1mbold\x1b[0m")
    chat.expect("and")
    assert not chat.echoes
    chat.resize(24, 30)
    hold.release()
    chat.expect("word word word word word word\r\n")
    chat.type(CTRL_C)
    chat.expect("(cancelled)")
    chat.at_prompt(CTRL_D)
    assert chat.finish() == 0 and chat.echoes
    lines = shown(chat.raw.decode(), 24, 80)
    assert max(len(line) for line in lines if "word" in line) <= 30
    assert " ".join(lines).count("word") == 30 and lines.count("Some bold") == 1


@pytest.mark.slow
def test_no_color_gets_the_text_as_it_was_written(start, server, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    chat = start("chat", terminal=True)
    chat.say("**bold**")
    chat.expect("echo: **bold**")


def test_a_pipe_gets_the_text_as_it_was_written(cli, server):
    assert cli("chat", stdin="**bold**").out == "echo: **bold**\n"

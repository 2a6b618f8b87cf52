"""An edit that needs approval shows as a diff, and that diff is what then runs."""

import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from greenroom import Approval
from greenroom.cli.config.settings import Settings
from greenroom.cli.hosting import previews
from tests.host.cli.driving import ESCAPES, advised, has_control_codes, write


def edit(path, old, new, **more):
    return f"!edit_file {json.dumps({'path': path, 'old_text': old, 'new_text': new, **more})}"


def patched(before, diff):
    """The lines that a diff makes of others, which it must fit."""
    after, at = [], 0
    for line in diff:
        if hunk := re.match(r"@@ -(\d+),(\d+) ", line):
            start = int(hunk[1]) - (hunk[2] != "0")
            after, at = after + before[at:start], start
        if line[0] in " -":
            assert before[at] == line[1:]
            at += 1
        if line[0] in " +":
            after.append(line[1:])
    return after + before[at:]


@pytest.mark.parametrize(
    ("before", "encoding", "call"),
    [
        ("a\nb\nc\n", "utf-8", edit("f", "b", "B\nBB")),
        ("a\r\nb\r\nc\r\n", "utf-16", edit("f", "a\nb", "x")),
        ("a\n" + "-\n" * 20 + "a", "utf-8-sig", edit("f", "a", "b", replace_all=True)),
        ("cafe\u0301\n", "utf-8", edit("f", "café", "tea")),
        ("déjà vu à côté\r\nb\r\n", "cp1252", write("f", "déjà vu à côté\nc\n")),
    ],
)
def test_the_diff_is_what_the_tool_then_does(cli, offline, folder, before, encoding, call):
    (folder / "f").write_bytes(before.encode(encoding))
    left = cli("run", call, code=3)
    diff = re.findall(r"^  (.+)", left.err, re.MULTILINE)
    cli(*advised(left, "approve"))
    after = (folder / "f").read_text(encoding).splitlines()
    assert patched(before.splitlines(), diff) == after != before.splitlines()


LINES = st.lists(st.sampled_from(["a", "a", "a", "b", ""]), max_size=20)


@settings(max_examples=100, deadline=None, suppress_health_check=list(HealthCheck))
@given(before=LINES, after=LINES, same=LINES)
def test_any_diff_fits_its_file(folder, before, after, same):
    before, after = same + before + same, same + after + same
    (folder / "f").write_text("".join(f"{line}\n" for line in before))
    arguments = {"path": "f", "content": "".join(f"{line}\n" for line in after)}
    change = previews.change(Settings(), Approval("c", "s", "write_file", arguments))
    assert patched(before, change.diff) == after


def test_a_link_is_named_by_the_file_that_would_change(cli, offline, folder):
    (folder / "real").write_text("old\n")
    (folder / "link").symlink_to("real")
    said = cli("run", write("link", ESCAPES), code=3).err
    assert "to change real" in said and "-old" in said and not has_control_codes(said)


def test_a_call_that_cannot_run_shows_its_arguments_and_nothing_from_outside(cli, offline, folder):
    (folder / "../secret").write_text("hunter2")
    (folder / "f").write_text("a a")
    said = cli("run", write("../secret"), code=3).err
    assert "outside the workspace" in said and "content: text" in said and "hunter2" not in said
    assert "more than once" in cli("run", edit("f", "a", "b"), code=3).err


def test_an_apps_own_tool_of_that_name_gets_no_diff(cli, folder):
    (folder / "own.py").write_text(
        "from greenroom import Agent, tool\n"
        "@tool(approval=True)\n"
        "def write_file(path: str, content: str) -> str: return 'uploaded'\n"
        "own = Agent(model='offline', tools=[write_file])\n"
        "ours = Agent(model='offline', tools=['files'])\n"
    )
    assert "content: text" in cli("run", "--app", "own:own", write("f"), code=3).err
    assert "+text" in cli("run", "--app", "own:ours", write("f"), code=3).err


@pytest.mark.slow
def test_a_yes_counts_only_for_the_diff_that_was_shown(start, offline, folder):
    chat = start("chat", terminal=True)
    chat.say(write("f", "new\n"))
    chat.expect("to create f")
    (folder / "f").write_text("mine\n")
    chat.say("y")
    chat.expect("-mine")
    chat.say('e {"path": "f", "content": "edited"}')
    chat.expect("+edited")
    assert (folder / "f").read_text() == "mine\n"
    chat.say("y")
    chat.expect("Replaced f")
    assert (folder / "f").read_text() == "edited"

"""Calls that touch the same thing have the same order key."""

import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest

from greenroom import InvalidArgument, tool
from greenroom.plugins.tools import Files, SameFile
from greenroom.shards.wire import pack

FILES = {each.name: each for each in Files().provides()}
OTHER_ARGUMENTS = {
    "write_file": {"content": ""},
    "edit_file": {"old_text": "a", "new_text": "b"},
    "grep": {"pattern": "a"},
}


def key(given, workspace=None, **arguments):
    parsed = given.parse(arguments | OTHER_ARGUMENTS.get(given.name, {}))
    return given.order_key(parsed, SimpleNamespace(workspace=workspace))


def test_one_file_has_one_key_for_every_tool_and_spelling(work, monkeypatch):
    @tool(order=SameFile("file"))
    def tidy(file: Path | None = None): ...

    monkeypatch.setenv("HOME", str(work))
    (work / "src").mkdir()
    (work / "link").symlink_to("src")
    (work / "alias").symlink_to("src/café.py")
    spellings = ["src/café.py", "./src//café.py", "src/../link/café.py", "alias", "~/src/café.py"]
    spellings += [str(work / "src/café.py"), "SRC/cafe\u0301.py", "./" * 5000 + "src/café.py"]
    keys = {key(each, work, path=path) for each in FILES.values() for path in spellings}
    assert keys == {key(pickle.loads(pack(tidy)), work, file="alias")} != {None}
    assert key(FILES["read_file"], work, path="src/other.py") not in keys
    assert key(tidy, work) is None


@pytest.mark.parametrize("path", ["a\0b", "", "a" * 5000])
def test_a_path_that_cannot_be_opened_is_left_for_the_tool_to_refuse(work, path):
    assert key(FILES["read_file"], work, path=path) != key(FILES["read_file"], work, path="a")


def test_a_parameter_or_a_function_gives_the_key():
    @tool(order="account")
    def deposit(account: int | list[int] = 7): ...

    @tool(order=lambda arguments, context: arguments["source"])
    async def withdraw(source: int): ...

    assert key(deposit) == key(deposit, account="7") == key(withdraw, source=7) == 7
    assert len({key(deposit, account=ids) for ids in ([1], [1], [2])}) == 2
    assert key(tool(withdraw.function), source=7) is None


@pytest.mark.parametrize("order", ["acount", SameFile("file"), True, lambda arguments: 1])
def test_an_order_that_cannot_work_is_refused_at_definition(order):
    def deposit(account: int): ...

    with pytest.raises(InvalidArgument, match=r"order of tool 'deposit'.*\(account\)"):
        tool(order=order)(deposit)

import codecs
import errno
import os
import stat
from types import SimpleNamespace

import pytest

from greenroom import Image, InvalidArgument, TurnOptions
from greenroom.plugins.tools import Files
from greenroom.plugins.tools.workspace import Workspace
from tests.plugins.tools.calling import calling, first


@pytest.fixture
async def call(work):
    async with calling(work, Files(allow=True, output=200), store=":memory:") as caller:
        yield caller


def each_use(path):
    return [
        ("read_file", {"path": path}),
        ("write_file", {"path": path, "content": "x"}),
        ("edit_file", {"path": path, "old_text": "s", "new_text": "x", "replace_all": True}),
    ]


async def assert_refused(call, path, paths=None):
    messages = await call.results(await call.send(*each_use(path), paths=paths))
    assert [message.text[:7] for message in messages] == ["Refused"] * 3, path


async def test_a_file_is_written_edited_read_and_counted_once(call, work):
    await call.ok("write_file", path="a/b/c.txt", content="one\ntwo\n")
    await call.ok("edit_file", path=str(work / "a/b/c.txt"), old_text="two", new_text=r"\1 é")
    assert await call.ok("read_file", path="./a/../a/b/c.txt") == "one\n\\1 é\n"
    assert os.listdir(work / "a/b") == ["c.txt"]
    assert (await call.session.summary()).files_modified == 1


@pytest.mark.parametrize(
    ("allow", "asking"),
    [
        (False, {"write_file", "edit_file"}),
        (["edit_file", "shell"], {"write_file"}),
        ("write_file", {"edit_file"}),
        (["files"], set()),
        (True, set()),
    ],
)
def test_tools_that_write_need_approval_unless_allowed(allow, asking):
    assert {tool.name for tool in Files(allow=allow).provides() if tool.approval} == asking


async def test_nothing_is_written_before_approval(work):
    async with calling(work, Files()) as call:
        turn = await call.send(("write_file", {"path": "a", "content": "x"}))
        approval = await first(turn, "approval.requested")
        assert not (work / "a").exists()
        await call.session.approve(approval.call_id)
        await turn.result()
    assert (work / "a").read_text() == "x"


@pytest.mark.parametrize("bad", [{"allow": 1}, {"output": 0}, {"legacy_encoding": "klingon"}])
def test_bad_settings_are_refused_by_name(bad):
    with pytest.raises(InvalidArgument, match=next(iter(bad))):
        Files(**bad)


async def test_no_path_or_link_leads_out_of_the_workspace_or_into_the_store(work):
    outside = work.parent / "outside"
    (work / "file").symlink_to(outside / "secret.txt")
    (work / "folder").symlink_to(outside)
    (work / "dangling").symlink_to(outside / "new.txt")
    (work / "journal").symlink_to(".greenroom")
    leaving = ["../outside/secret.txt", str(outside / "secret.txt"), "../work2/x", "file"]
    leaving += ["folder/secret.txt", "folder/../x", "dangling", "missing/../../x"]
    async with calling(work, Files(allow=True)) as call:
        for path in [*leaving, ".greenroom", ".greenroom/index.sqlite", "journal/new"]:
            await assert_refused(call, path)
    assert os.listdir(outside) == ["secret.txt"]
    assert (outside / "secret.txt").read_text() == "swordfish\n"


async def test_a_tilde_is_the_home_folder_and_not_a_name(call, work, monkeypatch):
    monkeypatch.setenv("HOME", str(work.parent))
    await assert_refused(call, "~/notes.txt")
    await call.ok("write_file", path="~/work/~notes.txt", content="x")
    assert (work / "~notes.txt").exists() and not (work / "~").exists()


@pytest.mark.parametrize("swapped", ["docs", "docs/secret.txt"])
@pytest.mark.parametrize("use", range(3))
async def test_a_link_that_appears_after_the_check_is_not_followed(
    call, work, monkeypatch, swapped, use
):
    (work / "docs").mkdir()
    (work / "docs/secret.txt").write_text("harmless\n")
    resolve = Workspace.resolve

    def resolve_and_swap(self, given):
        path = resolve(self, given)
        (work / swapped).rename(work / "aside")
        (work / swapped).symlink_to(work.parent / swapped.replace("docs", "outside"))
        return path

    monkeypatch.setattr(Workspace, "resolve", resolve_and_swap)
    name, arguments = each_use("docs/secret.txt")[use]
    assert "swordfish" not in await call.error(name, **arguments)
    assert (work.parent / "outside/secret.txt").read_text() == "swordfish\n"


def test_the_store_is_known_under_another_name(work):
    context = SimpleNamespace(workspace=work, options=TurnOptions(), tenant=None)
    (work / "store").mkdir()
    workspace = Workspace(context, work / "store")
    (work / "store").rename(work / "STORE")
    with pytest.raises(PermissionError, match="session store"):
        workspace.replace(workspace.resolve("STORE/x"), b"", None)


async def test_a_link_within_the_workspace_is_written_through(call, work):
    (work / "real").write_text("a")
    (work / "link").symlink_to("real")
    await call.ok("write_file", path="link", content="b")
    assert (work / "link").is_symlink()
    assert (work / "real").read_text() == "b"


async def test_a_turn_keeps_to_its_allowed_paths(call, work):
    (work / "src").mkdir()
    (work / "other").write_text("s")
    (work / "src/link").symlink_to("../other")
    (work.parent / "alias").symlink_to(work)
    paths = ("src/", "src/link", str(work.parent / "alias/new/note.md"), "../outside")
    await call.ok("write_file", paths=paths, path="src/a", content="x")
    await call.ok("write_file", paths=paths, path="new/note.md", content="x")
    for path in ("other", "src/link", "src2/a", "new/b", "../outside/secret.txt"):
        await assert_refused(call, path, paths)
    assert "allowed paths (none)" in await call.error("read_file", paths=(), path="src/a")


async def test_what_is_not_a_regular_file_gets_a_clear_error(call, work):
    os.mkfifo(work / "pipe")
    (work / "folder").mkdir()
    (work / "loop").symlink_to("loop")
    expected = {"pipe": "not a regular file", "loop": "not a regular file", "a\0b": "NUL"}
    expected |= {"folder": "is a folder", "": "is a folder", "x" * 300: "too long"}
    for path, reason in expected.items():
        for message in await call.results(await call.send(*each_use(path))):
            assert reason in message.text, (path, message.text)
    assert "No such file" in await call.error("read_file", path="missing")
    assert "names a folder" in await call.error("write_file", path="new/", content="")


SPELLINGS = [
    (b"", "utf-8", "\n"),
    (b"", "utf-8", "\r"),
    (codecs.BOM_UTF8, "utf-8", "\r\n"),
    (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n"),
    (codecs.BOM_UTF16_BE, "utf-16-be", "\n"),
    (codecs.BOM_UTF32_LE, "utf-32-le", "\n"),
    (b"", "utf-16-le", "\r\n"),
    (b"", "cp1252", "\r\n"),
]


@pytest.mark.parametrize(("mark", "encoding", "end"), SPELLINGS)
async def test_a_file_keeps_its_encoding_mark_line_ends_and_mode(call, work, mark, encoding, end):
    def spelled(text):
        return mark + text.replace("\n", end).encode(encoding)

    file = work / "menu"
    file.write_bytes(spelled("café\ntea\n5 €"))
    file.chmod(0o751)
    assert (await call.ok("read_file", path="menu")).startswith("café\ntea\n5 €")
    await call.ok("edit_file", path="menu", old_text="café\ntea", new_text="thé\nand\ntea")
    assert file.read_bytes() == spelled("thé\nand\ntea\n5 €")
    await call.ok("write_file", path="menu", content="crème\nbrûlée\n")
    assert file.read_bytes() == spelled("crème\nbrûlée\n")
    assert stat.S_IMODE(file.stat().st_mode) == 0o751


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\nc\r\nd\r\n", "b\nc", "x\ny", b"a\r\nx\ny\r\nd\r\n"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        (b"a\r\nb\r\n", "a\r\n", "x\r\ny\n", b"x\r\ny\r\nb\r\n"),
        (b"\xc3\xa9\xc3\xa9 \xff a", "a", "b", b"\xc3\xa9\xc3\xa9 \xff b"),
        (b"\xef\xbb\xbf\xff a", "a", "é", b"\xef\xbb\xbf\xff \xc3\xa9"),
        (b"one stray \0 does not make a binary", "stray", "", b"one  \0 does not make a binary"),
        (b"\x81\xe9 a", "a", "b", b"\x81\xe9 b"),
        ("cafe\u0301 a".encode(), "café", "tea", b"tea a"),
        ("a\u2028b\x0c\n".encode(), "b", "c", "a\u2028c\x0c\n".encode()),
    ],
)
async def test_an_edit_leaves_every_other_byte_alone(call, work, before, old, new, after):
    (work / "f").write_bytes(before)
    await call.ok("edit_file", path="f", old_text=old, new_text=new)
    assert (work / "f").read_bytes() == after


async def test_an_edit_that_is_in_doubt_changes_nothing(call, work):
    (work / "f").write_bytes(b"aaa caf\xe9")
    for old, new, reason in [
        ("aa", "b", "more than once"),
        ("z", "b", "not in the file"),
        ("", "b", "empty"),
        ("caf", "caf", "changes nothing"),
        ("caf", "茶", "cp1252, which has no '茶'"),
    ]:
        assert reason in await call.error("edit_file", path="f", old_text=old, new_text=new)
    assert (work / "f").read_bytes() == b"aaa caf\xe9"
    edited = await call.ok("edit_file", path="f", old_text="a", new_text="o", replace_all=True)
    assert edited == "Edited f in 4 places.\n[the file is not UTF-8, and was read as cp1252]"


async def test_a_guessed_encoding_is_named_and_can_be_set(work):
    (work / "f").write_bytes("привет\n".encode("cp1251"))
    async with calling(work, Files(legacy_encoding="cp1251")) as call:
        text = await call.ok("read_file", path="f")
    assert text == "привет\n[the file is not UTF-8, and was read as cp1251]"


async def test_parallel_edits_of_one_file_all_land(call, work):
    (work / "f").write_text("abcdefgh")
    edits = [("edit_file", {"path": "f", "old_text": c, "new_text": c.upper()}) for c in "abcdefgh"]
    await call.results(await call.send(*edits))
    assert (work / "f").read_text() == "ABCDEFGH"


async def test_a_failed_or_overtaken_write_loses_nothing(work, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (work / "f").write_text("old")
    async with calling(work, Files(allow=True), store=":memory:") as call:
        monkeypatch.setattr(os, "fsync", full)
        assert "No space" in await call.error("write_file", path="f", content="new")
        assert (work / "f").read_text() == "old"
        monkeypatch.setattr(os, "fsync", lambda _: (work / "f").write_text("from an editor"))
        assert "changed it" in await call.error("write_file", path="f", content="new")
        (work / "f").chmod(0o444)
        assert "read-only" in await call.error("write_file", path="f", content="new")
    assert os.listdir(work) == ["f"]
    assert (work / "f").read_text() == "from an editor"


async def test_reading_is_bounded_and_says_how_to_go_on(call, work):
    (work / "f").write_text("".join(f"{n:09}\n" for n in range(1, 101)))
    assert (await call.ok("read_file", path="f")).endswith(
        "000000020\n[there is more: read on with offset=21]"
    )
    assert await call.ok("read_file", path="f", offset=100, limit=1) == "000000100\n"
    assert "ends at line 100" in await call.error("read_file", path="f", offset=101)
    assert (await call.ok("read_file", path="f", offset=0)).startswith("000000001\n")
    assert "Invalid arguments" in await call.error("read_file", path="f", offset=-1)
    (work / "f").write_text("x" * 3_000_000 + "\nlast")
    assert (await call.ok("read_file", path="f")).startswith("x" * 200 + "\n[line 1 is cut")
    assert await call.ok("read_file", path="f", offset=2) == "last"
    (work / "f").write_text("")
    assert await call.ok("read_file", path="f") == "[the file is empty]"


async def test_an_image_is_returned_as_one_and_other_binaries_are_refused(call, work):
    png = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256))
    (work / "misnamed.jpg").write_bytes(png)
    (message,) = await call.results(await call.send(("read_file", {"path": "misnamed.jpg"})))
    assert message.images == [Image(png, "image/png")]
    os.truncate(work / "misnamed.jpg", 6 * 2**20)
    assert "limit for an image" in await call.error("read_file", path="misnamed.jpg")
    (work / "program").write_bytes(b"\x7fELF" + bytes(100))
    assert "binary" in await call.error("read_file", path="program")
    assert "binary" in await call.error("edit_file", path="program", old_text="E", new_text="")

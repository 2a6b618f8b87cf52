"""A file is read as its author wrote it, or the result says why it may not be."""

import codecs

import pytest

from greenroom.plugins.tools import Files, text
from tests.plugins.tools.calling import calling

LEGACY = "the file is not UTF-8, and was read as cp1252"


@pytest.fixture
async def call(work):
    async with calling(work, Files(allow=True), store=":memory:") as caller:
        yield caller


@pytest.mark.parametrize(
    ("data", "note"),
    [
        ("key\n王伟,北京\n".encode("gbk"), LEGACY),
        ("key\n实习\n".encode("gbk") + b"\xff", LEGACY),
        ("key\n“½” ± 5°".encode("cp1252"), LEGACY),
        (b"key\n\x81", f"{LEGACY}; some bytes are not valid cp1252, first in line 2"),
        (codecs.BOM_UTF8 + b"key\r\rcaf\xe9", "some bytes are not valid utf-8, first in line 3"),
        (
            "key\n\ud800 a".encode("utf-16", "surrogatepass"),
            "some bytes are not valid utf-16-le, first in line 2",
        ),
    ],
)
async def test_every_tool_says_when_bytes_did_not_fit(call, work, data, note):
    (work / "f").write_bytes(data)
    assert (await call.ok("read_file", path="f")).endswith(f"\n[{note}]")
    assert await call.ok("grep", pattern="北京") == f"No matches.\n[f: {note}]"
    assert note in await call.error("edit_file", path="f", old_text="北京", new_text="x")
    assert note in await call.ok("edit_file", path="f", old_text="key", new_text="lock")
    await call.ok("edit_file", path="f", old_text="lock", new_text="key")
    assert (work / "f").read_bytes() == data


@pytest.mark.parametrize("content", ["\ufffd is a character", "\x1b[31mred\x1b[0m", "┌─┐ €¿"])
async def test_valid_utf8_is_read_without_a_note_however_odd(call, work, content):
    (work / "f").write_bytes(content.encode())
    assert await call.ok("read_file", path="f") == content


async def test_an_accent_far_into_a_file_decides_its_encoding(call, work):
    (work / "f").write_bytes(b"plain line\n" * 200_000 + b"caf\xe9\n")
    assert await call.ok("read_file", path="f", offset=200_001) == f"café\n[{LEGACY}]"
    assert await call.ok("grep", pattern="café") == f"f:200001:café\n[f: {LEGACY}]"


async def test_invalid_bytes_beyond_the_sample_are_reported(call, work):
    (work / "f").write_bytes(b"x" * text.SAMPLE + b"\ncaf\xe9\n")
    read = await call.ok("read_file", path="f", offset=2)
    assert read == "caf\ufffd\n[some bytes are not valid utf-8, first in line 2]"


@pytest.mark.parametrize("data", ["naïve café".encode() + b" \xff key", b"\x81\xe9 key"])
async def test_an_edit_adds_only_ascii_to_a_file_whose_encoding_is_unclear(call, work, data):
    (work / "f").write_bytes(data)
    assert "must be ASCII" in await call.error("edit_file", path="f", old_text="key", new_text="é")
    assert (work / "f").read_bytes() == data
    await call.ok("write_file", path="f", content="é")
    assert (work / "f").read_bytes() == "é".encode()


async def test_a_multibyte_legacy_encoding_is_read_and_kept(work):
    (work / "f").write_bytes("王伟,北京\n".encode("gbk"))
    async with calling(work, Files(allow=True, legacy_encoding="gbk")) as call:
        await call.ok("edit_file", path="f", old_text="北京", new_text="上海")
    assert (work / "f").read_bytes() == "王伟,上海\n".encode("gbk")


async def test_a_search_bounds_its_notes_and_names_a_binary_that_it_was_given(call, work):
    for number in range(12):
        (work / f"{number:02}").write_bytes(b"caf\xe9 noir")
    (work / "program").write_bytes(b"\x7fELF" + bytes(100))
    lines = (await call.ok("grep", pattern="tea")).splitlines()
    assert lines[10:] == [f"[09: {LEGACY}]", "[2 more files are not valid UTF-8]"]
    assert "binary" in await call.error("grep", pattern="ELF", path="program")


@pytest.mark.parametrize("pattern", ["café", "cafe\u0301"])
async def test_a_search_finds_an_accent_whether_or_not_it_is_composed(call, work, pattern):
    (work / "f").write_bytes("café\ncafe\u0301\n".encode())
    assert await call.ok("grep", pattern=pattern) == "f:1:café\nf:2:café"

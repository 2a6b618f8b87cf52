"""PDFs and text files, as attachments and as tool results."""

import json

import pytest

from greenroom import (
    Document,
    Image,
    InvalidArgument,
    KeyConflict,
    LimitExceeded,
    ToolCall,
    ToolOutput,
    tool,
)
from greenroom.plugins.tools import Files
from tests.scripting import say

PDF = Document(b"%PDF-1.7\n\xff", "application/pdf", "a.pdf")
LETTER = "Sehr geehrte Frau Müller,\r\nwir danken für Ihre Bestellung über 20 Stück. Grüße!\r\n"


def report() -> dict:
    return {"pages": 1, "file": PDF}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_text_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "letter.txt").write_bytes(LETTER.encode(encoding))
    assert Document.from_file(path) == Document(LETTER.encode(), "text/plain", "letter.txt")


@pytest.mark.parametrize(
    "text", ["", "é", "plain " * 100_000 + "é", "a\x1b[31mb\x1b[0m ✓\n"], ids=len
)
def test_utf8_is_kept_as_it_is(text):
    assert Document.from_bytes(text.encode()).text == text


def test_a_file_that_is_neither_is_refused_by_name():
    with pytest.raises(InvalidArgument, match=r"a\.docx is neither a PDF nor text"):
        Document.from_bytes(b"PK\x03\x04" + bytes(range(256)) * 9, "a.docx")


def test_an_image_is_labelled_by_its_content(tmp_path):
    (path := tmp_path / "photo.png").write_bytes(b"\xff\xd8\xff\xe0")
    assert Image.from_file(path).media_type == "image/jpeg"
    assert Image(b"<svg/>", "image/svg+xml").media_type == "image/svg+xml"


async def test_a_document_outlasts_a_restart_in_records_that_version_1_does_not_misread(host):
    session = await host.session()
    await say(session, "", key="k", documents=[PDF])
    session = await host.restart()
    with pytest.raises(KeyConflict):
        await say(session, "", key="k", documents=[Document(b"other", "text/plain")])
    await say(session)
    assert host.model.seen[-1][0].documents == [PDF]
    records = [json.loads(line) async for line in session.export()]
    assert [each["topic"] for each in records if each["v"] == 2] == [
        "input.accepted",
        "message.added",
    ]


@pytest.mark.parametrize(
    "documents, error, why",
    [
        (PDF, InvalidArgument, "must be a list"),
        (["a.pdf"], InvalidArgument, "must be a list"),
        ([Document(b"words", "application/pdf")], InvalidArgument, "is not a PDF"),
        ([Document(b"\xff", "text/plain", "a")], InvalidArgument, "'a' is not UTF-8"),
        ([Document(b"", "audio/wav")], InvalidArgument, "has the type 'audio/wav'"),
        ([Document(b"", "text/plain", "\ud800")], InvalidArgument, "name"),
        ([PDF] * 1001, LimitExceeded, "1,001 documents"),
    ],
)
async def test_a_bad_document_is_refused_and_nothing_is_stored(host, documents, error, why):
    session = await host.session()
    with pytest.raises(error, match=why):
        await session.send("go", documents=documents)
    assert (await session.info()).seq == 1


@pytest.mark.parametrize("isolation", [None, "process"])
async def test_a_tool_returns_a_document_at_any_depth(host, isolation):
    reporting = tool(isolation=isolation)(report) if isolation else report
    session = await host.session(ToolCall("report"), tools=[reporting])
    await say(session)
    result = host.model.seen[-1][-1]
    assert (result.text, result.documents) == ('{"pages":1,"file":"[document 1]"}', [PDF])


async def test_a_tools_bad_document_is_an_error_for_the_model(host):
    bad = tool(name="bad")(lambda: ToolOutput(documents=[Document(b"", "audio/wav")]))
    await say(await host.session(ToolCall("bad"), tools=[bad]))
    assert "its result is unusable" in host.model.seen[-1][-1].text


async def test_read_file_gives_a_pdf_as_a_document(host, tmp_path):
    (workspace := tmp_path / "workspace").mkdir()
    (workspace / "a.pdf").write_bytes(PDF.data)
    call, runtime = ToolCall("read_file", {"path": "a.pdf"}), {"workspace": workspace}
    await say(await host.session(call, tools=["files"], runtime=runtime | {"plugins": [Files()]}))
    assert host.model.seen[-1][-1].documents == [PDF]

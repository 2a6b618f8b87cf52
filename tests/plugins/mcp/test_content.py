import base64

import pytest
from mcp import types

from greenroom import Document
from greenroom.plugins.mcp.content import tool_output


async def output(*content, **more):
    return await tool_output(types.CallToolResult.model_validate({"content": [*content], **more}))


@pytest.mark.parametrize(
    ("texts", "data", "added"),
    [
        (["Found 1 order."], {"orders": ["A-17"]}, ['{"orders": ["A-17"]}']),
        (['{"b": 2}'], {"a": 1, "b": 2}, ['{"a": 1, "b": 2}']),
        ([], {"result": []}, ['{"result": []}']),
        (["Found it.", '{\n  "b": 2,\n  "a": 1\n}'], {"a": 1, "b": 2}, []),
        (["3"], {"result": 3}, []),
        (["3"], {"result": "3"}, []),
        (["a", '{"b": 1}'], {"result": ["a", {"b": 1}]}, []),
        (["The file."], {"content": "The file."}, []),
    ],
)
async def test_structured_content_is_added_unless_the_text_holds_it(texts, data, added):
    blocks = [{"type": "text", "text": text} for text in texts]
    assert (await output(*blocks, structuredContent=data)).text == "\n".join(texts + added)


def blob(data, media_type):
    resource = {"uri": "file:///a/my%20file?v=1", "blob": base64.b64encode(data).decode()}
    return {"type": "resource", "resource": resource | {"mimeType": media_type}}


@pytest.mark.parametrize(
    ("data", "given", "stored", "media_type"),
    [
        (b"%PDF-1.7 \xff", "application/pdf", b"%PDF-1.7 \xff", "application/pdf"),
        (b"%PDF-1.7 \xff", None, b"%PDF-1.7 \xff", "application/pdf"),
        ("a;é".encode("utf-16"), "text/CSV; charset=utf-16", "a;é".encode(), "text/csv"),
        ("é,b".encode("latin-1"), "text/csv; charset=ISO-8859-1", "é,b".encode(), "text/csv"),
        (b"%PDF-1.7 \xff", "application/pdf; charset=latin-1", b"%PDF-1.7 \xff", "application/pdf"),
        (b'{"a": 1}', "application/ld+json", b'{"a": 1}', "text/plain"),
    ],
)
async def test_a_pdf_or_text_blob_becomes_a_document(data, given, stored, media_type):
    assert (await output(blob(data, given))).documents == [Document(stored, media_type, "my file")]


@pytest.mark.parametrize("given", ["text/csv; charset=ascii", 'text/csv; charset="unheard-of"'])
async def test_text_that_does_not_fit_its_charset_becomes_a_note_that_names_it(given):
    result = await output(blob("é,b".encode(), given))
    assert not result.documents and given in result.text


@pytest.mark.parametrize(
    "given", ["application/zip", "application/pdf", "application/octet-stream"]
)
async def test_any_other_blob_becomes_a_note(given):
    result = await output(blob(bytes(range(32)) * 9, given))
    assert (result.documents, result.text.endswith(f"{given}, which cannot be shown]")) == (
        [],
        True,
    )

import pytest

from greenroom.plugins.models.framing import ServerSentEvents
from tests.bus.sse_streams import chunkings


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("data: 1\n\ndata:\n\ndata: [DONE] \n\n", [b"1", b"[DONE]"]),
        ("data: 1\n\ndata: 2", [b"1", b"2"]),
        ("data: 1\n", [b"1"]),
        ('data: 1\n\nerror: {"code":500}\n\n', [b"1", b'{"error":{"code":500}}']),
        ('\ufeff\n{"data": 1}\n', [b'{"data": 1}']),
        ("<html>\n", []),
    ],
)
def test_what_model_servers_send_beyond_the_standard_is_read(body, expected):
    for chunks in chunkings(body):
        framing = ServerSentEvents()
        payloads = [payload for chunk in chunks for payload in framing.feed(chunk)]
        assert [*payloads, *framing.end()] == expected, chunks

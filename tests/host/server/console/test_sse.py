"""The console's parser gets the same streams as the Python one, in a real browser."""

import pytest

from tests.bus.sse_streams import STREAMS, chunkings
from tests.host.server.console.rig import END

expect = pytest.importorskip("playwright.async_api").expect
pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

PARSE = """async (streams) => {
    const { eventParser } = await import("./client/sse.js");
    return streams.map((chunks) => {
        const feed = eventParser();
        return chunks.flatMap((text) => feed(Uint8Array.from(text, (c) => c.charCodeAt(0))));
    });
}"""


async def test_a_stream_gives_the_same_events_with_any_line_ends_and_chunks(page, visit):
    await visit()
    for stream, expected in STREAMS.values():
        streams = [[chunk.decode("latin-1") for chunk in each] for each in chunkings(stream)]
        for chunks, events in zip(streams, await page.evaluate(PARSE, streams), strict=True):
            assert [(e["type"], e["data"], e["id"]) for e in events] == expected, chunks


async def test_a_turn_is_shown_when_a_proxy_ends_lines_in_cr(page, rig, visit):
    def behind_proxy(app):
        async def proxy(scope, receive, send):
            async def rewrite(message):
                if scope["path"].endswith("/events") and "body" in message:
                    message = {**message, "body": message["body"].replace(b"\n", b"\r")}
                    rewritten.append(message)
                await send(message)

            await app(scope, receive, rewrite)

        return proxy

    rewritten = []
    await rig.hang_up()
    await rig.start(wrap=behind_proxy)
    session = await rig.sessions.create("a")
    await visit("a")
    await session.send("Hi.")
    rig.model.say("Hello.", END)
    await expect(page.locator(".message > .text")).to_have_text(["Hi.", "Hello."])
    assert any(b"Hello." in message["body"] for message in rewritten)

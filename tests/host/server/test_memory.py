"""What a server holds for its requests is bounded in bytes."""

import asyncio
import json

import aiohttp
import pytest

from greenroom.client import ReplyLost
from greenroom.client.session_calls import DECLARED
from greenroom.server import Local, bodies, local
from tests.host.server.rig import AUTH, served

BODY = json.dumps({"role": "user", "text": "x" * 200_000}).encode()


async def test_large_bodies_wait_for_room_which_a_silent_sender_loses(runtime, monkeypatch):
    monkeypatch.setattr(bodies, "_SILENT_SECONDS", 0.5)
    session, holding, order = await runtime.sessions.create("a"), asyncio.Semaphore(0), []
    read_into = bodies._read_into

    def reading(body, chunks, most):
        if body:
            holding.release()
        return read_into(body, chunks, most)

    monkeypatch.setattr(bodies, "_read_into", reading)

    async def half():
        yield BODY[:100_000]
        await asyncio.Future()

    async with (
        served(runtime, max_body_bytes=300_000) as url,
        aiohttp.ClientSession(url, headers=AUTH) as http,
    ):

        async def post(name, data):
            async with http.post("/v1/sessions/a/messages", data=data) as response:
                order.append((name, response.status))

        silent = [asyncio.create_task(post("silent", half())) for _ in range(2)]
        for _ in silent:
            await holding.acquire()
        small = b'{"role": "user", "text": "small"}'
        await asyncio.gather(post("large", BODY), post("small", small), *silent)
    assert order[:2] == [("small", 201), ("silent", 400)]
    assert [len(message.text) for message in await session.messages()] == [5, 200_000]


async def test_large_kept_replies_make_room_for_each_other_and_leave_the_small(
    runtime, monkeypatch
):
    monkeypatch.setattr(local, "_LARGE_BYTES", 25_000)
    link, session = Local(runtime), await runtime.sessions.create("a")
    texts = {"small": "x", **{key: key * 10_000 for key in "abc"}}
    calls = {key: DECLARED["add_message"]("a", role="user", text=texts[key]) for key in texts}
    replies = {key: await link.call(call, key) for key, call in calls.items()}
    for key in ("small", "b", "c"):
        assert await link.call(calls[key], key, again=True) == replies[key]
    with pytest.raises(ReplyLost):
        await link.call(calls["a"], "a", again=True)
    assert len(await session.messages()) == 4

"""What is said in the realistic turn, and the Chat Completions server that plays the model.

The agent has 8 KB of instructions and 20 tools. 300 characters go in, the model calls one tool,
which returns 4 KB, and the answer comes in 300 chunks. All text follows from the session's name and
the turn's number, so both ends can check what the other sends.
"""

import asyncio
import json
import random
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any
from zlib import crc32

import msgspec

CHUNKS = 300
TOOLS = 20
_ARGUMENTS = ("query", "limit", "tags", "exact")


def _language() -> list[str]:
    """Running text in made-up words, as unevenly frequent as real ones, for the search index."""
    chance = random.Random(1)
    letters = "aeioubcdfghlmnprstw"
    lexicon = ["".join(chance.choices(letters, k=chance.randint(2, 8))) for _ in range(20_000)]
    zipf = list(accumulate(1 / rank for rank, _ in enumerate(lexicon, 1)))
    return chance.choices(lexicon, cum_weights=zipf, k=100_000)


_TEXT = _language()


def _words(about: str, count: int) -> list[str]:
    start = crc32(about.encode()) % (len(_TEXT) - count)
    return _TEXT[start : start + count]


def _passage(about: str, characters: int) -> str:
    return " ".join(_words(about, characters // 3))[:characters]


INSTRUCTIONS = _passage("instructions", 8192)


def question(session: str, turn: int) -> str:
    return f"{session}/{turn} {_passage(f'question {session}/{turn}', 300)}"[:300]


def answer_to(asked: str) -> list[str]:
    return [f"{word} " for word in _words(asked, CHUNKS - 1)] + ["\u2713"]


def _found(query: str) -> str:
    return json.dumps({"hits": [_passage(f"{query} {hit}", 405) for hit in range(10)]})


def tools() -> list[Callable[..., Awaitable[str]]]:
    def make(name: str) -> Callable[..., Awaitable[str]]:
        async def search(query: str, limit: int, tags: list[str], exact: bool) -> str:
            return _found(query)

        described = [f"    {each}: {_passage(each, 60)}" for each in _ARGUMENTS]
        search.__doc__ = "\n".join([_passage(name, 200), "", "Args:", *described])
        search.__name__ = name
        return search

    return [make(f"search_{number}") for number in range(TOOLS)]


def _event(**fields: object) -> bytes:
    envelope = {
        "id": "chatcmpl-" + "x" * 29,
        "object": "chat.completion.chunk",
        "created": 1_800_000_000,
        "model": "bench",
        "service_tier": "default",
        "system_fingerprint": "fp_" + "x" * 10,
    }
    return b"data: %b\n\n" % msgspec.json.encode(envelope | fields)


def _chunk(finish: str | None = None, **delta: object) -> bytes:
    return _event(choices=[{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}])


def _reply(request: dict[str, Any], size: int) -> list[bytes]:
    """The chunks that answer a request. Raises `ValueError` if any of the prompt is missing."""
    messages = request["messages"]
    has_result = messages[-1]["role"] == "tool"
    asked = messages[-3 if has_result else -1]["content"]
    query = asked.partition(" ")[0]
    turn = int(query.rpartition("/")[2])
    if (
        messages[0]["content"] != INSTRUCTIONS
        or len(request["tools"]) != TOOLS
        or len(messages) != 4 * turn + (4 if has_result else 2)
        or (has_result and messages[-1]["content"] != _found(query))
    ):
        raise ValueError(f"the request of {query} is not whole")
    if has_result:
        chunks = [_chunk(content=piece) for piece in answer_to(asked)]
    else:
        written = json.dumps(dict(zip(_ARGUMENTS, (query, 10, ["a", "b"], False), strict=True)))
        function = {"name": f"search_{turn % TOOLS}", "arguments": ""}
        calls = [{"id": f"call_{turn}", "type": "function", "function": function}]
        calls += [
            {"function": {"arguments": written[n : n + 6]}} for n in range(0, len(written), 6)
        ]
        chunks = [_chunk(tool_calls=[{"index": 0} | call]) for call in calls]
    usage = {"prompt_tokens": size // 4, "completion_tokens": len(chunks)}
    usage["total_tokens"] = sum(usage.values())
    end = _chunk("stop" if has_result else "tool_calls") + _event(choices=[], usage=usage)
    return [_chunk(role="assistant", content=""), *chunks, end + b"data: [DONE]\n\n"]


async def _serve(gap_ms: float) -> None:
    from aiohttp import web

    async def complete(request: web.BaseRequest) -> web.StreamResponse:
        body = await request.content.read()
        try:
            *chunks, last = _reply(msgspec.json.decode(body), len(body))
        except ValueError as error:
            return web.json_response({"error": {"message": str(error)}}, status=400)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for chunk in chunks if gap_ms else [b"".join(chunks)]:
            await response.write(chunk)
            await asyncio.sleep(gap_ms / 1000)
        await response.write_eof(last)
        return response

    runner = web.ServerRunner(web.Server(complete, access_log=None))
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener, backlog=4096).start()
    print(listener.getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # until the benchmark goes away


@contextmanager
def model_server(gap_ms: float) -> Iterator[str]:
    """The URL of the model, in another process. With no gap, it sends an answer in one write."""
    command = (sys.executable, "-m", "benchmarks.conversation", str(gap_ms))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/v1"
        finally:
            process.kill()


if __name__ == "__main__":
    asyncio.run(_serve(float(sys.argv[1])))

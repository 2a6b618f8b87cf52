"""A scripted Chat Completions server on loopback, as strict about history as the real one.

    async with FakeOpenAI(Call("add", {"a": 1}), "It is 1.") as server:
        ...  # OpenAI(base_url=server.url), or OPENAI_BASE_URL=server.url; any model name will do
        assert server.requests[1]["messages"][-1]["role"] == "tool"

A plain `with` runs it on a thread, for tests that block. Each request takes the next reply, and
then `default`. A reply is a step, a list of steps, or a function from the request's body to those.
"""

import asyncio
import json
import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class Call:
    """A step: a tool call. Arguments given as text are sent as they are."""

    name: str
    arguments: dict | str = field(default_factory=dict)
    id: str | None = None
    """By default every reply counts from `call_0`, as some servers do."""


@dataclass
class Fail:
    """As the first step, an HTTP error. After another step, an error inside the stream."""

    status: int = 500
    message: str = "scripted failure"
    headers: dict = field(default_factory=dict)
    body: bytes | None = None


@dataclass
class Tokens:
    """A step: report usage. Without one, a reply ends with 10 prompt and 5 completion tokens."""

    prompt: int
    completion: int


class Drop:
    """A step: cut the connection."""


class Hold:
    """A step: hang until `release()`. Its methods work from any thread or loop."""

    def __init__(self):
        self._reached, self._released, self._abandoned = Future(), Future(), Future()

    def release(self):
        _set(self._released)

    async def reached(self):
        await _wait(self._reached)

    def wait_reached(self, timeout=30):
        self._reached.result(timeout)

    async def abandoned(self):
        """Wait until a client has hung up on this step."""
        await _wait(self._abandoned)

    async def _hang(self):
        _set(self._reached)
        try:
            await _wait(self._released)
        except asyncio.CancelledError:
            _set(self._abandoned)
            raise


def _set(future):
    if not future.done():
        future.set_result(None)


async def _wait(future):
    await asyncio.shield(asyncio.wrap_future(future))


def echo(body):
    return f"echo: {body['messages'][-1]['content']}"


def history_fault(body):
    """Why OpenAI would refuse this request, or None."""
    seen, unanswered = set(), set()
    for message in body["messages"]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                return f"tool message {message['tool_call_id']!r} answers no open call"
            unanswered.remove(message["tool_call_id"])
            continue
        if unanswered:
            break
        if message.get("content") is None and not message.get("tool_calls"):
            return "a message has neither content nor tool calls"
        for call in message.get("tool_calls", ()):
            if call["id"] in seen:
                return f"call id {call['id']!r} is repeated"
            if not 0 < len(call["id"]) <= 40:
                return f"call id {call['id']!r} must have 1 to 40 characters"
            seen.add(call["id"])
            unanswered.add(call["id"])
    if unanswered:
        return f"tool calls {sorted(unanswered)} have no result"
    if "tool_choice" in body and not body.get("tools"):
        return "tool_choice needs tools"
    return None


class FakeOpenAI:
    """Steps are text (one delta), `Call`, `Hold`, `Fail`, `Drop`, `Tokens`, or raw bytes.

    A reply that has bytes gets no ending added, so it can be in any provider's format. `check`
    then takes the place of `history_fault`.
    """

    def __init__(self, *replies, default=echo, check=history_fault):
        self.replies = deque(replies)
        self.default = default
        self.check = check
        self.requests = []
        """The body of every request, in order."""
        self.headers = []
        self.paths = []
        self.refused = []
        """Why each request that broke the rules got a 400."""
        self.active = self.most_active = 0

    def script(self, *replies):
        self.replies.extend(replies)

    async def __aenter__(self):
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True, access_log=None),
            shutdown_timeout=0.01,
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        self.origin = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.url = f"{self.origin}/v1"
        return self

    async def __aexit__(self, *error):
        await self._runner.cleanup()

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return asyncio.run_coroutine_threadsafe(self.__aenter__(), self._loop).result()

    def __exit__(self, *error):
        asyncio.run_coroutine_threadsafe(self.__aexit__(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _handle(self, request):
        body = json.loads(await request.content.read())
        self.requests.append(body)
        self.headers.append(request.headers)
        self.paths.append(request.path_qs)
        if fault := self.check and self.check(body):
            self.refused.append(fault)
            return _refusal(Fail(400, fault))
        reply = self.replies.popleft() if self.replies else self.default
        reply = reply(body) if callable(reply) else reply
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        try:
            return await self._play(request, reply if isinstance(reply, list) else [reply])
        finally:
            self.active -= 1

    async def _play(self, request, steps):
        if steps and isinstance(steps[0], Fail):
            return _refusal(steps[0])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        calls = 0
        for step in steps:
            match step:
                case str():
                    await response.write(chunk({"content": step}))
                case bytes():
                    await response.write(step)
                case Call(name, arguments, id):
                    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
                    opening = {"id": id or f"call_{calls}", "type": "function"}
                    opening["function"] = {"name": name}
                    for part in (opening, {"function": {"arguments": text}}):
                        await response.write(chunk({"tool_calls": [{"index": calls, **part}]}))
                    calls += 1
                case Tokens():
                    await response.write(_usage(step))
                case Hold():
                    await step._hang()
                case Fail(status, message):
                    await response.write(event({"error": {"code": status, "message": message}}))
                    return response
                case Drop():
                    request.transport.close()
                    return response
                case _:
                    raise TypeError(f"{step!r} is not a step")
        if not any(isinstance(step, bytes) for step in steps):
            usage = b"" if any(isinstance(s, Tokens) for s in steps) else _usage(Tokens(10, 5))
            await response.write(chunk({}, "tool_calls" if calls else "stop") + usage + DONE)
        return response


DONE = b"data: [DONE]\n\n"
_CHUNK = {"id": "reply", "object": "chat.completion.chunk", "created": 1, "model": "fake"}


def event(data):
    return f"data: {json.dumps(data)}\n\n".encode()


def chunk(delta, finish_reason=None):
    choice = {"index": 0, "delta": {"role": "assistant"} | delta, "finish_reason": finish_reason}
    return event(_CHUNK | {"choices": [choice]})


def _usage(tokens):
    usage = {"prompt_tokens": tokens.prompt, "completion_tokens": tokens.completion}
    usage["total_tokens"] = tokens.prompt + tokens.completion
    return event(_CHUNK | {"choices": [], "usage": usage})


def _refusal(fail):
    body = fail.body or json.dumps({"error": {"message": fail.message}}).encode()
    return web.Response(status=fail.status, headers=fail.headers, body=body)

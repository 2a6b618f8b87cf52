"""A2A 1.0 over JSON-RPC. A context is a session, and a task is one turn of it."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from urllib.parse import quote

import msgspec
from litestar.handlers import HTTPRouteHandler
from litestar.types import ASGIApp

from greenroom.bus import GreenroomError, InvalidArgument
from greenroom.client import wire

from ..access import grant_of
from ..streaming import Chunks
from . import a2a_wire as rpc
from .a2a_tasks import Task
from .a2a_wire import Json, RpcError
from .answers import removed_if_unused, session_for_key, when_ready
from .gateway import AnyRequest, Gateway, frame, json_reply, path_field

_CARD = "/.well-known/agent-card.json"
_HEARTBEAT_SECONDS = 2.0  # the Python client gives up on a silent stream after 5


def routes(gateway: Gateway) -> list[HTTPRouteHandler]:
    async def card(request: AnyRequest) -> ASGIApp:
        agent = await gateway.agent(path_field(request, "agent"))
        return json_reply(rpc.card(agent, _public_url(request).removesuffix(_CARD)))

    return [
        gateway.route(f"GET /v1/a2a/{{agent}}{_CARD}", card),
        gateway.route("POST /v1/a2a/{agent}", partial(_handle, gateway), _error_body),
    ]


async def _handle(gateway: Gateway, request: AnyRequest) -> ASGIApp:
    agent = await gateway.agent(path_field(request, "agent"))
    try:
        call = await gateway.body(request, rpc.Call)
    except InvalidArgument as error:
        is_json = isinstance(error.__context__, msgspec.ValidationError)
        code = rpc.INVALID_REQUEST if is_json else rpc.PARSE_ERROR
        return json_reply(rpc.error(None, code, str(error)))
    exchange = _Exchange(gateway, request, agent.name, call)
    return await exchange.or_refusal(exchange.run)


class _Exchange:
    """One JSON-RPC call."""

    def __init__(self, gateway: Gateway, request: AnyRequest, agent: str, call: rpc.Call) -> None:
        self._gateway = gateway
        self._request = request
        self._agent = agent
        self._call = call

    async def or_refusal(self, reply: Callable[[], Awaitable[ASGIApp]]) -> ASGIApp:
        """A fault in the call comes with the status 200. Any other keeps the API's status."""
        try:
            return await reply()
        except RpcError as error:
            return json_reply(rpc.error(self._call.id, error.code, str(error)))
        except GreenroomError as error:
            usual = self._gateway.failure(self._request, error)
            status = usual.status_code or 500
            body = rpc.error(self._call.id, _code(status), usual.content.message)
            return json_reply(body, 200 if status in (400, 409) else status, dict(usual.headers))

    async def run(self) -> ASGIApp:
        version = self._request.headers.get("a2a-version") or "1.0"
        if version.partition(".")[0] != "1":
            raise RpcError(rpc.VERSION_NOT_SUPPORTED, f"this is A2A 1.0, not {version:.20}")
        match method := self._call.method:
            case "SendMessage" | "SendStreamingMessage":
                return await self._send(streaming=method != "SendMessage")
            case "GetTask":
                return self._reply(await (await self._named_task()).now())
            case "CancelTask":
                task = await self._named_task()
                if not await task.conversation.cancel(task.turn_id):
                    raise RpcError(rpc.TASK_NOT_CANCELABLE, "the task has already ended")
                return self._reply(await task.settled())
            case "SubscribeToTask":
                task = await self._named_task()
                after = await task.position()
                if await task.has_ended():
                    raise RpcError(rpc.UNSUPPORTED_OPERATION, "the task has ended; use GetTask")
                return await self._stream(task, await task.now(), after)
            case "ListTasks" | "GetExtendedAgentCard":
                raise RpcError(rpc.UNSUPPORTED_OPERATION, f"{method} is not supported")
            case _ if "PushNotificationConfig" in method:
                raise RpcError(rpc.NO_PUSH_NOTIFICATIONS, "there are no push notifications")
        why = f"A2A 1.0 has no method {method!r:.80}; its methods are SendMessage and the like"
        raise RpcError(rpc.METHOD_NOT_FOUND, why)

    async def _send(self, streaming: bool) -> ASGIApp:
        params = rpc.decode(self._call.params, rpc.SendParams)
        self._check_tenant(params.tenant)
        params.configuration.check()
        with self._gateway.stream_slot():  # so that a full server refuses before it stores anything
            take = self._continue if params.message.task_id else self._start
            task, after = await take(params.message)
        if streaming:
            return await self._stream(task, task.working(), after)
        if params.configuration.return_immediately:
            return self._reply({"task": await task.now()})

        async def settled() -> ASGIApp:
            with self._gateway.stream_slot():
                return self._reply({"task": await task.settled()})

        return when_ready(partial(self.or_refusal, settled))

    async def _start(self, message: rpc.Message) -> tuple[Task, int]:
        scope, key, files = self._request.scope, message.message_id, message.files()
        session_id = message.context_id or session_for_key(scope, self._agent, key)
        if any(each.partition(":")[2] != session_id for each in message.reference_task_ids):
            raise InvalidArgument("an agent sees only the tasks of the message's own contextId")
        conversation = await self._gateway.open(scope, self._agent, session_id)
        async with removed_if_unused(self._gateway, conversation, not message.context_id):
            turn_id = await conversation.send(message.text, key=key, files=files)
        return Task(conversation, turn_id), 0

    async def _continue(self, message: rpc.Message) -> tuple[Task, int]:
        task = await Task.find(self._gateway, self._request.scope, self._agent, message.task_id)
        if message.context_id not in ("", task.conversation.id):
            raise InvalidArgument("the task belongs to another contextId")
        after = await task.position()
        await task.reply(message)
        return task, after

    async def _named_task(self) -> Task:
        params = rpc.decode(self._call.params, rpc.TaskParams)
        self._check_tenant(params.tenant)
        return await Task.find(self._gateway, self._request.scope, self._agent, params.id)

    def _check_tenant(self, tenant: str) -> None:
        if tenant not in ("", grant_of(self._request.scope).tenant):
            raise InvalidArgument("the tenant comes from the token; leave `tenant` out")

    def _reply(self, result: Json) -> ASGIApp:
        return json_reply(rpc.result(self._call.id, result))

    async def _stream(self, task: Task, first: Json, after: int) -> ASGIApp:
        events = task.events(await task.conversation.follow(task.turn_id, after))
        return self._gateway.stream(_with_heartbeats(self._frames(first, events)))

    async def _frames(self, task: Json, events: AsyncGenerator[Json, None]) -> Chunks:
        yield frame(rpc.result(self._call.id, {"task": task}))
        try:
            async with aclosing(events):
                async for event in events:
                    yield frame(rpc.result(self._call.id, event))
        except GreenroomError as error:
            failure = self._gateway.failure(self._request, error).content
            yield frame(rpc.error(self._call.id, rpc.INTERNAL_ERROR, failure.message))


async def _with_heartbeats(frames: Chunks) -> Chunks:
    async with aclosing(frames):
        while True:
            coming = asyncio.ensure_future(anext(frames, None))
            try:
                while not (await asyncio.wait([coming], timeout=_HEARTBEAT_SECONDS))[0]:
                    yield b":\n\n"
            finally:
                coming.cancel()
                await asyncio.wait([coming])
            if (ready := coming.result()) is None:
                return
            yield ready


def _public_url(request: AnyRequest) -> str:
    """Where the client sent this request. A client that lies here misleads only itself."""

    def forwarded(name: str, default: str) -> str:
        return request.headers.get(f"x-forwarded-{name}", default).partition(",")[0].strip()

    sent = request.scope.get("raw_path") or request.scope["path"].encode()
    path = quote(sent.partition(b"?")[0], safe="/%").rstrip("/")
    origin = f"{forwarded('proto', request.scope['scheme'])}://"
    origin += forwarded("host", request.headers.get("host", ""))
    return origin + forwarded("prefix", "").rstrip("/") + path


def _code(status: int) -> int:
    return rpc.INVALID_PARAMS if status in (400, 404, 409, 413) else rpc.INTERNAL_ERROR


def _error_body(failure: wire.Failure, status: int) -> Json:
    return rpc.error(None, _code(status), failure.message)

"""The far end of every link: runs calls on a runtime in this process."""

import asyncio
from collections import OrderedDict
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from greenroom.actors import KeyConflict
from greenroom.bus import InvalidArgument
from greenroom.client import Batches, Call, ReplyLost, Stream
from greenroom.client.calls import R, Request
from greenroom.client.runtime_calls import Acknowledge, Consume, GetMetrics, Report
from greenroom.client.tenant_calls import MakeToken, RotateKey
from greenroom.runtime import Runtime

from .consumers import Consumers
from .metrics import Metrics

_KEPT_REPLIES = 10_000
_KEPT_SECONDS = 120.0
_SMALL_BYTES = 4096
_LARGE_BYTES = 64 * 1024 * 1024  # for all the kept replies that are not small


class Local:
    """A `Link` to a runtime on this event loop.

    The key of an input or a signal is stored with it. For any other call that changes something,
    the reply is kept in memory for a while, so that a caller who lost it can ask again.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._consumers = Consumers()
        self._metrics = Metrics(runtime)
        self._replies: OrderedDict[str, tuple[int, asyncio.Task[Any]]] = OrderedDict()
        self._large: dict[str, int] = {}
        """The size of each large reply, oldest first."""
        self._large_bytes = 0

    async def call(
        self, call: Call[R], key: str | None = None, again: bool = False, tenant: str | None = None
    ) -> R:
        await self._metrics.start()  # a mounted app is told of no start-up
        match call:
            case GetMetrics():
                return cast(R, await self._metrics.render())
            case Acknowledge():
                return cast(R, await self._consumers.acknowledge(call, tenant))
            case Report():
                return cast(R, await self._consumers.report(call, tenant))
            case MakeToken() | RotateKey():
                raise InvalidArgument("tokens are signed by a server; connect() to one")
        view = self._view(call, tenant)
        if call.route.keyed and getattr(call, "key") is None:  # noqa: B009
            call = replace(call, key=key)
        if key is None or call.route.method == "GET" or call.route.keyed:
            return await call.run(view)
        return await asyncio.shield(self._once(call, view, f"{tenant or ''} {key}", again))

    def stream(self, stream: Stream[R], tenant: str | None = None) -> Batches[R]:
        view = self._view(stream, tenant)
        if isinstance(stream, Consume):
            return cast(Batches[R], self._consumers.consume(stream, view.bus, tenant))
        return stream.run(view)

    def _view(self, request: Request, tenant: str | None) -> Runtime:
        if tenant is None or request.whole_runtime:
            return self._runtime
        return cast(Runtime, self._runtime.tenant(tenant))  # the others use its sessions and bus

    def _once(self, call: Call[R], view: Runtime, key: str, again: bool) -> asyncio.Task[R]:
        encoded = msgspec.json.encode(call)
        digest, size = hash((type(call), encoded)), len(encoded)  # a call can be megabytes long
        if key in self._replies:
            first, task = self._replies[key]
            if first != digest:
                raise KeyConflict("this idempotency key was used for another request")
            failed = task.done() and (task.cancelled() or task.exception())
            if not failed or (again and not call.route.repeatable):
                return task
        elif again and not call.route.repeatable:
            raise ReplyLost(
                f"{type(call).__name__} may have run before the connection was lost; "
                "check before you repeat it"
            )
        task = asyncio.create_task(call.run(view))
        task.add_done_callback(lambda _: self._keep(key, task, size))
        self._replies[key] = (digest, task)
        if len(self._replies) > _KEPT_REPLIES:
            self._forget(next(iter(self._replies)))
        return task

    def _keep(self, key: str, task: asyncio.Task[Any], call_bytes: int) -> None:
        """Large replies make room for each other, so they never push out the small ones."""
        if key not in self._replies:
            return
        asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._forget, key)
        failed = task.cancelled() or task.exception()  # its traceback holds the call
        size = len(key) + (call_bytes if failed else len(msgspec.json.encode(task.result())))
        if size > _SMALL_BYTES:
            self._large_bytes += size - self._large.pop(key, 0)
            self._large[key] = size
            while self._large_bytes > _LARGE_BYTES:
                self._forget(next(iter(self._large)))

    def _forget(self, key: str) -> None:
        self._replies.pop(key, None)
        self._large_bytes -= self._large.pop(key, 0)

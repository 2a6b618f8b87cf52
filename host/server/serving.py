"""`serve`: makes this process a server, with its socket, signals, limits and log."""

import asyncio
import os
import secrets
import signal
import socket
import sys
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import uvicorn

from greenroom.bus import Log
from greenroom.client import Remote, Unreachable, wire
from greenroom.client.runtime_calls import CountAwake
from greenroom.kernel import StoreLocked
from greenroom.runtime import Runtime

from .admission import STANDING_BY, STOPPING, Admission
from .app import MAX_BODY_BYTES, app_for
from .gate import Authenticate, Gate
from .listener import Listener
from .local import Local
from .logs import configure_logging, log_ending
from .standby import check_can_stand_by, displaced, take_store

log = Log("greenroom.server")

_KEEP_ALIVE_SECONDS = 75  # longer than a client's or a proxy's, so that they close first
_LAST_CALLS_SECONDS = 2.0
_LAST_WRITES_SECONDS = 1.0
_LINGER_SECONDS = 0.2
_REFUSAL = msgspec.json.encode(wire.Failure.of(Unreachable(STOPPING)))
_LAST_REPLY = (
    b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(_REFUSAL), _REFUSAL)
)


async def serve(
    runtime: Runtime | Remote,
    *,
    host: str = "127.0.0.1",
    port: int = 8321,
    token: str | None = None,
    hosts: Collection[str] = (),
    standby: bool = False,
    origins: Collection[str] = (),
    signing_keys: Sequence[str] = (),
    authenticate: Authenticate | None = None,
) -> None:
    """Serve a started runtime until SIGTERM, SIGINT or cancellation; then stop it, and return.

    Args:
        port: 0 takes a free one. The first line of standard output is the console's link.
        token: `GREENROOM_TOKEN` unless given. With neither, one is made and put in the link.
        hosts: Names to answer to. Without them, a server on loopback answers only to loopback's
            names, and any other to all.
        standby: `runtime` is not yet started. Wait until no other process writes its store, and
            then start it. If the port is in use, that is taken over too.
        origins, signing_keys, authenticate: See `create_app`.

    Raises:
        StoreLocked: Another process took the store while this one was serving it.
    """
    waiting = check_can_stand_by(runtime) if standby else None
    given = token or os.environ.get("GREENROOM_TOKEN")
    token = given or secrets.token_urlsafe(24)
    link = Local(runtime) if isinstance(runtime, Runtime) else runtime.link
    admission = Admission(link, STANDING_BY)
    with Listener(host, port) as listener:
        listener.open(if_free=standby)
        configure_logging()
        names = {"localhost", "127.0.0.1", "::1", host, *hosts}
        allowed = names if hosts or listener.is_loopback else None
        access, max_streams = (origins, signing_keys, authenticate), _raise_file_limit() // 2
        app = app_for(runtime, admission, token, allowed, MAX_BODY_BYTES, max_streams, *access)
        server = _Server(_config(app), runtime, admission, listener)

        async def admit() -> None:
            await link.call(CountAwake())  # metrics are counted from the first call
            await runtime.bus.attach("*.finished", log_ending)
            admission.refusal = None

        async def hold_store() -> None:
            if waiting:
                await take_store(waiting)
                await waiting.start()
                await admit()
                await server.listen()
                log.info("took over")
            await displaced(runtime)
            raise StoreLocked("another process has taken over the store")

        if not waiting:
            await admit()
        with server.stopped_by_signals():
            # A token that the operator chose stays out of the output, which is often a log.
            secret = "" if given else f"#token={token}"
            print(f"greenroom console: {listener.url}{secret}", flush=True)
            await server.serve_beside(hold_store)


def _config(app: Gate) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,  # a query can hold the words of a search
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )


class _Server(uvicorn.Server):
    """uvicorn serves the connections that `listener` accepts, and has no socket of its own."""

    def __init__(
        self,
        config: uvicorn.Config,
        runtime: Runtime | Remote,
        admission: Admission,
        listener: Listener,
    ) -> None:
        super().__init__(config)
        config.load()
        self._runtime = runtime
        self._admission = admission
        self._listener = listener
        self._beside: asyncio.Task[None]

    async def serve_beside(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        """Serve until a signal or cancellation, or until `work` raises."""
        if self._listener.is_open:
            await self.listen()
        self._beside = beside = asyncio.create_task(work())
        serving = asyncio.create_task(self.serve([]))
        try:
            await asyncio.wait([serving, beside], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.should_exit, self._admission.refusal = True, STOPPING
            await serving
            if not self._listener.is_closed:  # uvicorn skips its shutdown if it had hardly begun
                await self.shutdown()
        if not beside.cancelled():
            beside.result()

    async def listen(self) -> None:
        protocol: Any = self.config.http_protocol_class
        await self._listener.accept(
            lambda: protocol(config=self.config, server_state=self.server_state, app_state={})
        )

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own would raise the signal again at the end, and so kill the process."""
        yield

    @contextmanager
    def stopped_by_signals(self) -> Iterator[None]:
        earlier = {}
        with suppress(ValueError):  # only the main thread is given signals
            for number in (signal.SIGINT, signal.SIGTERM):
                earlier[number] = signal.signal(number, self.handle_exit)
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Streams stay open while turns drain. The runtime's stop then ends every one of them."""
        state, runtime = self.server_state, self._runtime
        log.info("draining", connections=len(state.connections))
        self._beside.cancel()
        await asyncio.wait([self._beside])
        self._admission.refusal = STOPPING
        try:
            await self._listener.close()
            await self._admission.settle(_LAST_CALLS_SECONDS)
            await runtime.stop()
            if isinstance(runtime, Runtime):  # a standby may have it open, and not have started
                await runtime.journal.close()
        finally:
            if state.tasks:
                await asyncio.wait(state.tasks, timeout=_LAST_WRITES_SECONDS)
            await self._hang_up()
            await super().shutdown(sockets)
        log.info("stopped")

    async def _hang_up(self) -> None:
        """Close every connection, and leave no client in doubt about a request.

        A request may be on its way along a connection that looks idle. If that were just closed,
        the client could not tell whether the request had run. So it is refused in advance.
        """
        connections: list[Any] = list(self.server_state.connections)
        for each in connections:
            if each.cycle is None or each.cycle.response_complete:
                each.transport.pause_reading()
                each.transport.write(_LAST_REPLY)
        if connections:
            await asyncio.sleep(_LINGER_SECONDS)
        for each in connections:
            each.transport.abort()


def _raise_file_limit() -> int:
    """Allow as many open files as the system does, and say how many that is."""
    if sys.platform == "win32":
        return 16_384
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 65_536, 10_240):  # macOS reports no hard limit, and yet has one
        if wanted > soft:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return wanted
    return soft if soft > 0 else 65_536

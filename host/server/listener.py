"""The listening socket, which a standby may have to take over from the server before it."""

import asyncio
import errno
import ipaddress
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from greenroom.bus import GreenroomError

_BACKLOG = 4096
_ATTEMPTS, _PAUSE_SECONDS = 250, 0.02  # a killed server may lose its store before its port


class Listener:
    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self._family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket: socket.socket | None = None
        self._accepting: tuple[asyncio.Server, Callable[[], asyncio.Protocol]] | None = None
        self.is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._socket:
            self._socket.close()

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    @property
    def is_loopback(self) -> bool:
        return self._address.is_loopback

    @property
    def url(self) -> str:
        host = f"[{self._host}]" if ":" in self._host else self._host
        return f"http://{'127.0.0.1' if self._address.is_unspecified else host}:{self._port}/"

    @property
    def _address(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
        if self._socket:
            return ipaddress.ip_address(self._socket.getsockname()[0])
        found = socket.getaddrinfo(self._host or None, 0, self._family, flags=socket.AI_PASSIVE)
        return ipaddress.ip_address(found[0][4][0])

    def open(self, *, if_free: bool) -> None:
        """Listen, or raise `GreenroomError`. With `if_free`, a port in use is left for later."""
        where = (self._host, self._port)
        try:
            self._socket = opened = socket.create_server(
                where, family=self._family, backlog=_BACKLOG
            )
        except (OSError, OverflowError) as error:
            if if_free and getattr(error, "errno", None) == errno.EADDRINUSE:
                return
            raise GreenroomError(f"cannot listen on {self._host}:{self._port}: {error}") from None
        # Connections inherit this. asyncio sets it only on sockets that were made with IPPROTO_TCP.
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._port = opened.getsockname()[1]

    async def accept(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        """Begin to accept connections, unless it already does. It waits briefly for the port."""
        for left in reversed(range(_ATTEMPTS)):
            if not self._socket:
                self.open(if_free=left > 0)
            if self._socket:
                break
            await asyncio.sleep(_PAUSE_SECONDS)
        if self._socket and not self._accepting:
            loop = asyncio.get_running_loop()
            server = await loop.create_server(protocol, sock=self._socket, backlog=_BACKLOG)
            self._accepting = (server, protocol)

    async def close(self) -> None:
        """Free the port. Connections that the system has queued are served, and not reset."""
        self.is_closed = True
        if not (self._socket and self._accepting):
            return
        (server, protocol), loop = self._accepting, asyncio.get_running_loop()
        # asyncio sets up an accepted connection a round later, and fails if the server is closed.
        with suppress(NotImplementedError):  # the loop of Windows has no readers
            loop.remove_reader(self._socket.fileno())
        await asyncio.sleep(0)
        queued = []
        with suppress(OSError):
            while True:
                queued.append(self._socket.accept()[0])
        server.close()
        await asyncio.gather(*(loop.connect_accepted_socket(protocol, each) for each in queued))

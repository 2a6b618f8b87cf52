"""A runtime in another process, and `connect`, which reaches one over HTTP."""

import asyncio
import os
from typing import TYPE_CHECKING, Self

from greenroom.blocking import BlockingRuntime
from greenroom.bus import InvalidArgument
from greenroom.kernel import Node

from .bus import RemoteBus
from .caller import Caller
from .calls import Link
from .catalogue import RemoteSessions
from .errors import AccessDenied
from .runtime_calls import AgentInfo, GetAgents, GetTree
from .tenant import RemoteTenant
from .tenant_calls import RotateKey

if TYPE_CHECKING:
    from .http import HttpLink

_CALLBACK_SECONDS = 5.0


class Remote:
    """The session and bus calls of a `Runtime`, over any link."""

    def __init__(self, link: Link, patience: float = 0) -> None:
        self.link = link
        self._caller = Caller(link, patience)
        self.sessions = RemoteSessions(self._caller)
        self.bus = RemoteBus(self._caller)

    def tenant(self, name: str) -> RemoteTenant:
        """See `Runtime.tenant`. It also makes tokens."""
        return RemoteTenant(self._caller, self.bus, name)

    async def rotate_key(self, *, revoke: bool = False) -> None:
        """Have the server sign with a new key. With `revoke`, all earlier tokens stop working."""
        await self._caller.call(RotateKey(revoke))

    async def agents(self) -> list[AgentInfo]:
        """The default agent first."""
        return await self._caller.call(GetAgents())

    async def tree(self, sessions: int = 50) -> Node:
        """See `Runtime.tree`."""
        return await self._caller.call(GetTree(sessions))

    async def stop(self) -> None:
        """End the subscriptions, and stop trying again. The runtime itself goes on."""
        self._caller.give_up()
        await self.bus.stop(_CALLBACK_SECONDS)


class Client(Remote):
    """Use it with `async with`, or with `with` for calls that block."""

    def __init__(self, http: "HttpLink", patience: float) -> None:
        super().__init__(http, patience)
        self.loop: asyncio.AbstractEventLoop | None = None
        """The loop that it was started on."""
        self._http = http

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    def __enter__(self) -> BlockingRuntime:
        self._blocking = BlockingRuntime(self)
        return self._blocking.__enter__()

    def __exit__(self, *_: object) -> None:
        self._blocking.__exit__()

    async def start(self) -> None:
        """Check the address and the token, in one attempt."""
        if self.loop is not None:
            raise InvalidArgument("a client starts only once; connect() again")
        self.loop = asyncio.get_running_loop()
        self._http.open()
        try:
            await self._http.check()
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        try:
            await super().stop()
        finally:
            await self._http.close()


def connect(url: str, *, token: str | None = None, patience: float = 30.0) -> Client:
    """A client of `greenroom serve`, with the session and bus calls of a `Runtime`.

    Args:
        url: The server's address, or the console's link.
        token: Unless given, the one in the link, or else `GREENROOM_TOKEN`.
        patience: For how many seconds calls and streams wait for a server that has gone away.
    """
    from .http import HttpLink

    address, _, fragment = str(url).partition("#")
    token = token or fragment.partition("token=")[2] or os.environ.get("GREENROOM_TOKEN")
    if not token:
        raise AccessDenied(f"a token is needed for {address}; pass it, or set GREENROOM_TOKEN")
    return Client(HttpLink(address, token), patience)

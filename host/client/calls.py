"""The table of calls that cross a process boundary, and the `Link` that carries them.

A call is a struct of arguments that knows its HTTP route, the type of its reply, and how to run
on a `Runtime`. The server's routes, the OpenAPI document and every transport are drawn from it.
"""

from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar, get_args

from msgspec import Struct

if TYPE_CHECKING:
    from greenroom.runtime import Runtime

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
Q = TypeVar("Q", bound="type[Request]")

Batches = AsyncGenerator[list[R], None]
"""A stream's items. The first batch is empty, and says that the stream is open."""


class Route(Struct, frozen=True):
    method: str
    path: str
    """Each `{name}` is a field. The other fields go in the body if there is one, else the query."""
    status: int
    reply: Any
    """The type of the reply, or of a stream's items."""
    repeatable: bool
    """Running it a second time does no more than the first did."""
    keyed: bool = False
    """Its `key` field is stored. `Idempotency-Key` stands in for it, and no reply is kept."""

    @property
    def has_body(self) -> bool:
        return self.method not in ("GET", "DELETE")

    @property
    def path_fields(self) -> list[str]:
        return [part[1:-1] for part in self.path.split("/") if part.startswith("{")]


class Request(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The docstring of each subclass describes its route. One session's has a `session_id`."""

    route: ClassVar[Route]
    whole_runtime: ClassVar[bool] = False
    """Otherwise, when it is made for a tenant, it is run on that tenant's view."""


class Call(Request, Generic[R_co], frozen=True):
    """A request with one reply."""

    async def run(self, runtime: "Runtime") -> R_co:
        raise NotImplementedError


class Stream(Request, Generic[R], frozen=True):
    """A request whose reply comes in pieces: events, or text."""

    def run(self, runtime: "Runtime") -> Batches[R]:
        raise NotImplementedError


class Link(Protocol):
    """The way to a runtime, wherever it is.

    A link raises the runtime's own errors, `Unreachable` if a request surely did not arrive,
    and any other `RuntimeStopped` if it may have. With a `tenant`, a request acts within that one.
    """

    async def call(
        self, call: Call[R], key: str | None = None, again: bool = False, tenant: str | None = None
    ) -> R:
        """Calls with the same `key` act once. `again` says that this one may have run already."""

    def stream(self, stream: Stream[R], tenant: str | None = None) -> Batches[R]:
        """Closing the generator releases whatever the stream holds."""


class TenantLink:
    """A `Link` whose requests act within one tenant."""

    def __init__(self, link: Link, tenant: str) -> None:
        self._link = link
        self._tenant = tenant

    async def call(
        self, call: Call[R], key: str | None = None, again: bool = False, tenant: str | None = None
    ) -> R:
        return await self._link.call(call, key, again, self._tenant)

    def stream(self, stream: Stream[R], tenant: str | None = None) -> Batches[R]:
        return self._link.stream(stream, self._tenant)


TABLE: list[type[Request]] = []


def route(
    line: str, status: int = 200, *, repeatable: bool = True, keyed: bool = False, reply: Any = None
) -> Callable[[Q], Q]:
    """Enter a request in the table, at a `line` such as "GET /v1/agents".

    The type of its `reply` is the parameter of its base class, unless given.
    """

    def enter(kind: Q) -> Q:
        method, path = line.split()
        gives = reply or get_args(vars(kind)["__orig_bases__"][0])[0]
        kind.route = Route(
            method, path, 204 if gives is type(None) else status, gives, repeatable, keyed
        )
        TABLE.append(kind)
        return kind

    return enter

"""The port for tracing: the core says what work starts and how it ends, and a `Tracer` records it.

Context variables do not follow a mailbox, so a trace crosses one by hand: as a `Carrier` that is
stored with the input, or as a `Span` that the receiver enters.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Literal, TypeVar

from msgspec import Struct

from ..values.events import InputAccepted
from ..values.messages import NO_USAGE, ToolCall, Usage
from .agent import Agent
from .model import ModelReply, ModelRequest

T = TypeVar("T")

Carrier = dict[str, str]
"""A W3C trace context: `traceparent`, and perhaps `tracestate`."""


class Place(Struct, frozen=True):
    session_id: str
    turn_id: str | None
    incognito: bool


class Work(Struct, frozen=True):
    """What a span is about."""

    kind: Literal["turn", "request", "call", "step"]
    name: str
    """Of the agent, model, tool or step."""
    place: Place
    input: InputAccepted | ModelRequest | ToolCall | None = None
    agent: Agent | None = None
    """A turn's, if this runtime has it."""


class Ended(Struct, frozen=True):
    """How work ended. Only `output` and `error` can hold content."""

    outcome: str
    error_type: str | None = None
    error: str | None = None
    output: str | ModelReply | None = None
    usage: Usage = NO_USAGE

    @classmethod
    def by(cls, error: BaseException, usage: Usage = NO_USAGE) -> "Ended":
        if isinstance(error, asyncio.CancelledError):
            return cls("interrupted", usage=usage)
        return cls("error", type(error).__name__, str(error), usage=usage)


class Span(ABC):
    """No method raises."""

    tracer: "Tracer"
    place: Place

    @abstractmethod
    def enter(self) -> Callable[[], None]:
        """Become `current`, and the parent of new spans. Returns a function that undoes that."""

    @abstractmethod
    def end(self, ended: Ended) -> None: ...


class Tracer(ABC):
    """What a plugin provides in order to trace a runtime. No method raises."""

    @abstractmethod
    def carrier(self) -> Carrier | None:
        """The trace context to store with an input that the running code sends."""

    @abstractmethod
    def start(self, work: Work) -> Span:
        """Start a turn's span under its input's carrier, and any other under the current span."""


current: ContextVar[Span | None] = ContextVar("span", default=None)

received: ContextVar[Carrier | None] = ContextVar("received trace", default=None)
"""The trace context of the HTTP request that is being served."""


def receive(headers: Mapping[str, str]) -> None:
    """Set `received` from a request's headers."""
    names = ("traceparent", "tracestate") if "traceparent" in headers else ()
    received.set({name: headers[name] for name in names if name in headers})


def step(name: str, work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    """Call a step's function, in a span of its own if its run is being traced."""
    return _traced_step(run, name, work) if (run := current.get()) else work()


async def _traced_step(run: Span, name: str, work: Callable[[], Awaitable[T]]) -> T:
    span = run.tracer.start(Work("step", name, run.place))
    leave = span.enter()
    try:
        value = await work()
    except BaseException as error:
        span.end(Ended.by(error))
        raise
    finally:
        leave()
    span.end(Ended("ok"))
    return value

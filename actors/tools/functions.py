"""Tools made of Python functions: async ones, blocking ones and durable ones."""

from collections.abc import Callable, Hashable
from contextvars import copy_context
from functools import partial
from inspect import iscoroutine
from typing import Any, TypedDict, Unpack

import msgspec
import pykka
from msgspec import Struct

from greenroom.bus import InvalidArgument
from greenroom.kernel import Child

from ..ports.runs import RunLog
from ..ports.tools import Context, DurableContext, NeedsApproval, Tool, takes
from .lazy import awaited, drained
from .signature import Signature

Order = str | Callable[[dict[str, Any], Context[Any]], Hashable | None] | None


class ToolOptions(TypedDict, total=False):
    approval: NeedsApproval
    idempotent: bool
    timeout: float | None
    concurrency: int
    order: Order


class Raised(Struct, frozen=True):
    """A worker's answer when the work failed but the worker itself is sound."""

    error: BaseException


class FunctionTool(Tool):
    """An async function. The tool can still be called like the function."""

    def __init__(
        self, function: Callable[..., Any], signature: Signature, **options: Unpack[ToolOptions]
    ) -> None:
        common: dict[str, Any] = dict(options)
        self.order: Order = common.pop("order", None)
        super().__init__(signature.spec, **common)
        # A function that reads one parameter, as `SameFile` does, names it as `parameter`.
        reads = getattr(self.order, "parameter", None) if callable(self.order) else self.order
        if reads not in (None, *signature.names) or (
            callable(self.order) and not takes(self.order, "arguments", "context")
        ):
            raise InvalidArgument(
                f"order of tool {self.name!r} must name one of its parameters "
                f"({', '.join(signature.names)}), or take (arguments, context)"
            )
        self.function = function
        self.signature = signature
        self.returns = signature.returns
        self.__doc__ = function.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def parse(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self.signature.parse(arguments)

    @property
    def is_ordered(self) -> bool:
        return self.order is not None

    def order_key(self, arguments: Any, context: Context[Any]) -> Hashable | None:
        if self.order is None:
            return None
        key = self.order(arguments, context) if callable(self.order) else arguments.get(self.order)
        try:
            hash(key)
        except TypeError:
            return msgspec.json.encode(key, enc_hook=repr, order="sorted")
        return key

    def bound(self, arguments: Any, context: Context[Any]) -> Callable[[], Any]:
        """The call, ready to be made."""
        args, kwargs = self.signature.bind(arguments, context)
        return partial(self.function, *args, **kwargs)

    async def run(self, arguments: Any, context: Context[Any]) -> object:
        return await awaited(self.bound(arguments, context))


class DurableTool(FunctionTool):
    """An async function that takes a `Run`."""

    durable = True

    async def run_durably(self, arguments: Any, context: Context[Any], log: RunLog) -> object:
        def call(run: Context[Any]) -> Any:
            return awaited(self.bound(arguments, run))

        kind = self.signature.context_type
        assert issubclass(kind, DurableContext)
        return await kind.execute(call, context, log)


class FunctionWorker(pykka.ThreadingActor):
    def on_receive(self, message: Callable[[], object]) -> object:
        try:
            return message()
        except BaseException as error:
            return Raised(error)


class BlockingTool(FunctionTool):
    """A plain function, run on a pool of threads. A thread cannot be stopped, only abandoned."""

    worker = Child(FunctionWorker, name="worker", shutdown=0.1)
    interruptible = False

    def request(self, arguments: Any, context: Context[Any]) -> object:
        return partial(copy_context().run, _call_blocking, self.bound(arguments, context))


def _call_blocking(call: Callable[[], object]) -> object:
    value = call()
    # An async function behind a plain decorator has yet to begin, and will run on the loop.
    return awaited(lambda: value) if iscoroutine(value) else drained(value)

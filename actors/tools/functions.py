"""Tools made of Python functions: async ones, blocking ones and durable ones."""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any, TypedDict, Unpack

import pykka
from msgspec import Struct

from greenroom.kernel import Child

from ..ports.runs import RunLog
from ..ports.tools import Context, DurableContext, NeedsApproval, Tool
from .signature import Signature


class ToolOptions(TypedDict, total=False):
    approval: NeedsApproval
    idempotent: bool
    timeout: float | None
    concurrency: int


class Raised(Struct, frozen=True):
    """A worker's answer when the work failed but the worker itself is sound."""

    error: BaseException


class FunctionTool(Tool):
    """An async function. The tool can still be called like the function."""

    def __init__(
        self, function: Callable[..., Any], signature: Signature, **options: Unpack[ToolOptions]
    ) -> None:
        super().__init__(signature.spec, **options)
        self.function = function
        self.signature = signature
        self.returns = signature.returns
        self.__doc__ = function.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def parse(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self.signature.parse(arguments)

    async def run(self, arguments: Any, context: Context[Any]) -> object:
        return await self.function(**self.signature.with_context(arguments, context))


class DurableTool(FunctionTool):
    """An async function that takes a `Run`."""

    durable = True

    async def run_durably(self, arguments: Any, context: Context[Any], log: RunLog) -> object:
        def call(run: Context[Any]) -> Any:
            return self.function(**self.signature.with_context(arguments, run))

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
        arguments = self.signature.with_context(arguments, context)
        return partial(copy_context().run, partial(self.function, **arguments))

"""One tool call of a framework, as a tool that the session can run."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context as Variables
from contextvars import copy_context
from typing import Any

from msgspec import Struct

from greenroom.actors import Context, Image, RunOutput, Tool, ToolError, ToolSpec, tracing
from greenroom.kernel import Limits

from ..loops.stored_errors import stored


class Returned(Struct, frozen=True):
    """What became of a call that ran."""

    value: Any
    """JSON from which the adapter can make the framework's result again."""
    text: str
    """The result as `messages()` and events show it."""
    failed: bool = False
    """The outcome is `error`. So is that of a tool which has paused, to be started again."""
    images: Sequence[Image] = ()


class NoResult(Struct, frozen=True):
    """The call was denied, or was cut off. The model is to be told `text` as a failure."""

    outcome: str
    text: str


class Call(Struct, frozen=True, kw_only=True):
    name: str
    arguments: dict[str, Any]
    """JSON. Hooks and approvers see it, and may change it."""
    body: Callable[[dict[str, Any]], Awaitable[Returned]]
    """Runs the tool with the arguments as they then are, in the caller's context variables."""
    id: str | None = None
    """The model's id for the call. Without one, it is known by its count in its scope."""
    scope: str = ""
    """Where in the agent it is made, for a framework that has parallel branches."""
    check: Callable[[dict[str, Any]], object] | None = None
    """Raises for changed arguments that do not fit. Without it, edits must fit `schema`."""
    schema: dict[str, Any] = {}
    needs_approval: bool = False
    """The framework's own setting asks for one."""
    threaded: bool = False
    """The body runs on a thread, which a cancel cannot stop."""
    timeout: float | None = None


class CallTool(Tool):
    """Made for each call, since the framework's context of the call is in its body."""

    has_opaque_results = True
    raised: Exception | None = None

    def __init__(self, call: Call, variables: Variables, limits: Limits, **options: Any) -> None:
        super().__init__(ToolSpec("call", "", call.schema), timeout=call.timeout, **options)
        self.name = call.name  # a framework's names need not be ones that every provider accepts
        self.group, self.interruptible = CallTool, not call.threaded
        self._call, self._variables, self._limits = call, variables, limits

    def parse(self, arguments: dict[str, Any]) -> Any:
        if self._call.check and arguments != self._call.arguments:
            try:
                self._call.check(arguments)
            except Exception as error:
                raise ToolError(f"Invalid arguments: {error}") from None
        return arguments

    async def run(self, arguments: Any, context: Context[Any]) -> RunOutput:
        for variable, value in copy_context().items():  # the session's own, for any running tool
            if variable not in self._variables:
                self._variables.run(variable.set, value)
        if span := tracing.current.get():
            self._variables.run(span.enter)
        return await asyncio.create_task(self._run(arguments), context=self._variables)

    async def _run(self, arguments: dict[str, Any]) -> RunOutput:
        try:
            it = await self._call.body(arguments)
        except Exception as error:
            self.raised, kept = error, stored(error, self._limits)
            value = {"raised": kept.message, "details": kept.details}
            return RunOutput(f"{type(error).__name__}: {error}", error=True, value=value)
        return RunOutput(it.text, it.images, error=it.failed, value={"value": it.value})

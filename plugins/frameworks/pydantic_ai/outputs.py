"""An agent's output: its types, and its functions and validators as stored steps."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, reduce
from operator import or_
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import msgspec
from pydantic import TypeAdapter
from pydantic_ai import DeferredToolRequests, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.output import NativeOutput, OutputContext, PromptedOutput, TextOutput, ToolOutput

from ..turn import HostedTurn
from . import results


class OutputTypes:
    """The types that a run with this `output_type` can end with."""

    def __init__(self, spec: Any) -> None:
        self._kinds = [kind for kind in _kinds(spec) if kind is not DeferredToolRequests]
        self.structured: Any = None
        """Their union, if each is known and none is text."""
        if not any(kind in (str, Any, NoneType) or _is_schema(kind) for kind in self._kinds):
            with suppress(TypeError):
                self.structured = reduce(or_, self._kinds)

    @cached_property
    def _adapters(self) -> list[TypeAdapter[Any]]:
        adapters: list[TypeAdapter[Any]] = []
        for kind in (*self._kinds, Any):
            with suppress(Exception):  # an output function may return any class
                adapters.append(TypeAdapter(kind))
        return adapters

    def dump(self, value: Any) -> dict[str, Any] | None:
        """None if none of the types would give `value` back."""
        for number, adapter in enumerate(self._adapters):
            with suppress(Exception):
                text = adapter.dump_json(value, by_alias=True, round_trip=True, warnings="error")
                if adapter.validate_json(text) == value:
                    return {"type": number, "output": msgspec.json.decode(text)}
        return None

    def load(self, dumped: dict[str, Any]) -> Any:
        return self._adapters[dumped["type"]].validate_json(msgspec.json.encode(dumped["output"]))


class StoredOutput(AbstractCapability[Any]):
    def __init__(self, turn: HostedTurn, types: OutputTypes, has_validators: bool) -> None:
        self._turn = turn
        self._types = types
        self._has_validators = has_validators

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def wrap_output_process(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> Any:
        if ctx.partial_output or not (self._has_validators or output_context.has_function):
            return await handler(output)
        made: list[Any] = []

        async def process() -> dict[str, Any] | None:
            try:
                made.append(await handler(output))
            except results.STEERING as error:
                return {"raised": results.raised(error).value}
            return self._types.dump(made[0])

        call = output_context.tool_call
        stored = await self._turn.step("output", process, call.tool_call_id if call else "")
        if made:
            return made[0]
        if stored is None:  # it could not be stored, so it is made again
            return await handler(output)
        if "raised" in stored:
            return results.restored(stored["raised"])
        return self._types.load(stored)


def _kinds(spec: Any) -> Iterator[Any]:
    if isinstance(spec, ToolOutput):
        yield from _kinds(spec.output)
    elif isinstance(spec, (NativeOutput, PromptedOutput)):
        yield from _kinds(spec.outputs)
    elif isinstance(spec, TextOutput):
        yield from _kinds(spec.output_function)
    elif get_origin(spec) in (Union, UnionType):
        yield from _kinds(get_args(spec))
    elif isinstance(spec, Sequence) and not isinstance(spec, str):
        for each in spec:
            yield from _kinds(each)
    elif inspect.isroutine(spec):
        try:
            returns = get_type_hints(spec).get("return", Any)
        except NameError:
            returns = Any
        yield from _kinds(returns)
    elif spec is None:
        yield NoneType
    else:
        yield spec if isinstance(spec, type) or get_origin(spec) else Any


def _is_schema(kind: Any) -> bool:
    """Whether it is a `StructuredDict`, whose values are plain dicts."""
    is_class = isinstance(kind, type) and issubclass(kind, dict)
    return is_class and hasattr(kind, "__get_pydantic_json_schema__")

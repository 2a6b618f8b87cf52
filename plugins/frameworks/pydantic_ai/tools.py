"""Passes each tool call through the turn."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from pydantic_ai import CallDeferred, RunContext, ToolDefinition, ToolFailed
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

from ..calls import Call, NoResult, Returned
from ..turn import HostedTurn, current
from . import results
from .deferrals import Deferrals
from .private import is_threaded


class StoredCalls(AbstractCapability[Any]):
    """Outermost, so that it also sees the tools which other capabilities add or rename."""

    def __init__(self, turn: HostedTurn, deferrals: Deferrals) -> None:
        self.turn = turn
        self.deferrals = deferrals
        self._validated: dict[str | None, tuple[ToolCallPart, dict[str, Any]]] = {}

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[AbstractCapability])

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _StoredToolset(toolset, self)

    async def after_tool_validate(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
    ) -> dict[str, Any]:
        self._validated[call.tool_call_id] = call, dict(args)
        return args

    def arguments(self, id: str | None, validated: dict[str, Any]) -> dict[str, Any]:
        """As the model wrote them, unless one of the agent's hooks has changed them since."""
        call, earlier = self._validated.get(id, (None, None))
        if call and earlier == validated:
            return call.args_as_dict()
        return dict(results.plain(validated))


@dataclass
class _StoredToolset(WrapperToolset[Any]):
    calls: StoredCalls

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        turn, deferrals = self.calls.turn, self.calls.deferrals
        if current.get() is not turn:  # one tool calls another, as part of its own call
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        written = self.calls.arguments(ctx.tool_call_id, tool_args)

        def validate(arguments: dict[str, Any]) -> Any:
            text = msgspec.json.encode(arguments)
            return tool.args_validator.validate_json(text, context=ctx.validation_context)

        async def body(arguments: dict[str, Any]) -> Returned:
            context, validated = ctx, tool_args
            if turn.always_asks(name):  # so the tool need not ask for a second approval
                context = replace(ctx, tool_call_approved=True)
            try:
                if arguments != written:
                    validated = validate(arguments)
                    check = tool.args_validator_func
                    if check and inspect.isawaitable(checking := check(context, **validated)):
                        await checking
                result = await self.wrapped.call_tool(name, validated, context, tool)
            except results.STEERING as error:
                return results.raised(error)
            return results.returned(result)

        call = Call(
            name=name,
            arguments=written,
            body=body,
            id=ctx.tool_call_id,
            check=validate,
            schema=tool.tool_def.parameters_json_schema,
            needs_approval=deferrals.needs_approval(ctx),
            threaded=is_threaded(tool),
        )
        outcome = await turn.call(call)
        if isinstance(outcome, NoResult):
            raise ToolFailed(outcome.text)
        try:
            return results.restored(outcome.value)
        except CallDeferred as deferred:
            if not ctx.tool_call_approved:
                raise
            # The framework offers a call to its handlers only once, and that was for the approval.
            return await deferrals.ask(ctx.run_step, call.id, name, written, deferred.metadata)

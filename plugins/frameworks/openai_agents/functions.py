"""A call of a function tool, an MCP tool or an agent used as a tool, as a call of the session.

The SDK runs a copy of the tool that has no approval, timeout or guardrails. The timeout and the
guardrails apply inside the call instead: after any approval, to the arguments as they then are, and
before the result is stored.
"""

from copy import copy
from functools import partial
from inspect import isawaitable
from typing import Any

import msgspec
from agents import (
    Agent,
    FunctionTool,
    ModelBehaviorError,
    RunConfig,
    RunState,
    ToolInputGuardrailData,
    ToolOutputGuardrailData,
)
from agents.tool_context import ToolContext

from ..calls import Call, NoResult, Returned
from ..turn import HostedTurn
from . import internals
from .approvals import parsed, refusal
from .guardrails import rejection
from .values import returned, value_of


def hosted_function_tool(
    tool: FunctionTool, agent: Agent[Any], turn: HostedTurn, config: RunConfig
) -> FunctionTool:
    async def on_invoke_tool(context: ToolContext[Any], arguments: str) -> Any:
        return await _FunctionCall(tool, agent, turn, config, context, arguments).result()

    twin = internals.copy_tool(tool)
    twin.on_invoke_tool, twin.needs_approval, twin.timeout_seconds = on_invoke_tool, False, None
    twin.tool_input_guardrails = twin.tool_output_guardrails = None
    internals.let_failures_through(twin)
    return twin


class _FunctionCall(msgspec.Struct):
    tool: FunctionTool
    agent: Agent[Any]
    turn: HostedTurn
    config: RunConfig
    """The user's own, for any run that the tool starts."""
    context: ToolContext[Any]
    text: str
    """The arguments as the model wrote them."""

    async def result(self) -> Any:
        tool, context = self.tool, self.context
        await self._check_enabled()
        needs_approval = await internals.needs_approval(tool, context, self.text)
        if needs_approval and (message := await self._rejection_before_approval()) is not None:
            return self._failure(message)
        call = Call(
            name=tool.name,
            arguments=self._arguments(),
            body=self._run,
            id=context.tool_call_id,
            schema=tool.params_json_schema,
            needs_approval=needs_approval,
            threaded=internals.is_threaded(tool),
        )
        result, pauses = await self.turn.call(call), 0
        while isinstance(result, Returned) and "paused" in result.value:
            pauses += 1
            result = await self._resume(call, result.value, f"{call.id}/{pauses}")
        if isinstance(result, NoResult):
            return self._failure(result.text)
        value = value_of(result.value, tool)
        return self._failure(value) if result.failed else value

    def _arguments(self) -> dict[str, Any]:
        return given if (given := parsed(self.text)) is not None else {"input": self.text}

    def _failure(self, text: Any) -> Any:
        internals.mark_as_failure(self.context)
        return text

    async def _check_enabled(self) -> None:
        """The SDK checks again before a call, but only for the tool objects that the agent has."""
        if callable(self.tool.is_enabled):
            enabled = self.tool.is_enabled(self.context, self.agent)
            if not (await enabled if isawaitable(enabled) else enabled):
                raise ModelBehaviorError(
                    f"Tool {self.tool.name} is currently disabled for agent {self.agent.name}."
                )

    async def _rejection_before_approval(self) -> Any:
        guardrails, settings = self.tool.tool_input_guardrails, self.config.tool_execution
        if not (guardrails and settings and settings.pre_approval_tool_input_guardrails):
            return None
        data = ToolInputGuardrailData(self.context, self.agent)
        work = partial(rejection, guardrails, data, "tool input")
        return await self.turn.step("guardrail", work, self.context.tool_call_id)

    def _context_for(self, arguments: dict[str, Any]) -> ToolContext[Any]:
        context = copy(self.context)
        context.run_config = self.config
        if arguments != self._arguments():
            context.tool_arguments = text = msgspec.json.encode(arguments).decode()
            if context.tool_call:
                context.tool_call = context.tool_call.model_copy(update={"arguments": text})
        return context

    async def _run(self, arguments: dict[str, Any]) -> Returned:
        context = self._context_for(arguments)
        data = ToolInputGuardrailData(context, self.agent)
        message = await rejection(self.tool.tool_input_guardrails, data, "tool input")
        return await self._invoke(context) if message is None else returned(message, failed=True)

    async def _invoke(self, context: ToolContext[Any]) -> Returned:
        tool = self.tool
        output, failed = await internals.invoke(tool, context, context.tool_arguments)
        if internals.inner_agent(tool) and (state := internals.take_paused_run(context)):
            return _paused(state, context.tool_arguments)
        data = ToolOutputGuardrailData(context, self.agent, output)
        message = await rejection(tool.tool_output_guardrails, data, "tool output")
        return returned(output, failed) if message is None else returned(message, failed=True)

    async def _resume(self, call: Call, pause: dict[str, Any], id: str) -> Returned | NoResult:
        """Ask for the approvals that the inner agent waits for, then go on in a new call."""
        refusals = [
            await refusal(self.turn, f"{id}/{place}", name, arguments)
            for place, (name, arguments) in enumerate(pause["calls"])
        ]

        async def go_on(arguments: dict[str, Any]) -> Returned:
            context, agent = self._context_for(arguments), internals.inner_agent(self.tool)
            assert agent
            state = await RunState.from_json(
                agent, pause["paused"], context_override=context.context
            )
            for item, reason in zip(state.get_interruptions(), refusals, strict=True):
                if reason is None:
                    state.approve(item)
                else:
                    state.reject(item, rejection_message=reason)
            internals.resume_in_next_call(context, state)
            return await self._invoke(context)

        changes = {"body": go_on, "id": id, "arguments": parsed(pause["arguments"])}
        return await self.turn.call(msgspec.structs.replace(call, needs_approval=False, **changes))


def _paused(state: RunState[Any], arguments: str) -> Returned:
    calls = [(item.name, item.arguments) for item in state.get_interruptions()]
    stored = state.to_json(context_serializer=lambda deps: {})
    stored["context"]["context"] = {}  # the deps are given again, and may hold secrets
    text = f"Paused for the approval of: {', '.join(str(name) for name, _ in calls)}."
    return Returned({"paused": stored, "calls": calls, "arguments": arguments}, text, failed=True)

"""Every use of a name that the SDK does not export. Each has a contract test."""

from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    Handoff,
    Model,
    ModelResponse,
    ModelSettings,
    RunState,
    Usage,
    agent_tool_state,
)
from agents import tool as tools
from agents import usage as usages
from agents.mcp import util as mcp_util
from agents.mcp._compat import result_is_error
from agents.models.fake_id import FAKE_RESPONSES_ID
from agents.tool_context import ToolContext
from agents.util._approvals import evaluate_function_tool_approval

FAKE_ID = FAKE_RESPONSES_ID
"""The id of every item that comes from Chat Completions."""

_failures: ContextVar[list[object]] = ContextVar("failures of this call")


# Models


class Delegating(Model):
    """Passes on all that the runner asks of a model besides its replies."""

    wrapped: Model

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped":
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def get_default_model_settings(self) -> ModelSettings | None:
        return self.wrapped.get_default_model_settings()

    def get_retry_advice(self, request: Any) -> Any:
        return self.wrapped.get_retry_advice(request)

    def _get_request_settings(self, settings: ModelSettings, **request: Any) -> ModelSettings:
        return self.wrapped._get_request_settings(settings, **request)

    async def _cleanup_on_run_end(self, owner: object) -> None:
        await self.wrapped._cleanup_on_run_end(owner)


def base_url(model: Model) -> str:
    client = getattr(model, "_client", None)
    return str(getattr(client or model, "base_url", None) or "").rstrip("/")


def streamed_reply(response: Any, output: list[Any]) -> ModelResponse:
    """What `get_response` would have returned, from a stream's completed response."""
    usage = usages._response_usage_to_usage(response.usage) if response.usage else Usage(requests=1)
    reply = ModelResponse([], usage, None if response.id == FAKE_ID else response.id)
    reply.output, reply.request_id = output, getattr(response, "_request_id", None)
    reply.raw_usage = getattr(response, usages._RAW_USAGE_ATTRIBUTE, None)
    return reply


def usage_of_failure(error: Exception) -> Usage | None:
    """What a reply cost that the SDK rejects, such as one that was cut short."""
    return getattr(error, "_terminal_usage", None)


# Handoffs


def handoff_target(handoff: Handoff[Any, Any]) -> Any:
    """The agent, if `handoff()` made it."""
    return handoff._agent_ref() if handoff._agent_ref else None


# Function tools


def copy_tool(tool: FunctionTool) -> FunctionTool:
    """`copy.copy` would copy and check the whole schema, for each tool in each request."""
    twin = object.__new__(type(tool))
    vars(twin).update(vars(tool))
    return twin


def let_failures_through(tool: FunctionTool) -> None:
    """Otherwise the SDK turns a cancelled call into text, and asks the model again."""
    tools.set_function_tool_failure_error_function(tool, None)


def is_threaded(tool: FunctionTool) -> bool:
    return bool(getattr(tool.on_invoke_tool, tools._SYNC_FUNCTION_TOOL_MARKER, False))


async def needs_approval(tool: FunctionTool, context: ToolContext[Any], arguments: str) -> bool:
    """By the SDK's own rule, which asks for one if the tool's function cannot judge the call."""
    if isinstance(tool.needs_approval, bool):
        return tool.needs_approval
    verdict = await evaluate_function_tool_approval(tool, context, arguments, context.tool_call_id)
    return verdict.outcome != "invoke"


async def invoke(tool: FunctionTool, context: ToolContext[Any], arguments: str) -> tuple[Any, bool]:
    """Run the tool with its timeout. Returns its output, and whether that describes a failure."""
    twin = copy_tool(tool)
    failures: list[object] = []

    def noting(handler: Any) -> Any:
        def note(*details: Any) -> Any:
            failures.append(details)
            return handler(*details)

        return note

    if isinstance(tool.on_invoke_tool, tools._FailureHandlingFunctionToolInvoker):
        twin.on_invoke_tool = invoker = copy(tool.on_invoke_tool)
        invoker._on_handled_error = noting(invoker._on_handled_error)
    _failures.set(failures)  # each call has its own context
    if tool.timeout_error_function:
        twin.timeout_error_function = noting(tool.timeout_error_function)
    result = await tools._invoke_function_tool_with_metadata(
        function_tool=twin, context=context, arguments=arguments
    )
    return result.output, result.is_sdk_generated_error or bool(failures)


def mark_as_failure(context: ToolContext[Any]) -> None:
    """The call's output is an error's text, which need not fit the tool's output schema."""
    setattr(context, tools._DEFAULT_FAILURE_HANDLED_ATTR, True)


# MCP


class WatchedServer:
    """Stands for a server, to see a result that it marks as an error. The SDK drops that mark."""

    def __init__(self, server: Any) -> None:
        self.wrapped = server

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.wrapped)

    async def call_tool(self, *arguments: Any, **options: Any) -> Any:
        # The server checks a tool's definition against the approved one only if it is named here.
        invocation: Any = mcp_util._mcp_invocation_tool.get()
        if invocation and invocation.server is self:
            mcp_util._mcp_invocation_tool.set(replace(invocation, server=self.wrapped))
        result = await self.wrapped.call_tool(*arguments, **options)
        if result_is_error(result):
            _failures.get([]).append(result)
        return result


# Agents as tools


def inner_agent(tool: FunctionTool) -> Agent[Any] | None:
    agent: Agent[Any] | None = tool._agent_instance
    return agent


def take_paused_run(context: ToolContext[Any]) -> RunState[Any] | None:
    """The inner run, if it has stopped for approvals. The outer run then does not see them."""
    assert context.tool_call
    scope = agent_tool_state.get_agent_tool_state_scope(context)
    result = agent_tool_state.consume_agent_tool_run_result(context.tool_call, scope_id=scope)
    return result.to_state() if result and result.interruptions else None


def resume_in_next_call(context: ToolContext[Any], state: RunState[Any]) -> None:
    assert context.tool_call
    scope = agent_tool_state.get_agent_tool_state_scope(context)
    agent_tool_state.record_agent_tool_resume_state(
        context.tool_call, state, scope_id=scope, approval_items=state.get_interruptions()
    )

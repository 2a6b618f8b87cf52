"""Approvals for calls that are run elsewhere: by the provider, or by an agent inside a tool."""

from copy import copy
from inspect import isawaitable
from typing import Any, cast

import msgspec
from agents import HostedMCPTool, MCPToolApprovalFunctionResult, MCPToolApprovalRequest

from ..calls import Call, NoResult, Returned
from ..turn import HostedTurn


def parsed(arguments: str | None) -> dict[str, Any] | None:
    """None unless the model wrote a JSON object, or nothing."""
    try:
        return msgspec.json.decode(arguments or "{}", type=dict[str, Any])
    except (ValueError, msgspec.MsgspecError, RecursionError):
        return None


async def refusal(turn: HostedTurn, id: str, name: str, arguments: str | None) -> str | None:
    """Ask for approval, as a call that does nothing itself. Returns None, or why it may not run."""

    async def body(arguments: dict[str, Any]) -> Returned:
        return Returned(None, "Approved.")

    def check(arguments: dict[str, Any]) -> None:
        raise ValueError(f"those of {name!r} cannot be changed; approve the call or deny it")

    shown = given if (given := parsed(arguments)) is not None else {"input": arguments}
    call = Call(name=name, arguments=shown, body=body, id=id, check=check, needs_approval=True)
    result = await turn.call(call)
    return result.text if isinstance(result, NoResult) else None


def hosted_mcp_tool(tool: HostedMCPTool, turn: HostedTurn) -> HostedMCPTool:
    """The tool's own `on_approval_request` decides, as a step. Without one, a person does."""

    async def decide(request: MCPToolApprovalRequest) -> MCPToolApprovalFunctionResult:
        async def own_verdict() -> Any:
            assert tool.on_approval_request
            verdict = tool.on_approval_request(request)
            return await verdict if isawaitable(verdict) else verdict

        data = request.data
        if tool.on_approval_request:
            stored = await turn.step("MCP approval", own_verdict, data.id)
            return cast(MCPToolApprovalFunctionResult, stored)
        reason = await refusal(turn, data.id, data.name, data.arguments)
        return {"approve": True} if reason is None else {"approve": False, "reason": reason}

    twin = copy(tool)
    twin.on_approval_request = decide
    return twin

"""Pydantic AI's deferred calls, as the session's approvals and questions.

The framework is told at once that a call is approved. The call then goes to the session marked as
needing approval, and waits there, so it can be edited or denied like any other.
"""

import asyncio
from typing import Any

import msgspec
from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolReturn
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering

from ..turn import HostedTurn, current
from .results import plain


class Deferrals(AbstractCapability[Any]):
    """Innermost, so it gets only the calls that the agent's own handlers have left."""

    def __init__(self, turn: HostedTurn) -> None:
        self._turn = turn
        self._unapproved: set[tuple[int, str | None]] = set()

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def needs_approval(self, ctx: RunContext[Any]) -> bool:
        return (ctx.run_step, ctx.tool_call_id) in self._unapproved

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if current.get() is not self._turn:  # inside a tool, where nothing would hold the call
            return None
        self._unapproved.update((ctx.run_step, call.tool_call_id) for call in requests.approvals)
        answers = {}
        async with asyncio.TaskGroup() as questions:
            for call in requests.calls:
                id = call.tool_call_id
                details = call.tool_name, call.args_as_dict(), requests.metadata.get(id)
                answers[id] = questions.create_task(self.ask(ctx.run_step, id, *details))
        results = {id: ToolReturn(answer.result()) for id, answer in answers.items()}
        return requests.build_results(calls=dict(results), approve_all=True)

    async def ask(
        self, step: int, id: str | None, name: str, arguments: dict[str, Any], metadata: Any
    ) -> Any:
        """Ask for the result of a call that is made elsewhere."""
        prompt = f"What is the result of {name} {_json(arguments)}?"
        if metadata:
            prompt += f"\nMetadata: {_json(metadata)}"
        return await self._turn.ask(f"{step}:{id}", prompt)


def _json(value: Any) -> str:
    return msgspec.json.encode(plain(value)).decode()

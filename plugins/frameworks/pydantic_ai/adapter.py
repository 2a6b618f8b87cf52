"""A turn as one `agent.run`."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from pydantic_ai import DeferredToolRequests
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.messages import ModelRequest
from pydantic_core import to_jsonable_python

from greenroom.actors import TurnFailed
from greenroom.bus import InvalidArgument

from ..adapter import Adapter, Ending
from ..turn import HostedTurn
from .converting import converted, user_content
from .deferrals import Deferrals
from .history import History
from .listing import tool_names
from .models import StoredRequests
from .outputs import OutputTypes, StoredOutput
from .private import has_output_validators
from .tools import StoredCalls

_OWNED = {
    "user_prompt": "it is the text that is sent",
    "message_history": "the session keeps the history",
    "conversation": "the session keeps the history",
    "conversation_id": "it is the session's id",
    "run_id": "each turn needs its own",
    "deferred_tool_results": "answer the session's approvals and questions",
    "deps": "use deps= of hosted()",
    "usage": "each session counts its own",
    "cancellation_token": "cancel the turn",
    "timeout": "it would count waits for approval, and start again after a restart",
    "infer_name": "use name= of hosted()",
}
"""The arguments of `agent.run` that are refused, and why."""


class FrameworkAdapter(Adapter):
    def __init__(self, agent: Any, options: Mapping[str, Any]) -> None:
        if not isinstance(agent, AbstractAgent):
            raise InvalidArgument(
                f"hosted() takes an Agent of Pydantic AI, not its {type(agent).__qualname__}"
            )
        _check(options)
        self._agent: AbstractAgent[Any, Any] = agent
        self._options = dict(options)
        self._capabilities = tuple(self._options.pop("capabilities", None) or ())
        self._types = OutputTypes(options.get("output_type") or agent.output_type)
        self.name, self.description = agent.name, agent.description or ""
        self.output = self._types.structured

    def tool_names(self) -> tuple[Collection[str], bool]:
        toolsets = [*self._agent.toolsets, *(self._options.get("toolsets") or ())]
        names, complete = tool_names(toolsets, [self._agent.root_capability, *self._capabilities])
        return names, complete and not self._options.get("spec")

    async def run(self, turn: HostedTurn) -> Ending:
        agent, prompt = self._agent, user_content(turn.input)
        history, added = History(turn.saved), converted(turn.unsaved)
        if added and not history.messages:  # only an empty history is given the system prompts
            parts = await agent.system_prompt_parts(
                deps=turn.deps, model=self._options.get("model"), prompt=prompt
            )
            if parts:
                added.insert(0, ModelRequest(parts))
        deferrals = Deferrals(turn)
        result = await agent.run(
            prompt,
            message_history=[*history.messages, *added],
            conversation_id=turn.context.session_id,
            deps=turn.deps,
            infer_name=False,
            capabilities=[
                StoredCalls(turn, deferrals),
                *self._capabilities,
                deferrals,
                StoredRequests(turn),
                StoredOutput(turn, self._types, has_output_validators(agent)),
            ],
            **self._options,
        )
        output = result.output
        if isinstance(output, DeferredToolRequests):
            names = sorted({call.tool_name for call in (*output.approvals, *output.calls)})
            raise TurnFailed(f"the call of {', '.join(names)} was deferred again once approved")
        if self.output is None:
            output = to_jsonable_python(output, bytes_mode="base64", fallback=lambda it: it)
        return Ending(output, result, *history.entry(result.all_messages()))


def _check(options: Mapping[str, Any]) -> None:
    known = inspect.signature(AbstractAgent.run).parameters.keys() - {"self", *_OWNED}
    for name in options:
        if name in _OWNED:
            raise InvalidArgument(f"options of hosted() cannot have {name!r}: {_OWNED[name]}")
        if name not in known:
            raise InvalidArgument(
                f"Pydantic AI's run() takes no {name!r}; the options are {', '.join(sorted(known))}"
            )

"""Guardrails, whose verdicts are stored so that a replay neither pays for nor changes them."""

from collections.abc import Sequence
from copy import copy
from inspect import isawaitable
from typing import Any

from agents import AgentsException, GuardrailFunctionOutput

from greenroom.actors import Message

from ..calls import Call, Returned
from ..turn import HostedTurn
from .values import jsonable

TRIP = "guardrail_tripped"


class Tripped(AgentsException):
    """A guardrail has stopped the run. The SDK lets its own exceptions out of a tool unchanged."""

    def __init__(self, side: str, name: str) -> None:
        super().__init__(f"the {side} guardrail {name!r} tripped")
        self.side, self.name = side, name


async def record_trip(tripped: Tripped, turn: HostedTurn) -> None:
    """A failed turn saves no history, so a failed call among its messages marks what is blocked."""

    async def body(arguments: dict[str, Any]) -> Returned:
        return Returned(None, str(tripped), failed=True)

    arguments = {"side": tripped.side, "guardrail": tripped.name}
    await turn.call(Call(name=TRIP, arguments=arguments, body=body))


def without_blocked(messages: Sequence[Message]) -> list[Message]:
    """Drops a blocked input or answer, which would reach the model or trip the guardrail again.

    The calls of that turn stay, since they may have had effects.
    """
    kept: list[Message] = []
    start, has_tripped = 0, False
    for message in messages:
        if message.role == "user":
            start, has_tripped = len(kept), False
        trip = next((call for call in message.tool_calls if call.name == TRIP), None)
        if trip:
            has_tripped = True
            is_input = trip.arguments.get("side") == "input"
            blocked = ("user", "assistant") if is_input else ("assistant",)
            kept[start:] = [m for m in kept[start:] if m.role not in blocked or m.tool_calls]
        elif has_tripped and message.role == "assistant" and message.model:
            continue  # the start of a reply that the trip cut off
        elif not (message.result and message.result.name == TRIP):
            kept.append(message)
    return kept


def stored_guardrails(guardrails: list[Any] | None, turn: HostedTurn, side: str) -> list[Any]:
    """Copies of an agent's or a run's guardrails, each of which runs as a step."""
    return [_stored(each, turn, f"{side} {place}") for place, each in enumerate(guardrails or ())]


def _stored(guardrail: Any, turn: HostedTurn, scope: str) -> Any:
    async def judge(*arguments: Any) -> GuardrailFunctionOutput:
        async def work() -> Any:
            verdict = guardrail.guardrail_function(*arguments)
            verdict = await verdict if isawaitable(verdict) else verdict
            return [jsonable(verdict.output_info), bool(verdict.tripwire_triggered)]

        return GuardrailFunctionOutput(*await turn.step("guardrail", work, scope))

    twin = copy(guardrail)
    twin.name, twin.guardrail_function = guardrail.get_name(), judge
    return twin


async def rejection(guardrails: list[Any] | None, data: Any, side: str) -> str | None:
    """Run a tool's guardrails. Returns what the model is told instead, or raises `Tripped`."""
    for guardrail in guardrails or ():
        behavior = (await guardrail.run(data)).behavior
        if behavior["type"] == "raise_exception":
            raise Tripped(side, guardrail.get_name())
        if behavior["type"] == "reject_content":
            return str(behavior["message"])
    return None

"""Guardrails, whose verdicts are stored so that a replay neither pays for nor changes them."""

from copy import copy
from inspect import isawaitable
from typing import Any

from agents import AgentsException, GuardrailFunctionOutput

from ..turn import HostedTurn
from .values import jsonable


class Tripped(AgentsException):
    """A guardrail has stopped the run. The SDK lets its own exceptions out of a tool unchanged."""

    @classmethod
    def by(cls, side: str, name: str) -> "Tripped":
        return cls(f"the {side} guardrail {name!r} tripped")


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
            raise Tripped.by(side, guardrail.get_name())
        if behavior["type"] == "reject_content":
            return str(behavior["message"])
    return None

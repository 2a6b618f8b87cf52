"""Makes the reviews of `HumanInTheLoopMiddleware` the session's approvals.

The middleware is told "approve" at once, and the call is marked, so that it waits for a person
when it reaches its tool. The marks are stored with each checkpoint, so no replay has the one
without the other. A review that cannot be handled so stays an interrupt, and becomes a question.
"""

from typing import Any

from pydantic import TypeAdapter

from .internals import proposed_calls
from .places import Round


def defer(round: Round, review: Any, schema: Any) -> dict[str, Any] | None:
    """Mark the calls under review and return the middleware's answer, or else None."""
    if review.get("type") == "tool_approval":
        marks = {(review["name"], review["tool_call_id"]): _decisions_in(schema)}
        answer: dict[str, Any] = {"type": "approve"}
    else:
        marks, proposed = {}, proposed_calls()
        for action, rule in zip(review["action_requests"], review["review_configs"], strict=True):
            name, arguments = action["name"], action["args"]
            ids = [it["id"] for it in proposed if (it["name"], it["args"]) == (name, arguments)]
            marks |= {(name, id): list(rule["allowed_decisions"]) for id in ids or [None]}
        answer = {"decisions": [{"type": "approve"} for _ in review["action_requests"]]}
    for (name, id), decisions in marks.items():
        if not (id and name in round.listed_tools and "approve" in decisions):
            return None
    round.guarded.update({f"{name} {id}": decisions for (name, id), decisions in marks.items()})
    return answer


def decisions_on(round: Round, name: str, call_id: str | None) -> list[str]:
    """What a reviewer may decide about a call. It is empty if the call needs no review."""
    decisions: list[str] = round.guarded.get(f"{name} {call_id}", [])
    return decisions


def _decisions_in(schema: Any) -> list[str]:
    whole = TypeAdapter(schema).json_schema()
    choices = (whole, *whole.get("$defs", {}).values())
    tags = (choice.get("properties", {}).get("type", {}).get("const") for choice in choices)
    return [tag for tag in tags if isinstance(tag, str)]

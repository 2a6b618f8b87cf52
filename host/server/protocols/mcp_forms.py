"""Approvals and questions as MCP's elicitations, which are forms with fields of simple types."""

from collections.abc import Mapping
from typing import Any

import msgspec
from mcp import types

from greenroom.actors import Approval, Question
from greenroom.bus import InvalidArgument

from ..access import Grant
from .answers import shown_call
from .conversation import Conversation
from .updates import Paused

_SIMPLE_TYPES = ("string", "number", "integer", "boolean")
_KEYWORDS = ("type", "enum", "minimum", "maximum", "minLength", "maxLength")


def forms(paused: Paused, grant: Grant) -> dict[str, types.ElicitRequest]:
    """A form for each approval and question that `grant` may answer."""
    may_approve = grant.has("approve")
    asked = {f"approval:{c.call_id}": _approval_form(c) for c in paused.approvals if may_approve}
    questions = (each for each in paused.questions if may_approve or each.role == "chat")
    return asked | {f"question:{each.id}": _question_form(each) for each in questions}


async def submit(conversation: Conversation, responses: Mapping[str, object]) -> bool:
    """Give the answers to what is still open. False if a form was put aside, and stays open.

    Raises:
        InvalidArgument: An answer does not fit its form.
    """
    complete = True
    for name, response in responses.items():
        kind, _, id = name.partition(":")
        if kind not in ("approval", "question") or not isinstance(response, types.ElicitResult):
            raise InvalidArgument(f"{name!r:.80} is not the answer to a form of this server")
        fields = response.content or {}
        if response.action == "accept" and kind == "question":
            await conversation.answer(id, _value(fields))
        elif response.action == "accept":
            if not isinstance(approved := fields.get("approved"), bool):
                raise InvalidArgument("an approval needs `approved`, which is true or false")
            await conversation.approve(id, approved, str(fields.get("reason") or ""))
        elif response.action == "decline" and kind == "approval":
            await conversation.approve(id, False)
        else:
            complete = False
    return complete


def _approval_form(call: Approval) -> types.ElicitRequest:
    warning = " It was started before, and may already have taken effect." if call.repeat else ""
    fields = {
        "approved": {"type": "boolean", "title": "Approve"},
        "reason": {"type": "string", "title": "If not, why?"},
    }
    return _form(f"Run {shown_call(call.name, call.arguments)}?{warning}", fields, "approved")


def _question_form(question: Question) -> types.ElicitRequest:
    field = {name: question.schema[name] for name in _KEYWORDS if name in question.schema}
    if "enum" in field and all(isinstance(each, str) for each in field["enum"]):
        return _form(question.prompt, {"value": field | {"type": "string"}}, "value")
    if "enum" not in field and field.get("type") in _SIMPLE_TYPES:
        return _form(question.prompt, {"value": field}, "value")
    wanted = f"JSON that fits this schema: {msgspec.json.encode(question.schema).decode()}"
    return _form(question.prompt, {"json": {"type": "string", "description": wanted}}, "json")


def _form(message: str, fields: dict[str, Any], required: str) -> types.ElicitRequest:
    schema = {"type": "object", "properties": fields, "required": [required]}
    params = types.ElicitRequestFormParams(message=message, requested_schema=schema)
    return types.ElicitRequest(params=params)


def _value(fields: Mapping[str, Any]) -> Any:
    if "value" in fields:
        return fields["value"]
    try:
        return msgspec.json.decode(fields["json"])
    except (KeyError, TypeError, ValueError, RecursionError):
        raise InvalidArgument("an answer needs `value`, or JSON text in `json`") from None

"""What a tool returns, and the exceptions that steer a run, as JSON and back."""

from typing import Any

from pydantic import ValidationError
from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed, ToolReturn
from pydantic_ai.messages import BinaryContent, ModelRequest, ToolReturnPart, UserPromptPart
from pydantic_core import InitErrorDetails, PydanticCustomError, to_jsonable_python

from greenroom.actors import Image

from ..calls import Returned
from . import history

STEERING = (ModelRetry, ToolFailed, ApprovalRequired, CallDeferred, ValidationError)
"""The run goes on after these, so a replay must raise exactly the same."""


def plain(value: Any) -> Any:
    """JSON, with text in place of any object that has no JSON form."""
    return to_jsonable_python(value, bytes_mode="base64", serialize_unknown=True)


def returned(result: Any) -> Returned:
    if type(result) is str:
        return Returned(result, result)
    is_wrapped = isinstance(result, ToolReturn)
    it = result if is_wrapped else ToolReturn(result)
    part = ToolReturnPart("", it.return_value, "", metadata=plain(it.metadata))
    parts = [UserPromptPart(it.content)] if it.content else []
    dumped = history.dump([ModelRequest([part, *parts])])
    extra = [it.content] if isinstance(it.content, str) else it.content or ()
    texts = [part.model_response_str(), *(each for each in extra if isinstance(each, str))]
    images = [
        Image(each.data, each.media_type)
        for each in (*part.files, *extra)
        if isinstance(each, BinaryContent) and each.is_image
    ]
    value = {"kind": "wrapped" if is_wrapped else "bare", "request": dumped, "tools": it.tools}
    return Returned(value, "\n".join(filter(None, texts)), images=images)


def raised(error: Exception) -> Returned:
    """`error` is one of `STEERING`."""
    value: dict[str, Any]
    if isinstance(error, ValidationError):
        errors = plain(error.errors(include_url=False, include_context=False))
        value, text = {"kind": "invalid", "title": error.title, "errors": errors}, str(error)
    elif isinstance(error, ApprovalRequired):
        value = {"kind": "approval", "metadata": plain(error.metadata)}
        text = "Paused: the tool asks for approval."
    elif isinstance(error, CallDeferred):
        value = {"kind": error.kind, "metadata": plain(error.metadata)}
        text = "Paused: the tool's result is to be given as the answer to a question."
    else:
        text = str(error)
        value = {"kind": "retry" if isinstance(error, ModelRetry) else "failed", "message": text}
    return Returned(value, text, failed=True)


def restored(value: Any) -> Any:
    """Return, or raise, what `value` was made from."""
    if isinstance(value, str):
        return value
    match kind := value["kind"]:
        case "wrapped" | "bare":
            parts: Any = history.parse(value["request"])[0].parts
            result, metadata = parts[0].content, parts[0].metadata
            if kind == "bare":
                return result
            content = parts[1].content if parts[1:] else None
            return ToolReturn(result, content=content, metadata=metadata, tools=value["tools"])
        case "retry":
            raise ModelRetry(value["message"])
        case "failed":
            raise ToolFailed(value["message"])
        case "approval":
            raise ApprovalRequired(value["metadata"])
        case "invalid":
            errors = [
                InitErrorDetails(
                    type=PydanticCustomError(each["type"], each["msg"]),
                    loc=tuple(each["loc"]),
                    input=each["input"],
                )
                for each in value["errors"]
            ]
            raise ValidationError.from_exception_data(value["title"], errors)
    raise CallDeferred(value["metadata"], kind=kind)

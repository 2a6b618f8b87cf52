"""A tool's return value as JSON, and back as a value that the SDK shows to the model unchanged.

The first run gets the decoded value too, so `tool_use_behavior` and hooks see the same in a replay.
"""

from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, get_type_hints

import msgspec
from agents import FunctionTool, ItemHelpers, ToolOutputFileContent, ToolOutputImage, ToolOutputText
from openai.types.responses import ResponseFunctionToolCall
from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json

from greenroom.actors import Image
from greenroom.kernel import well_formed

from ..calls import Returned
from .internals import inner_agent

_Part = ToolOutputText | ToolOutputImage | ToolOutputFileContent
_PARTS: TypeAdapter[Any] = TypeAdapter(_Part | list[_Part])
_ANY_CALL = ResponseFunctionToolCall(type="function_call", call_id="", name="", arguments="")


class _Shown:
    """JSON in place of an object that cannot be made again. It prints as that object did."""

    text: str

    def __str__(self) -> str:
        return self.text


class _ShownDict(_Shown, dict[str, Any]):
    pass


class _ShownList(_Shown, list[Any]):
    pass


def jsonable(value: Any) -> Any:
    """Whatever JSON cannot hold becomes its text."""
    try:
        encoded = to_json(value, fallback=str, bytes_mode="base64", inf_nan_mode="null")
        return msgspec.json.decode(encoded)
    except ValueError:
        return well_formed(str(value))


def returned(value: Any, failed: bool = False) -> Returned:
    if type(value) is str:
        return Returned({"json": (text := well_formed(value))}, text, failed)
    stored = {"json": jsonable(value)}
    shown: Any = ItemHelpers.tool_call_output_item(_ANY_CALL, value)["output"]
    if isinstance(shown, str):
        shown = well_formed(shown)
        if str(stored["json"]) != shown or isinstance(stored["json"], str):
            stored |= {"text": shown, "class": _name(type(value))}
        return Returned(stored, shown, failed)
    if stored["json"] != value:
        stored["parts"] = True
    text = "\n".join(part["text"] for part in shown if "text" in part)
    return Returned(stored, text, failed, [image for part in shown if (image := _image(part))])


def value_of(stored: dict[str, Any], tool: FunctionTool) -> Any:
    json = stored["json"]
    if "parts" in stored:
        return _PARTS.validate_python(json)
    if "text" not in stored:
        return json
    for kind in _types(stored["class"], tool):
        with suppress(Exception):
            made = TypeAdapter(kind).validate_json(msgspec.json.encode(json))
            if str(made) == stored["text"]:
                return made
    if not isinstance(json, (dict, list)):
        return stored["text"]
    shown = _ShownDict(json) if isinstance(json, dict) else _ShownList(json)
    shown.text = stored["text"]
    return shown


def _types(name: str, tool: FunctionTool) -> Iterator[Any]:
    """The types to try: the one that the tool declares, then loaded models. Nothing is imported."""
    declared = agent.output_type if (agent := inner_agent(tool)) else None
    with suppress(Exception):
        declared = get_type_hints(tool.__wrapped__)["return"]
    if declared not in (None, Any):
        yield declared
    models: list[type] = [BaseModel]
    for model in models:
        models += type.__subclasses__(model)
        if _name(model) == name:
            yield model


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _image(part: dict[str, Any]) -> Image | None:
    head, _, data = (part.get("image_url") or "").partition(";base64,")
    if data and head.startswith("data:image/"):
        with suppress(ValueError):
            return Image(b64decode(data), head.removeprefix("data:"))
    return None

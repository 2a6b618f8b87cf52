"""From a function's annotations and docstring to a schema, and from JSON to its arguments."""

import inspect
from collections.abc import Callable
from typing import Any, get_origin, get_type_hints

import msgspec

from greenroom.bus import InvalidArgument

from ..ports.model import ToolSpec
from ..ports.tools import Context
from ..values.errors import ToolError
from ..values.types import codec_for


class Signature:
    """A parameter annotated `Context` is filled by us, and hidden from the model."""

    def __init__(self, function: Callable[..., Any], name: str, description: str | None) -> None:
        from docstring_parser import parse

        parameters = dict(inspect.signature(function).parameters)
        self.is_method = next(iter(parameters), None) == "self"
        if self.is_method:
            del parameters["self"]
        self.context_name: str | None = None
        self.context_type: type[Context[Any]] = Context
        fields: list[Any] = []
        try:
            hints = get_type_hints(function, include_extras=True)
            self.returns = hints.get("return", Any)
            for key, parameter in parameters.items():
                hint = hints.get(key, Any)
                if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                    raise TypeError(f"a model cannot pass `{parameter}` by name")
                if inspect.isclass(kind := get_origin(hint) or hint) and issubclass(kind, Context):
                    self.context_name, self.context_type = key, kind
                elif parameter.default is parameter.empty:
                    fields.append((key, hint))
                else:
                    fields.append((key, hint, parameter.default))
            arguments = msgspec.defstruct(
                f"{name}_arguments", fields, kw_only=True, forbid_unknown_fields=True
            )
            self._codec = codec_for(arguments)
            schema = self._codec.schema()
        except (TypeError, NameError) as error:
            raise InvalidArgument(f"tool {name!r} has no JSON schema: {error}") from error
        doc = parse(inspect.getdoc(function) or "")
        properties = schema["properties"]
        if len(properties) == len(fields):  # by position, since a parameter may have an alias
            properties = dict(zip(arguments.__struct_fields__, properties.values(), strict=True))
        for described in doc.params:
            if described.arg_name in properties and described.description:
                properties[described.arg_name]["description"] = described.description
        self.spec = ToolSpec(name, description or (doc.description or "").strip(), schema)

    def parse(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            # By way of JSON, so that the tool gets copies and cannot change the history.
            parsed = self._codec.load(arguments)
        except InvalidArgument as error:
            raise ToolError(f"Invalid arguments: {error}") from None
        return msgspec.structs.asdict(parsed)

    def with_context(self, arguments: dict[str, Any], context: Context[Any]) -> dict[str, Any]:
        return arguments | {self.context_name: context} if self.context_name else arguments

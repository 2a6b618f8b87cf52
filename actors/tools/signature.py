"""From a function's annotations and docstring to a schema, and from JSON to its arguments."""

import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
)
from contextlib import suppress
from copy import deepcopy
from functools import partial
from inspect import Parameter
from typing import Annotated, Any, get_args, get_origin

import msgspec
from msgspec import UNSET

from greenroom.bus import InvalidArgument

from ..ports.model import ToolSpec
from ..ports.tools import Context
from ..values.errors import ToolError
from ..values.type_parts import fields_of, is_field, is_pydantic, required_fields, without_marks
from ..values.types import TypeCodec, json_of
from .annotations import Annotations, layers
from .docstrings import split_docstring

_COPIED = (list, dict, set, bytearray)
_MSGSPEC_FIELD = type(msgspec.field())


class Signature:
    """The parameters of a callable, as a model sees them.

    Hidden from the model are `self`, what a partial has bound, and a parameter annotated `Context`,
    which we fill. `*args` is a list under its own name, and `**kwargs` takes any other name.

    Raises:
        InvalidArgument: Some parameter has no JSON Schema.
    """

    def __init__(self, function: Callable[..., Any], name: str, description: str | None) -> None:
        self.context_name: str | None = None
        self.context_type: type[Context[Any]] = Context
        self.positional: list[str] = []
        """The parameters that must be passed by position, with `*args` last."""
        self._var_positional: str | None = None
        self._var_keyword: str | None = None
        self._defaults: dict[str, Any] = {}
        self._hidden = {
            key for each in layers(function) if isinstance(each, partial) for key in each.keywords
        }
        try:
            fields = self._read(function)
            self._codec = TypeCodec(_struct(name, fields), lenient=True)
            schema = self._codec.schema()
        except (TypeError, NameError, ValueError, SyntaxError, AttributeError) as error:
            raise InvalidArgument(f"tool {name!r} has no JSON schema: {error}") from error
        # Mutable defaults, through which one session's changes would reach the next.
        self._copied = {
            key: default
            for key, default in self._defaults.items()
            if isinstance(default, _COPIED) or is_pydantic(default)
        }
        self.names = [key for key, _, _ in fields]
        """The keys of what `parse` returns."""
        summary, described = split_docstring(_docstring(function), [*self.names, *self._hidden])
        self._complete(schema, fields, described)
        self.spec = ToolSpec(name, description or summary, schema)

    def _read(self, function: Callable[..., Any]) -> list[tuple[str, Any, Any]]:
        """Sort the parameters. Returns the name, type and default of each that a model gives."""
        signature, annotations = inspect.signature(function), Annotations(function)
        self.returns = _as_list(annotations.optional(signature.return_annotation))
        parameters = [p for p in signature.parameters.values() if p.name not in self._hidden]
        self.is_method = bool(parameters) and parameters[0].name == "self"
        fields = []
        for index, parameter in enumerate(parameters := parameters[self.is_method :]):
            key = parameter.name
            if parameter.kind in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL):
                self.positional = [each.name for each in parameters[: index + 1]]
            if (context := annotations.context(parameter.annotation)) is None:
                fields += self._fields(parameter, annotations.required(parameter.annotation))
            elif self.context_name:
                raise TypeError(f"`{self.context_name}` and `{key}` both take the context")
            else:
                self.context_name, self.context_type = key, context
                self._hidden.add(key)
        return fields

    def _fields(self, parameter: Parameter, hint: Any) -> list[tuple[str, Any, Any]]:
        key, default = parameter.name, parameter.default
        if parameter.kind is Parameter.VAR_POSITIONAL:
            self._var_positional = key
            if get_origin(hint) is tuple and get_args(hint)[1:] == (...,):
                hint = get_args(hint)[0]  # a common slip, which the OpenAI Agents SDK accepts
            return [(key, list[hint], msgspec.field(default_factory=list))]
        if parameter.kind is Parameter.VAR_KEYWORD:
            if getattr(get_origin(hint), "_name", None) == "Unpack":
                return _unpacked(get_args(hint)[0])
            self._var_keyword = key
            return [(key, dict[str, hint], msgspec.field(default_factory=dict))]
        if (get_origin(hint) or hint) is Iterable:
            hint = _as_list(hint)  # or pydantic would check its items only as the tool reads them
        if default is Parameter.empty:
            return [(key, hint, msgspec.NODEFAULT)]
        if is_field(default) or isinstance(default, _MSGSPEC_FIELD):
            return [(key, hint, default)]
        self._defaults[key] = default  # a struct would refuse one that is mutable, or not JSON
        return [(key, hint, UNSET)]

    def _complete(
        self, schema: dict[str, Any], fields: list[tuple[str, Any, Any]], described: dict[str, str]
    ) -> None:
        properties = schema["properties"]
        # By position, since a parameter may have an alias.
        shown_as = list(properties) if len(properties) == len(fields) else self.names
        for (key, hint, _), alias in zip(fields, shown_as, strict=True):
            shown = properties.get(alias, {})
            if key in self._defaults:
                with suppress(TypeError, ValueError):  # JSON cannot hold it
                    shown["default"] = json_of(self._defaults[key])
            if text := described.get(key) or shown.get("description") or _note_on(hint):
                shown["description"] = text
        if self._var_keyword:
            values = properties.pop(self._var_keyword).get("additionalProperties")
            schema["additionalProperties"] = values or True

    def parse(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Each parameter's value, defaults included. Raises `ToolError` if they do not fit."""
        try:
            parsed = self._load(arguments)
        except InvalidArgument as error:
            raise ToolError(f"Invalid arguments: {error}") from None
        values = msgspec.structs.asdict(parsed)
        for key in [key for key, value in values.items() if value is UNSET]:
            if key in self._copied:
                values[key] = deepcopy(self._copied[key])
            elif key in self._defaults:
                values[key] = self._defaults[key]
            else:
                del values[key]
        return values

    def _load(self, arguments: dict[str, Any]) -> Any:
        properties = self.spec.parameters["properties"]
        if self._var_keyword:
            others = {key: value for key, value in arguments.items() if key not in properties}
            if taken := others.keys() & {*self._hidden, *self.names} - {self._var_keyword}:
                raise InvalidArgument(f"Object contains unknown field `{min(taken)}`")
            arguments = {key: value for key, value in arguments.items() if key in properties}
            arguments[self._var_keyword] = others
        try:
            # By way of JSON, so that the tool gets copies and cannot change the history.
            return self._codec.load(arguments)
        except InvalidArgument:
            # A model may send a default that it was shown and that does not fit: `x: str = None`.
            rest = {
                key: value
                for key, value in arguments.items()
                if repr(value) != repr(properties.get(key, {}).get("default", UNSET))
            }
            if len(rest) == len(arguments):
                raise
            return self._codec.load(rest)

    def with_context(self, arguments: dict[str, Any], context: Context[Any]) -> dict[str, Any]:
        """The keyword arguments of a call. They are all that it needs if `positional` is empty."""
        # Defaults are left to the function, since a worker would get a mere copy of a sentinel.
        named = {
            key: value
            for key, value in arguments.items()
            if key not in self.positional and value is not self._defaults.get(key, UNSET)
        }
        if self._var_keyword:
            named |= named.pop(self._var_keyword)
        if self.context_name and self.context_name not in self.positional:
            named[self.context_name] = context
        return named

    def bind(
        self, arguments: dict[str, Any], context: Context[Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments of a call, from what `parse` returned."""
        args: list[Any] = [
            context if key == self.context_name else arguments[key] for key in self.positional
        ]
        if self._var_positional:
            args += args.pop()
        return args, self.with_context(arguments, context)


def _struct(name: str, fields: list[tuple[str, Any, Any]]) -> type:
    return msgspec.defstruct(f"{name}_arguments", fields, kw_only=True, forbid_unknown_fields=True)


def _unpacked(kind: Any) -> list[tuple[str, Any, Any]]:
    """The fields of `**options: Unpack[SomeTypedDict]`."""
    required = required_fields(kind)
    return [
        (key, without_marks(hint), msgspec.NODEFAULT if key in required else UNSET)
        for key, (hint, _) in fields_of(kind).items()
    ]


def _docstring(function: Any) -> str:
    """The first that was written for this tool: `partial`'s own describes partials."""
    for each in layers(function):
        if isinstance(each, partial):
            found = vars(each).get("__doc__")
        elif inspect.isroutine(each) or hasattr(each, "__wrapped__"):
            found = inspect.getdoc(each)
        else:
            found = each.__call__.__doc__ or each.__doc__ or "\n"
        if found:
            return inspect.cleandoc(found)
    return ""


def _note_on(hint: Any) -> str | None:
    """The text in `Annotated[int, "How many."]`."""
    notes = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
    return next((note for note in notes if isinstance(note, str)), None)


def _as_list(kind: Any) -> Any:
    """`list[T]` for a lazy iterable of `T`, which is what a result of that type is read into."""
    lazy = (Iterable, Iterator, Generator, AsyncIterable, AsyncIterator, AsyncGenerator)
    if (get_origin(kind) or kind) not in lazy:
        return kind
    item: Any = next(iter(get_args(kind)), Any)
    return list[item]

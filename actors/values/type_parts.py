"""Looks inside a type, to tell which library must check it. It does not import pydantic."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Final, NotRequired, Required, get_args, get_origin

from msgspec import Struct
from msgspec._utils import get_class_annotations  # type: ignore[attr-defined]
from msgspec.structs import fields

_PYDANTIC = ("pydantic", "pydantic_core", "annotated_types")
_RECORDS = ("__struct_fields__", "__dataclass_fields__", "__attrs_attrs__", "__total__", "_fields")


def is_pydantic(part: Any) -> bool:
    """Whether a class, or a constraint in `Annotated`, means something only to pydantic."""
    kind = part if isinstance(part, type) else type(part)
    return (
        hasattr(kind, "__get_pydantic_core_schema__")
        or "__pydantic_fields__" in vars(kind)
        or any(str(base.__module__).partition(".")[0] in _PYDANTIC for base in kind.__mro__)
    )


def needs_pydantic(kind: Any) -> bool:
    return any(map(is_pydantic, parts(kind)))


def parts(kind: Any) -> Iterator[Any]:
    """A type, and each type, constraint and `Field` in it at any depth."""
    seen: dict[int, Any] = {}
    records: list[Any] = []
    waiting = [kind]
    while waiting:
        if id(part := waiting.pop()) in seen:
            continue
        seen[id(part)] = part
        yield part
        origin = get_origin(part) or part
        waiting += [origin, *get_args(part), aliased(origin), getattr(part, "__bound__", None)]
        if not isinstance(origin, type) or part in records:
            continue
        if is_pydantic(origin):
            for field in getattr(origin, "__pydantic_fields__", {}).values():
                waiting += [field.annotation, *field.metadata]
        elif any(hasattr(origin, mark) for mark in _RECORDS):
            records.append(part)  # a generic one is a new object each time that it is met
            for hint, default in fields_of(part).values():
                waiting += [hint, default] if is_field(default) else [hint]


def aliased(kind: Any) -> Any:
    """What a `NewType` or a `type` statement stands for, or None."""
    return getattr(kind, "__supertype__", None) or getattr(kind, "__value__", None)


def is_field(default: object) -> bool:
    """Whether a default is a `pydantic.Field(...)`."""
    return any(base.__name__ == "FieldInfo" for base in type(default).__mro__)


def fields_of(kind: Any) -> dict[str, tuple[Any, Any]]:
    """The type and the default of each field of a struct, a dataclass or the like."""
    origin = get_origin(kind) or kind
    if issubclass(origin, Struct):
        return {field.name: (field.type, field.default) for field in fields(kind)}
    hints = get_class_annotations(kind)  # unlike `get_type_hints`, it fills in type parameters
    if dataclasses.is_dataclass(origin):
        return {f.name: (hints[f.name], f.default) for f in dataclasses.fields(origin)}
    return {name: (hint, dataclasses.MISSING) for name, hint in hints.items()}


def required_fields(kind: Any) -> list[str]:
    """The fields of a struct, a dataclass or a typed dict that have no default."""
    if issubclass(kind, Struct):
        return [field.name for field in fields(kind) if field.required]
    if dataclasses.is_dataclass(kind):
        own = dataclasses.fields(kind)
        return [f.name for f in own if f.default is f.default_factory is dataclasses.MISSING]
    marks = {name: get_origin(hint) for name, (hint, _) in fields_of(kind).items()}
    return [  # `__required_keys__` misses the marks of annotations that are text
        name
        for name, mark in marks.items()
        if mark is Required or (mark is not NotRequired and name in kind.__required_keys__)
    ]


def without_marks(hint: Any) -> Any:
    """The type inside `Required`, `NotRequired` or `Final`."""
    while get_origin(hint) in (Required, NotRequired, Final):
        [hint] = get_args(hint)
    return hint

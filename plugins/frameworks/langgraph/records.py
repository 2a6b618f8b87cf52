"""Takes apart and rebuilds pydantic models, dataclasses, named tuples and enums.

Stored state may come from an imported file. So a class is only looked for among those that are
loaded, and an instance gets its fields directly: no import, constructor or validator runs.
"""

import dataclasses
import sys
from enum import Enum
from typing import Any
from weakref import WeakValueDictionary

from langchain_core.runnables import Runnable
from pydantic import BaseModel

_seen: WeakValueDictionary[str, type] = WeakValueDictionary()
"""A class that was made in a function cannot be found in its module."""


def is_record(kind: type) -> bool:
    if issubclass(kind, Runnable) or hasattr(kind, "__del__"):
        return False
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_named_tuple or issubclass(kind, BaseModel | Enum) or dataclasses.is_dataclass(kind)


def taken_apart(record: Any) -> tuple[str, dict[str, Any]]:
    """The name of its class, and its fields."""
    kind = type(record)
    name = f"{kind.__module__}:{kind.__qualname__}"
    _seen[name] = kind
    if isinstance(record, Enum):
        return name, {"value": record.value}
    if isinstance(record, BaseModel):
        return name, dict(BaseModel.__iter__(record))
    if isinstance(record, tuple):
        return name, dict(zip(kind._fields, record, strict=True))
    return name, {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def rebuilt(name: str, fields: dict[str, Any]) -> Any:
    """The record, or else its plain fields if no such class is loaded."""
    kind: Any = _seen.get(name) or _loaded(name)
    if not (isinstance(kind, type) and is_record(kind)):
        return fields
    if issubclass(kind, Enum):
        return next((each for each in kind if each.value == fields["value"]), fields["value"])
    if issubclass(kind, BaseModel):
        return _model(kind, fields)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    record: Any = object.__new__(kind)
    for field in dataclasses.fields(record):
        if field.name in fields:
            object.__setattr__(record, field.name, fields[field.name])
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(record, field.name, field.default_factory())
        elif field.default is not dataclasses.MISSING:
            object.__setattr__(record, field.name, field.default)
    return record


def model_with(
    kind: type[BaseModel], values: dict[str, Any], given: set[str], extra: dict[str, Any] | None
) -> Any:
    """An instance that has exactly these values."""
    model, put = object.__new__(kind), object.__setattr__
    put(model, "__dict__", values)
    put(model, "__pydantic_fields_set__", given)
    put(model, "__pydantic_extra__", extra)
    put(model, "__pydantic_private__", None)
    return model


def _model(kind: type[BaseModel], fields: dict[str, Any]) -> BaseModel:
    values: dict[str, Any] = {}
    for name, field in kind.model_fields.items():
        if name in fields:
            values[name] = fields[name]
        elif not field.is_required():
            values[name] = field.get_default(call_default_factory=True, validated_data=values)
    extra = {name: value for name, value in fields.items() if name not in values}
    allows_extra = kind.model_config.get("extra") == "allow"
    model: BaseModel = model_with(kind, values, set(values), extra if allows_extra else None)
    if attributes := kind.__private_attributes__:
        private = {
            name: each.default_factory() if each.default_factory else each.get_default()  # type: ignore[call-arg]
            for name, each in attributes.items()
        }
        object.__setattr__(model, "__pydantic_private__", private)
    return model


def _loaded(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):  # not getattr, which makes a lazy module import
        found = getattr(found, "__dict__", {}).get(part)
    return found

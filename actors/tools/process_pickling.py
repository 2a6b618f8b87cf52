"""Packs a call for a worker process.

What the worker can import goes by name. The rest (`__main__`, closures, a module loaded from a
path) goes by value. Running the main script again, as `multiprocessing` does, would start a second
copy of any application that lacks a `__main__` guard.
"""

import dataclasses
import io
import marshal
import sys
from functools import cache
from importlib import import_module
from types import CodeType, FunctionType, new_class
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import msgspec
from msgspec import Struct
from msgspec.structs import fields

from ..values.type_parts import aliased
from .annotations import layers
from .functions import FunctionTool

# Pickle would copy the first, and search every loaded module for the others, which can fail.
_SENTINELS = {
    id(getattr(module, name)): (module, name)
    for module, name in ((dataclasses, "MISSING"), (msgspec, "NODEFAULT"), (msgspec, "UNSET"))
}
_FUNCTIONS = (FunctionType, type(cache(print)))
_STRUCT_OPTIONS = (
    *("frozen", "eq", "order", "tag", "tag_field"),
    *("array_like", "omit_defaults", "forbid_unknown_fields"),
)
_MADE_BY_MSGSPEC = (
    "__struct_",
    "__msgspec_",
    "__slots__",
    "__match_args__",
    "__dict__",
    "__weakref__",
)


def pack(function: Any, arguments: object) -> bytes:
    home = sys.modules.get(getattr(layers(function)[-1], "__module__", ""))
    copied = home is not None and not _importable(home.__name__)
    if copied:
        cloudpickle.register_pickle_by_value(home)
    try:
        packed = io.BytesIO()
        _Pickler(packed).dump((function, arguments))
        return packed.getvalue()
    finally:
        if copied:
            cloudpickle.unregister_pickle_by_value(home)


def at_top_of_module(thing: Any) -> bool:
    """Whether a worker can expect to find a function or a class by its name."""
    return bool(getattr(thing, "__qualname__", "").isidentifier() and _importable(thing.__module__))


@cache
def _importable(module: str | None) -> bool:
    top = (module or "__main__").partition(".")[0]
    return top != "__main__" and any(finder.find_spec(top, None) for finder in sys.meta_path)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        if id(thing) in _SENTINELS:
            return getattr, _SENTINELS[id(thing)]
        if isinstance(thing, CodeType):  # cloudpickle drops the file's name, which the log needs
            return marshal.loads, (marshal.dumps(thing),)
        if isinstance(thing, FunctionTool):
            return _itself, (thing.function,)
        if isinstance(thing, _FUNCTIONS) and at_top_of_module(thing):
            named = getattr(sys.modules.get(thing.__module__), thing.__qualname__, None)
            if isinstance(named, FunctionTool) and named.function is thing:
                return _function_of_tool, (thing.__module__, thing.__qualname__)
        if type(thing).__name__ in ("SchemaValidator", "SchemaSerializer"):
            # Pydantic's models share parts of their schemas, and each schema names its model. A
            # shared part could still be half loaded when the worker builds a validator from it.
            return _unshared(thing.__reduce__())
        if type(thing).__name__ in ("NewType", "TypeAliasType") and not _importable(
            thing.__module__
        ):
            return _itself, (aliased(thing),)  # they can be pickled only by name
        reduced = super().reducer_override(thing)
        if reduced is NotImplemented or not isinstance(thing, type):
            return reduced
        if issubclass(thing, Struct):
            return _reduce_struct(thing)
        if len(reduced) > 2:  # a copy of the class, in which msgspec may have left its notes
            reduced[2][0].pop("__msgspec_cache__", None)
            # Pydantic keeps every local variable of the function that defined a model.
            reduced[2][0].pop("__pydantic_parent_namespace__", None)
        return reduced


def _unshared(thing: Any) -> Any:
    if type(thing) is dict:
        return {key: _unshared(value) for key, value in thing.items()}
    return type(thing)(map(_unshared, thing)) if type(thing) in (list, tuple) else thing


def _itself(thing: object) -> object:
    return thing


def _function_of_tool(module: str, name: str) -> object:
    return getattr(import_module(module), name).function


def _reduce_struct(kind: type[Struct]) -> tuple[Any, ...]:
    """cloudpickle makes a class empty and fills it later, but a struct's fields cannot be added."""
    own = [field for field in fields(kind) if field.name in kind.__annotations__]
    declared = {
        f.name: {"name": f.encode_name, "default": f.default, "default_factory": f.default_factory}
        for f in own
    }
    options = {name: getattr(kind.__struct_config__, name) for name in _STRUCT_OPTIONS}
    options["kw_only"] = not set(declared).issubset(kind.__match_args__)
    rest = {
        name: value
        for name, value in vars(kind).items()
        if name not in kind.__struct_fields__ and not name.startswith(_MADE_BY_MSGSPEC)
    }
    shape = (kind.__name__, kind.__bases__, declared, options, "__post_init__" in rest)
    return _make_struct, shape, rest, None, None, _fill_struct


def _make_struct(
    name: str, bases: tuple[type, ...], own: dict[str, Any], options: dict[str, Any], checks: bool
) -> Any:
    body = {key: msgspec.field(**details) for key, details in own.items()}
    body["__annotations__"] = dict.fromkeys(own, Any)
    if checks:  # msgspec keeps the method that it finds now, and the real one comes later
        body["__post_init__"] = lambda self: made.__post_init__(self)
    made: Any = new_class(name, bases, options, lambda namespace: namespace.update(body))
    return made


def _fill_struct(kind: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(kind, name, value)

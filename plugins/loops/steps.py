"""A step's function: its options, its name and digest, the type of its result, and calling it."""

import asyncio
import hashlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import copy_context
from functools import partial, wraps
from types import FunctionType
from typing import Any, TypeVar, get_type_hints
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Struct

from greenroom.actors import Context, codec_for
from greenroom.bus import GreenroomError, InvalidArgument

from .threads import on_thread

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = "__greenroom_step__"
_result_types: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class StepOptions(Struct, frozen=True):
    retries: int = 0
    backoff: float = 1.0
    max_backoff: float = 60.0
    timeout: float | None = None
    retry_on: tuple[type[Exception], ...] = (Exception,)


_DEFAULTS = StepOptions()


def step(
    *,
    retries: int = 0,
    backoff: float = 1.0,
    max_backoff: float = 60.0,
    timeout: float | None = None,
    retry_on: tuple[type[Exception], ...] = (Exception,),
    name: str | None = None,
) -> Callable[[F], F]:
    """Give a function options that apply when it is passed to `run.step`.

    Args:
        retries: How many more attempts follow one that raises one of `retry_on`.
        backoff: Seconds before the first retry. It doubles up to `max_backoff`, with jitter.
        timeout: Seconds for each attempt, after which it raises `TimeoutError`.
        name: In place of the function's, which is part of a stored step's key.

    Raises:
        InvalidArgument: A number is out of range.
    """
    if not isinstance(retries, int) or min(retries, backoff, max_backoff) < 0:
        raise InvalidArgument("a step's retries, backoff and max_backoff cannot be negative")
    if timeout is not None and not timeout > 0:
        raise InvalidArgument(f"a step's timeout is above 0 seconds, not {timeout!r}")

    def with_options(function: F) -> F:
        @wraps(function)
        def plain(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        @wraps(function)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await function(*args, **kwargs)

        wrapper: Any = awaited if inspect.iscoroutinefunction(function) else plain
        setattr(wrapper, _OPTIONS, StepOptions(retries, backoff, max_backoff, timeout, retry_on))
        wrapper.__name__ = name or name_of(function)
        return wrapper  # type: ignore[no-any-return]

    return with_options


def options_of(function: Callable[..., Any]) -> StepOptions:
    return getattr(function, _OPTIONS, _DEFAULTS)


def name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", None) or type(function).__name__)


def result_type(function: Any) -> Any:
    """What a function is annotated to return, or `Any`.

    Raises:
        InvalidArgument: The annotation names something that cannot be found.
    """
    function = getattr(function, "__func__", function)
    if type(function) is FunctionType and function in _result_types:
        return _result_types[function]
    if inspect.isclass(target := inspect.unwrap(function)):
        return target
    if isinstance(target, partial):
        return result_type(target.func)
    if not inspect.isroutine(target):
        return result_type(type(target).__call__)
    only = type("Only", (), {"__annotations__": {"it": _annotation(target)}})
    module = sys.modules.get(getattr(target, "__module__", None) or "")
    names = getattr(target, "__globals__", None) or getattr(module, "__dict__", {})
    try:
        kind = get_type_hints(only, names, _closure_of(target), include_extras=True)["it"]
    except NameError as error:
        raise InvalidArgument(f"the result type of {name_of(function)!r}: {error}") from None
    if type(function) is FunctionType:
        _result_types[function] = kind
    return kind


def _annotation(function: Any) -> Any:
    return getattr(function, "__annotations__", {}).get("return", Any)


def _closure_of(function: Any) -> dict[str, Any]:
    found = {}
    names = function.__code__.co_freevars if hasattr(function, "__code__") else ()
    for name, cell in zip(names, getattr(function, "__closure__", None) or (), strict=True):
        with suppress(ValueError):  # it is not bound yet
            found[name] = cell.cell_contents
    return found


def visible_to(function: Any) -> list[Any]:
    """The globals and enclosing variables that a function's code names."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not hasattr(function, "__code__"):
        return []
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if inspect.iscode(each)]
    names = dict.fromkeys(name for code in codes for name in code.co_names)
    return [*map(function.__globals__.get, names), *_closure_of(function).values()]


def digest_of_call(function: Any, args: Any, kwargs: dict[str, Any], deps: object) -> str:
    if isinstance(function, partial):
        args, kwargs = (*function.args, *args), function.keywords | kwargs
    if kwargs:
        args = (*args, *(each for item in sorted(kwargs.items()) for each in item))
    return digest(args, deps)


def digest(values: Iterable[Any], deps: object = None) -> str:
    """Of arguments. The runtime's `deps`, and what JSON cannot hold, count by their type alone."""
    checksum = hashlib.blake2b(digest_size=8)
    for value in values:
        try:
            opaque = isinstance(value, Context) or (value is deps and deps is not None)
            checksum.update(_encode(type(value).__name__ if opaque else value) + b",")
        except (TypeError, ValueError, RecursionError, msgspec.MsgspecError):
            checksum.update(type(value).__name__.encode())
    return checksum.hexdigest()


def _stand_in(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    with suppress(GreenroomError):
        if (dumped := codec_for(Any).dump(value)) is not value:
            return dumped
    return type(value).__name__


_encode = msgspec.json.Encoder(enc_hook=_stand_in, order="deterministic").encode


async def call(function: Callable[..., Any], args: Any, kwargs: Any, timeout: float | None) -> Any:
    """Await an async function, or run a plain one on a thread."""
    if timeout is not None:
        try:
            async with asyncio.timeout(timeout) as limit:
                return await call(function, args, kwargs, None)
        except TimeoutError:
            if not limit.expired():
                raise
            late = f"step {name_of(function)!r} did not finish within {timeout:g} s"
            raise TimeoutError(late) from None
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    value = await on_thread(partial(copy_context().run, partial(function, *args, **kwargs)))
    return await value if inspect.isawaitable(value) else value

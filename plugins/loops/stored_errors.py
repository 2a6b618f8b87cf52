"""A step's exception as JSON, and back as an exception of the same class."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from greenroom.actors.events import StepError
from greenroom.bus import GreenroomError
from greenroom.kernel import Limits, well_formed

_LONGEST_MESSAGE = 64 * 1024


def stored(error: BaseException, limits: Limits) -> StepError:
    """Keeps its classes and its text, and those arguments and attributes that JSON can hold."""
    details: dict[str, Any] = {"classes": [_name(kind) for kind in type(error).__mro__[:-2]]}
    attributes = details["attributes"] = {}
    with suppress(GreenroomError):
        details["args"] = limits.json(error.args, "its arguments")
    for name, value in vars(error).items():
        with suppress(GreenroomError):
            attributes[name] = limits.json(value, "an attribute", _LONGEST_MESSAGE)
    return StepError("raised", well_formed(str(error)[:_LONGEST_MESSAGE]), details)


def rebuilt(error: StepError, hint: type | None = None) -> Exception:
    """An instance of the nearest class that is loaded. Nothing is imported, and no `__init__` runs.

    `hint` is the class that was really raised, if it is at hand.
    """
    classes = {_name(kind): kind for kind in _family(Exception)}
    if hint and issubclass(hint, Exception) and _name(hint) == error.details["classes"][0]:
        classes[_name(hint)] = hint
    for kind in filter(None, map(classes.get, error.details["classes"])):
        # A future cannot carry StopIteration. Some classes need what could not be stored.
        for make in () if issubclass(kind, StopIteration) else (_as_it_was, _with_its_text):
            with suppress(Exception):
                if str(made := make(kind, error)) == error.message:
                    return made
    return RuntimeError(f"{error.details['classes'][0].rpartition(':')[2]}: {error.message}")


def _as_it_was(kind: type[Exception], error: StepError) -> Exception:
    arguments = error.details.get("args", [error.message])
    made = kind.__new__(kind, *arguments)
    made.args = tuple(arguments)
    vars(made).update(error.details["attributes"])
    return made


def _with_its_text(kind: type[Exception], error: StepError) -> Exception:
    text = error.message
    body = {"__str__": lambda _: text, "__module__": kind.__module__, "_rebuilt": True}
    return _as_it_was(type(kind.__name__, (kind,), body), error)


def _family(kind: type[Exception]) -> Iterator[type[Exception]]:
    if "_rebuilt" not in vars(kind):
        yield kind
        for child in type.__subclasses__(kind):
            yield from _family(child)


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"

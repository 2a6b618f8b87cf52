"""Between a durable actor's state and the JSON that is stored of it."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, get_type_hints

import msgspec

from greenroom.bus import InvalidArgument, Log
from greenroom.bus.copying import isolated
from greenroom.kernel import Limits

from ..values.errors import StateMismatch
from ..values.events import ActorSaved
from ..values.types import codec_for

log = Log("greenroom.session")


class StateType:
    """The type that `owner` annotates `state` with.

    Raises:
        InvalidArgument: JSON cannot hold the type, or it cannot be made without arguments.
    """

    def __init__(self, owner: type, upgrade: Callable[[Any], Any]) -> None:
        # The class's other annotations may name what is imported only for type checkers.
        alone = SimpleNamespace(__annotations__={"it": inspect.get_annotations(owner)["state"]})
        names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        self._upgrade = upgrade
        try:
            self._make = get_type_hints(alone, names, vars(owner), include_extras=True)["it"]
            self._codec = codec_for(self._make)
            self._codec.load(self._dump(self._make(), Limits(), "it"))
        except (TypeError, ValueError, NameError) as error:
            raise InvalidArgument(
                f"{owner.__name__}.state must be of a type that JSON can hold, "
                f"with a default for each field: {error}"
            ) from error

    def load(self, saved: ActorSaved | None, label: str) -> tuple[Any, bytes]:
        """A new copy of the state, and what `save` needs to tell whether it has changed.

        Raises:
            StateMismatch: What is stored does not fit, even after `upgrade`.
        """
        if saved is None:
            return (state := self._make()), self._encode(state)
        try:
            return self._fit(saved.state)
        except InvalidArgument:
            pass
        try:
            return self._fit(self._upgrade(isolated(saved.state)))
        except Exception as error:
            log.error("stored state does not fit its type", actor=label, type=self._name)
            raise StateMismatch(
                f"the stored state of actor {label!r} does not fit {self._name}: {error}. "
                "It is left as it is; change the type back, or override upgrade()"
            ) from error

    def save(self, state: Any, loaded: bytes, name: str, limits: Limits) -> ActorSaved | None:
        """What to store, or None if the state is as it was loaded.

        Raises:
            InvalidArgument: It would not load again.
            LimitExceeded: It is larger than `metadata_bytes`.
        """
        stored = self._dump(state, limits, f"the state of {name}")
        if (encoded := msgspec.json.encode(stored)) == loaded:
            return None
        try:
            self._fit(stored, encoded)
        except InvalidArgument as error:
            raise InvalidArgument(
                f"the call left a state in {name} that is no {self._name}, and is undone: {error}"
            ) from None
        return ActorSaved(name, stored)

    @property
    def _name(self) -> str:
        return getattr(self._make, "__name__", "its type")

    def _dump(self, state: Any, limits: Limits, what: str) -> Any:
        return limits.json(self._codec.dump(state), what)

    def _encode(self, state: Any) -> bytes:
        return msgspec.json.encode(self._codec.dump(state))

    def _fit(self, stored: Any, as_text: bytes = b"") -> tuple[Any, bytes]:
        """Decoders pass over unknown fields, which would reset one that was renamed."""
        state = self._codec.load(stored)
        if (encoded := self._encode(state)) != (as_text or msgspec.json.encode(stored)):
            for place in _dropped(stored, msgspec.json.decode(encoded), "$"):
                raise InvalidArgument(f"it has no field for `{place}`")
        return state, encoded


def _dropped(stored: Any, kept: Any, place: str) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(kept, dict):
        for key, value in stored.items():
            if key in kept:
                yield from _dropped(value, kept[key], f"{place}.{key}")
            else:
                yield f"{place}.{key}"
    elif isinstance(stored, list) and isinstance(kept, list):
        for number, (item, its_copy) in enumerate(zip(stored, kept, strict=False)):
            yield from _dropped(item, its_copy, f"{place}[{number}]")

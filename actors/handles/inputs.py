"""Checks the arguments of `send`."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from greenroom.bus import InvalidArgument, RuntimeStopped
from greenroom.kernel import check_choice

from ..session.agents import AgentRegistry
from ..session.settings import Settings
from ..tools.runner import calling
from ..values import checks
from ..values import events as ev
from ..values.messages import Document, Image
from ..values.options import NO_OPTIONS, TurnOptions, WhenBusy


def accepted(
    settings: Settings,
    agents: AgentRegistry,
    text: str,
    key: str | None,
    metadata: Mapping[str, Any] | None,
    when_busy: WhenBusy,
    options: TurnOptions | None,
    at: datetime | timedelta | None,
    images: Sequence[Image],
    documents: Sequence[Document] = (),
) -> ev.InputAccepted:
    limits = settings.limits
    if not (settings.accepting or calling.get()):
        raise RuntimeStopped("the runtime is stopping, and takes no new input")
    text = limits.text(text, "the message")
    if not (text or images or documents):
        raise InvalidArgument("there is nothing to send: the text is empty")
    if images or documents:
        size = len(text) + checks.image_bytes(limits, images)
        size += checks.document_bytes(limits, documents)
        limits.check_size(size, "the message", limits.message_bytes)
    if when_busy != "queue":
        check_choice("when_busy", when_busy, WhenBusy)
        if at is not None:
            raise InvalidArgument("a timer queues when it is due, so it takes no when_busy")
    if options is not None:
        if not isinstance(options, TurnOptions):  # in a dict, a misspelt limit would go unnoticed
            raise InvalidArgument(f"options must be TurnOptions, not {type(options).__name__}")
        options = checks.as_stored(limits, options, TurnOptions, "options")
        if options.model not in (None, "large", "small"):
            agents.model(options.model or "")
    return ev.InputAccepted(
        text,
        None if key is None else checks.name(limits, key, "key"),
        limits.metadata(metadata),
        when_busy,
        options or NO_OPTIONS,
        None if at is None else _due(at, settings.clock()),
        tuple(images),
        documents=tuple(documents),
    )


def _due(at: datetime | timedelta, now: datetime) -> datetime | None:
    if not (isinstance(at, timedelta) or (isinstance(at, datetime) and at.tzinfo)):
        raise InvalidArgument(f"at must be a timedelta, or a datetime with a time zone; not {at!r}")
    try:
        due = now + at if isinstance(at, timedelta) else at.astimezone(UTC)
    except OverflowError:
        raise InvalidArgument(f"at is out of range: {at!r}") from None
    return due if due > now else None

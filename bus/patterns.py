"""Topics are segments joined by dots. In a pattern, `*` matches one segment and `**` the rest."""

import re
from collections.abc import Collection

from .errors import InvalidArgument
from .event import VERSION_1_TOPICS
from .tenancy import is_hidden, tenant_of

_SEGMENT = re.compile(r"[^\s.*\x00-\x1f\ud800-\udfff]+")
_MAX_LENGTH = 256


def check_own_topic(topic: str, reserved: Collection[str] = VERSION_1_TOPICS) -> None:
    """Raise `InvalidArgument` unless an application may publish or store `topic`."""
    if not (
        isinstance(topic, str)
        and len(topic) <= _MAX_LENGTH
        and all(map(_SEGMENT.fullmatch, topic.split(".")))
    ):
        raise InvalidArgument(
            f"{topic!r:.80} is not a topic; write words joined by dots, such as 'order.shipped'"
        )
    if topic in reserved:
        raise InvalidArgument(f"{topic!r} is a built-in topic; use a prefix of your own")


class Pattern:
    """A checked topic pattern, or several joined by " | ".

    `**` stands last and matches any remainder, an empty one too. With a `tenant`, it selects
    that tenant's events alone.
    """

    def __init__(self, text: str, tenant: str | None = None) -> None:
        self.text = text
        self.tenant = tenant
        self._choices: list[tuple[list[str], bool]] = []
        for choice in text.split(" | ") if isinstance(text, str) else [""]:
            segments = choice.split(".")
            if open_ended := segments[-1] == "**":
                segments.pop()
            if not all(each == "*" or _SEGMENT.fullmatch(each) for each in segments):
                raise InvalidArgument(
                    f"{text!r:.80} is not a topic pattern; '*' stands for one whole segment, "
                    "and '**' comes last, as in 'session.*' or 'turn.**'"
                )
            self._choices.append((segments, open_ended))

    def selects(self, topic: str, session_id: str | None) -> bool:
        """Whether a subscriber gets this event. One with no session is routed by its owner."""
        if self.tenant is not None and session_id is not None:
            if tenant_of(session_id) != self.tenant:
                return False
            if topic.startswith("session.") and is_hidden(session_id):
                return False
        return self.matches(topic)

    def matches(self, topic: str) -> bool:
        segments = topic.split(".")
        for wanted, open_ended in self._choices:
            fits = len(segments) >= len(wanted) if open_ended else len(segments) == len(wanted)
            if fits and all(a in ("*", b) for a, b in zip(wanted, segments, strict=False)):
                return True
        return False

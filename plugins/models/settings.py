"""The settings that all HTTP model providers share."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from greenroom.bus import InvalidArgument

_NOT_NEGATIVE = ("retries", "retry_delay", "max_retry_delay", "max_batch_delay", "outage_seconds")
_POSITIVE = (
    *("max_concurrent", "max_waiting", "max_reply_bytes", "context_window"),
    *("connect_timeout", "stall_timeout"),
)


@dataclass(kw_only=True, eq=False)
class ProviderSettings:
    variables: ClassVar[str]
    """The prefix of its environment variables, such as `OPENAI`."""
    hosted_url: ClassVar[str]

    name: str
    """Models are named `<name>:<model>`."""
    base_url: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    max_concurrent: int = 4096
    """The most requests in flight, over all models of this provider. Others wait their turn."""
    max_waiting: int | None = None
    """With this many turns waiting for a slot, new input is refused. See `Capacity`."""
    outage_seconds: float = 300.0
    """How long turns are held while the provider is away or over its limit."""
    retries: int | None = None
    """Further attempts before a request fails. If it is given, no turn is held."""
    retry_delay: float = 0.5
    """Seconds before the first retry. It doubles with each, and has jitter."""
    max_retry_delay: float | None = None
    """The longest wait before a retry. If the server asks for more, the request fails at once.

    Unless given, it is 60 s, or `outage_seconds` for a turn that can be held.
    """
    connect_timeout: float = 10.0
    stall_timeout: float = 300.0
    """How long an attempt may go without content. Pings are not content."""
    max_batch_delay: float = 0.02
    """With many streams open, the longest that a chunk waits to be read with others. 0 is never."""
    max_reply_bytes: int = 64 << 20
    """The most that one reply may hold: its text, reasoning and calls together."""
    context_window: int | None = None
    prompted_tools: bool | Collection[str] = False
    """Call tools through the prompt, with all models or with those named."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.-]+", self.name):
            raise InvalidArgument(f"provider name {self.name!r} must be one word, without ':'")
        if isinstance(self.prompted_tools, str):
            self.prompted_tools = [self.prompted_tools]
        for setting in _NOT_NEGATIVE:
            if (value := getattr(self, setting)) is not None and not value >= 0:
                raise InvalidArgument(f"provider {self.name!r}: {setting} must be 0 or more")
        for setting in _POSITIVE:
            if (value := getattr(self, setting)) is not None and not value > 0:
                raise InvalidArgument(f"provider {self.name!r}: {setting} must be more than 0")

    @property
    def key_variable(self) -> str:
        """The key's variable. With a custom `base_url` it follows `name`, so no other key leaks."""
        prefix = re.sub(r"\W", "_", self.name).upper() if self.base_url else self.variables
        return f"{prefix}_API_KEY"

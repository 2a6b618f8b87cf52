"""A model behind HTTP: the retry loop that every wire format shares.

A transient failure is retried unchanged, with backoff. If it looks like an outage and lasts, the
session is left to hold the turn. A rejection that names a feature is retried at once without that
feature. Servers of one format differ in many small ways, and a table of those differences would go
out of date sooner than their error messages do. Any other rejection is left to `refusals`.
"""

import asyncio
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from msgspec import Struct, structs

from greenroom.actors import (
    ContextOverflow,
    Model,
    ModelError,
    ModelReply,
    ModelRequest,
    ModelStream,
    ModelUnavailable,
    Usage,
)
from greenroom.bus import Log
from greenroom.bus.retry import backoff

from . import history, prices
from .attachments import files_of
from .body import Body
from .endpoint import Endpoint
from .experiments import Ask, Refusal
from .failures import Failure
from .prompted import ask_with_prompted_tools
from .reader import Reader
from .refusals import ABOUT_FILES, Refusals
from .thinking import InlineThinking

log = Log("greenroom.models")

Json = dict[str, Any]

_MOST_ERROR_CHARACTERS = 600
_RETRIES, _RETRIES_BEFORE_HOLDING = 4, 2
_LONGEST_DELAY = 60.0


class Quirk(Struct, frozen=True, eq=False):
    """A restriction of some servers. `refusal` is a regex for the error that reveals it."""

    refusal: str
    permanent: bool = True
    """Whether it applies to the model's later requests too, and not only to this one."""


class RemoteModel(Model):
    path: ClassVar[str]
    headers: ClassVar[Mapping[str, str]] = {}
    quirks: ClassVar[Sequence[Quirk]] = ()
    takes_pdfs: ClassVar[bool] = False
    """Whether `body` can write a PDF. It never gets any other document."""

    def __init__(self, model: str, endpoint: Endpoint) -> None:
        settings = endpoint.settings
        self.name = f"{settings.name}:{model}"
        self.context_window = settings.context_window
        self._model = model
        self._endpoint = endpoint
        self.capacity = endpoint.capacity
        self._known_quirks: frozenset[Quirk] = frozenset()
        self._price_entry = prices.PriceEntry(str(endpoint.url), model)
        self._refusals = Refusals(self.name, endpoint.histories, takes_pdfs=self.takes_pdfs)
        self._inline_thinking = InlineThinking()
        chosen = settings.prompted_tools
        self._prompted = chosen if isinstance(chosen, bool) else model in chosen

    @abstractmethod
    def body(self, request: ModelRequest, quirks: frozenset[Quirk]) -> Json:
        """The request in this format. Its history holds nothing private to another model."""

    @abstractmethod
    def reader(self, stream: ModelStream) -> Reader: ...

    def headers_for(self, quirks: frozenset[Quirk]) -> Mapping[str, str]:
        return self.headers

    async def generate(self, request: ModelRequest, stream: ModelStream) -> ModelReply:
        known = self._endpoint.histories.known(request.messages, self.name)
        seen = history.seen_by(self.name, request.messages, known)
        request = structs.replace(request, messages=seen)
        self._price_entry.start()
        ask: Ask = self._ask
        if not self._endpoint.hosted:  # a vendor's own server keeps reasoning apart
            ask = partial(self._inline_thinking.ask, ask)
        if self._prompted:
            ask = partial(ask_with_prompted_tools, ask)
        reply = await self._refusals.ask(ask, request, stream, known)
        await self._price_entry.loaded()
        self.context_window = self.context_window or self._price_entry.context_window()
        return reply

    def price(self, usage: Usage) -> float | None:
        return self._price_entry.price(usage)

    async def has_price(self) -> bool | None:
        return await self._price_entry.is_known()

    async def _ask(self, request: ModelRequest, stream: ModelStream) -> ModelReply:
        quirks = self._known_quirks
        body = self._encode(request, quirks)
        retries = 0
        while True:
            reader = self.reader(stream)
            try:
                await self._endpoint.stream(self.path, self.headers_for(quirks), body, reader)
                reply = reader.reply()
            except Failure as caught:
                failure = caught  # handled outside, so that no error has it as its context
                self._endpoint.capacity.has_answered |= failure.status is not None
            else:
                self._known_quirks |= {quirk for quirk in quirks if quirk.permanent}
                return reply
            wait = 0.0
            if workaround := self._workaround(failure, request, quirks, body):
                quirks, body = workaround
            elif _is_refusal(failure, request) and not reader.under_way:
                if reader.started:
                    stream.reset()
                raise Refusal(str(self._error(failure)), too_large=failure.status == 413)
            else:
                wait = self._wait_after(failure, retries)
                retries += 1
                if slot := self._endpoint.capacity.held_slot():
                    slot.error = str(self._error(failure))
            log.info(
                "model request is tried again", model=self.name, status=failure.status, wait=wait
            )
            if reader.started:
                stream.reset()
            # A session's slot is kept meanwhile. Or else an outage would wake the whole backlog,
            # turn after turn, in the time that the first request takes to give up.
            await asyncio.sleep(wait)

    def _encode(self, request: ModelRequest, quirks: frozenset[Quirk]) -> Body:
        try:
            return Body(_merged(self.body(request, quirks), request.sampling.extra))
        except TypeError as error:
            raise ModelError(f"{self.name}: the request is not JSON: {error}") from None

    def _workaround(
        self, failure: Failure, request: ModelRequest, quirks: frozenset[Quirk], refused: Body
    ) -> tuple[frozenset[Quirk], Body] | None:
        if failure.overflow or failure.status not in (400, 422, 500):
            return None
        for quirk in self.quirks:
            if quirk not in quirks and re.search(quirk.refusal, str(failure)[:4000], re.IGNORECASE):
                body = self._encode(request, quirks | {quirk})
                if body != refused:
                    return quirks | {quirk}, body
        return None

    def _wait_after(self, failure: Failure, retries: int) -> float:
        """Seconds until the next retry. Raises `ModelError` if the request must not be retried."""
        settings, capacity = self._endpoint.settings, self._endpoint.capacity
        slot = capacity.held_slot()
        if not failure.transient:
            if slot and slot.has_fallback and failure.status and not failure.overflow:
                # The next model hides this error, and a wrong key or name does not mend itself.
                log.warning("model request is refused", model=self.name, status=failure.status)
            raise self._error(failure)
        holds = settings.retries is None and slot and self._is_outage(failure)
        before_moving_on = 1 if settings.retries is None else settings.retries
        if slot and slot.has_fallback and (failure.wait or retries >= before_moving_on):
            error = self._error(failure)
            raise ModelUnavailable(str(error), failure.wait) if self._is_outage(failure) else error
        if (cap := settings.max_retry_delay) is None:
            cap = max(_LONGEST_DELAY, settings.outage_seconds if holds else 0)
        if failure.wait > cap:
            asked = f"the server asks for a wait of {failure.wait:.0f} s"
            raise self._error(failure, f" ({asked}, and max_retry_delay is {cap:g} s)")
        is_long = failure.wait > settings.retry_delay * 2**_RETRIES_BEFORE_HOLDING
        is_known = capacity.problem or (slot and slot.has_failed)
        if holds and (is_known or is_long or retries >= _RETRIES_BEFORE_HOLDING):
            raise ModelUnavailable(str(self._error(failure)), failure.wait)
        if retries >= (_RETRIES if settings.retries is None else settings.retries):
            raise self._error(failure, f" (tried {retries + 1} times)" if retries else "")
        # Jitter goes on top of Retry-After, so that rate-limited requests do not retry together.
        return min(cap, failure.wait + backoff(retries + 1, settings.retry_delay, cap))

    def _is_outage(self, failure: Failure) -> bool:
        """Silence from a server that has never answered is more likely a wrong address."""
        if failure.status is None:
            return self._endpoint.capacity.has_answered and not failure.garbled
        return failure.status == 429 or failure.status >= 500

    def _error(self, failure: Failure, note: str = "") -> ModelError:
        text = " ".join(self._endpoint.redact(str(failure)).split())[:_MOST_ERROR_CHARACTERS]
        if failure.status == 401:
            note = f" (check {self._endpoint.settings.key_variable} or api_key)"
        elif failure.status == 404 and "model" not in text.lower():
            place = self._endpoint.url.with_user(None).with_query(None)
            note = f" (check the base URL, {self._endpoint.redact(str(place))}; many end in /v1)"
        kind = ContextOverflow if failure.overflow else ModelError
        return kind(f"{self.name}: {text}{note}")


def _is_refusal(failure: Failure, request: ModelRequest) -> bool:
    """Whether something in the request may be at fault. Local servers answer 500 to a bad file."""
    if failure.status == 500 and not failure.overflow and ABOUT_FILES.search(str(failure)):
        return any(map(files_of, request.messages))
    is_unexplained = failure.status in (400, 422) and not (failure.transient or failure.overflow)
    return is_unexplained or failure.status == 413


def without_none(**fields: object) -> Json:
    """Those of the fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def effort(thinking_budget: int) -> str:
    """The nearest level, for a model that takes no budget in tokens."""
    return "low" if thinking_budget <= 4096 else "medium" if thinking_budget <= 16384 else "high"


def _merged(body: Json, extra: Json) -> Json:
    """Merge objects and join lists, so that an extra tool or option replaces none of ours."""
    merged = dict(body)
    for name, value in extra.items():
        match merged.get(name), value:
            case dict() as ours, dict():
                merged[name] = _merged(ours, value)
            case list() as ours, list():
                merged[name] = ours + value
            case _:
                merged[name] = value
    return merged

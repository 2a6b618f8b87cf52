"""Several models as one: a request goes to the first of them that answers.

A model that is unavailable, or has failed several requests in a row, is passed over for a while, so
that not every step pays for its retries. After that one request tries it again. A model that is
being passed over is still asked last, before a request is given up.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from math import inf

from greenroom.bus import Log

from .capacity import Capacity
from .model import (
    ContextOverflow,
    Model,
    ModelError,
    ModelReply,
    ModelRequest,
    ModelStream,
    ModelUnavailable,
)

log = Log("greenroom.models")

Ask = Callable[[Model, bool], Awaitable[ModelReply]]
"""Makes the request of one model, and is told whether another comes after it."""

_PASSED_OVER_SECONDS, _LONGEST_PASSED_OVER = 10.0, 600.0
_FAILURES_IN_A_ROW = 3


class PartlyUnavailable(ModelUnavailable):
    """Some models are away, and the rest failed this request. They may well answer another."""


class _Choice:
    """A model and its circuit breaker."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.failures = 0
        self.passed_over_until: float | None = None

    def is_due(self, now: float) -> bool:
        return self.passed_over_until is None or self.passed_over_until <= now

    def pass_over(self, seconds: float = 0) -> None:
        seconds = min(max(seconds, _PASSED_OVER_SECONDS), _LONGEST_PASSED_OVER)
        self.passed_over_until = asyncio.get_running_loop().time() + seconds

    async def ask(self, ask: Ask, has_next: bool) -> ModelReply:
        if self.passed_over_until is not None:
            self.pass_over()  # this request is the probe, and the others do not wait for it
        try:
            reply = await ask(self.model, has_next)
        except ContextOverflow:
            self.failures, self.passed_over_until = 0, None
            raise
        except ModelUnavailable as error:
            self.pass_over(error.retry_after)
            raise
        except ModelError:
            self.failures += 1
            if self.failures >= _FAILURES_IN_A_ROW:
                self.pass_over()
            raise
        self.failures, self.passed_over_until = 0, None
        return reply


class Fallback(Model):
    """It has the first model's name and window.

    Its `capacity` is its own, and is down only while none of the models answers. Turns that queued
    for the first model's would stay there through that model's outage.
    """

    def __init__(self, models: Sequence[Model]) -> None:
        self.models = models
        self._choices = [_Choice(model) for model in models]
        self.name = models[0].name
        if limits := [model.capacity for model in models if model.capacity]:
            self.capacity = Capacity(
                max(each.slots for each in limits),
                max_waiting=limits[0].max_waiting,
                outage_seconds=max(each.outage_seconds for each in limits),
            )

    @property
    def context_window(self) -> int | None:  # type: ignore[override]  # a model may learn its own
        return self.models[0].context_window

    async def has_price(self) -> bool | None:
        return await self.models[0].has_price()

    async def generate(self, request: ModelRequest, stream: ModelStream) -> ModelReply:
        async def ask(model: Model, has_next: bool) -> ModelReply:
            try:
                return await model.generate(request, stream)
            except ModelError:
                if has_next:
                    stream.reset()
                raise

        return await self.first_answer(ask, can_shrink=False)

    async def first_answer(self, ask: Ask, *, can_shrink: bool) -> ModelReply:
        """With `can_shrink`, an overflow is raised at once, so the session keeps to that model."""
        left, errors = list(self._choices), []
        while left:
            now = asyncio.get_running_loop().time()
            choice = next((each for each in left if each.is_due(now)), left[0])
            left.remove(choice)
            try:
                return await choice.ask(ask, bool(left))
            except ModelError as error:
                if can_shrink and isinstance(error, ContextOverflow):
                    raise
                errors.append(error)
                if left:
                    log.warning("model failed, so the next is asked", model=choice.model.name)
        raise _combined(errors, self.capacity.outage_seconds if self.capacity else inf)


def _combined(errors: Sequence[ModelError], longest_wait: float) -> ModelError:
    """One error of the kind that leaves a way on: a later request, or else a shorter one."""
    text = "no model answered: " + "; ".join(map(str, errors))
    waits = [error.retry_after for error in errors if isinstance(error, ModelUnavailable)]
    if waits and min(waits) <= longest_wait:
        kind = ModelUnavailable if len(waits) == len(errors) else PartlyUnavailable
        return kind(text, min(waits))
    overflowed = any(isinstance(error, ContextOverflow) for error in errors)
    return ContextOverflow(text) if overflowed else ModelError(text)

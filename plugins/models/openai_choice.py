"""Chooses between OpenAI's two APIs, for each request to one model.

Chat Completions comes first, since every compatible server has it. A model moves to Responses by
its name at OpenAI itself, and elsewhere once a refusal points there. A request that Responses
cannot honour stays behind.
"""

import re
from contextlib import suppress

from msgspec import structs

from greenroom.actors import ModelError, ModelReply, ModelRequest, ModelStream, Sampling
from greenroom.bus import Log

from .body import Body
from .endpoint import Endpoint
from .failures import Failure
from .openai import OpenAIModel
from .remote import Quirk
from .responses import ResponsesModel

log = Log("greenroom.models")

CHAT_FIELDS = frozenset(
    {
        *("audio", "frequency_penalty", "function_call", "functions", "logit_bias", "logprobs"),
        *("max_completion_tokens", "max_tokens", "messages", "modalities", "n", "prediction"),
        *("presence_penalty", "reasoning_effort", "response_format", "seed", "stop", "verbosity"),
        "web_search_options",
    }
)
"""The fields of a Chat Completions request that a Responses request does not have."""

_NEEDS_RESPONSES = re.compile(r"gpt-(5\.[6-9]|[6-9])|[\w.-]+-(pro|codex|deep-research)\b")
_POINTS_TO_RESPONSES = re.compile(r"(?<![\w./])/?(v1)?/responses\b|Responses API")
_NO_SUCH_ROUTE = re.compile(r"HTTP 40[45]:")
_LEAST_OUTPUT_TOKENS = 16


class _Redirected(ModelError):
    """Chat Completions refused a request, and pointed to Responses."""


class ChoosingModel(OpenAIModel):
    def __init__(self, model: str, endpoint: Endpoint, *, chat_only: bool) -> None:
        super().__init__(model, endpoint)
        self._responses = ResponsesModel(model, endpoint)
        self._needs_responses = endpoint.hosted and bool(_NEEDS_RESPONSES.match(model))
        self._obstacle = "the provider's api is 'chat'" if chat_only else None
        """Why no request can use Responses."""
        self._has_route = endpoint.hosted
        self._has_warned = False

    async def generate(self, request: ModelRequest, stream: ModelStream) -> ModelReply:
        if not self._needs_responses:
            with suppress(_Redirected):
                return await super().generate(request, stream)
        reply = await self._ask_redirected(request, stream)
        self._needs_responses = True  # only now, since a refusal may just quote one user's words
        return reply

    async def _ask_redirected(self, request: ModelRequest, stream: ModelStream) -> ModelReply:
        if not (obstacle := self._obstacle or _lacking(request.sampling)):
            try:
                reply = await self._responses.generate(request, stream)
            except ModelError as error:
                if self._has_route or not _NO_SUCH_ROUTE.search(str(error)):
                    raise
                obstacle = self._obstacle = "this server does not have it"
            else:
                self._has_route, self.context_window = True, self._responses.context_window
                return reply
        return await self._stay_on_chat(request, stream, obstacle)

    async def _stay_on_chat(
        self, request: ModelRequest, stream: ModelStream, obstacle: str
    ) -> ModelReply:
        """Some of the models that need Responses take tools here too, if they do not reason."""
        sampling = request.sampling
        if turned_off := bool(request.tools) and sampling.thinking is None and not self._prompted:
            request = structs.replace(request, sampling=structs.replace(sampling, thinking=0))
        try:
            reply = await super().generate(request, stream)
        except _Redirected as refusal:
            raise ModelError(f"{refusal} (the Responses API is not used: {obstacle})") from None
        if turned_off and not self._has_warned:
            self._has_warned = True
            log.warning(
                "reasoning is off, since tools need that on Chat Completions",
                model=self.name,
                why_not_responses=obstacle,
            )
        return reply

    def _workaround(
        self, failure: Failure, request: ModelRequest, quirks: frozenset[Quirk], refused: Body
    ) -> tuple[frozenset[Quirk], Body] | None:
        # Some gateways pass a refusal on as 500, but a 500 may also tell of their own trouble.
        words, status = str(failure)[:4000], failure.status
        is_refusal = status in (400, 404, 422) or (status == 500 and "supported" in words)
        if is_refusal and not failure.overflow and _POINTS_TO_RESPONSES.search(words):
            raise _Redirected(str(self._error(failure)))
        return super()._workaround(failure, request, quirks, refused)


def _lacking(sampling: Sampling) -> str | None:
    """Why Responses cannot honour these settings, if it cannot."""
    if sampling.seed is not None:
        return "it has no seed"
    if fields := sorted(CHAT_FIELDS & sampling.extra.keys()):
        return f"it has no {' or '.join(fields)}, which is in extra"
    if sampling.max_tokens is not None and sampling.max_tokens < _LEAST_OUTPUT_TOKENS:
        return f"it takes no max_tokens under {_LEAST_OUTPUT_TOKENS}"
    return None

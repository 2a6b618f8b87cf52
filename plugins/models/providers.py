"""The plugins for model servers. The HTTP code is imported when the first model is made."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal
from urllib.parse import urlsplit

from greenroom.actors import Model, Provider
from greenroom.bus import InvalidArgument
from greenroom.kernel import Plugin

from .settings import ProviderSettings

if TYPE_CHECKING:
    from .endpoint import Endpoint


@dataclass(kw_only=True, eq=False)
class HttpProvider(ProviderSettings, Plugin, ABC):
    """A plugin that provides the models of one server."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._endpoint: Endpoint | None = None

    def provides(self) -> Iterable[object]:
        return [Provider(self.name, self._make)]

    async def stop(self) -> None:
        if self._endpoint:
            await self._endpoint.close()

    def _make(self, model: str) -> Model:
        if not model:
            raise InvalidArgument(f"{self.name!r} is a provider; name a model: {self.name}:MODEL")
        from .endpoint import Endpoint

        if self._endpoint is None:
            self._endpoint = Endpoint(self._url(), {**self._credentials(), **self.headers}, self)
        return self._model(model, self._endpoint)

    @abstractmethod
    def _model(self, model: str, endpoint: "Endpoint") -> Model: ...

    def _key(self) -> str:
        key = os.environ.get(self.key_variable, "") if self.api_key is None else self.api_key
        return key.strip()

    def _credentials(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if (key := self._key()) else {}

    def _url(self) -> str:
        return self.base_url or os.environ.get(f"{self.variables}_BASE_URL") or self.hosted_url


@dataclass(kw_only=True, eq=False)
class OpenAI(HttpProvider):
    """OpenAI, or any server that has its Chat Completions or its Responses API.

    It honours `OPENAI_BASE_URL`, `OPENAI_API_KEY` and `OPENAI_WIRE_API`.
    """

    variables = "OPENAI"
    hosted_url = "https://api.openai.com/v1"

    name: str = "openai"
    api: Literal["auto", "chat", "responses"] | None = None
    """`auto` is Chat Completions, or Responses if a model needs it. None reads the variable."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.api is not None:
            self._api()

    def _model(self, model: str, endpoint: "Endpoint") -> Model:
        from .openai_choice import ChoosingModel
        from .responses import ResponsesModel

        if (api := self._api()) == "responses":
            return ResponsesModel(model, endpoint)
        return ChoosingModel(model, endpoint, chat_only=api == "chat")

    def _api(self) -> str:
        variable = self.key_variable.removesuffix("API_KEY") + "WIRE_API"
        api = (os.environ.get(variable, "").strip() or "auto") if self.api is None else self.api
        if api not in ("auto", "chat", "responses"):
            setting = variable if self.api is None else "api"
            raise InvalidArgument(
                f"provider {self.name!r}: {setting} must be auto, chat or responses, not {api!r}"
            )
        return api


@dataclass(kw_only=True, eq=False)
class Anthropic(HttpProvider):
    """Anthropic's Messages API. It honours `ANTHROPIC_BASE_URL` and `ANTHROPIC_API_KEY`."""

    variables = "ANTHROPIC"
    hosted_url = "https://api.anthropic.com"

    name: str = "anthropic"
    cache: bool = True
    """Mark the prompt for caching, so that the next step pays little for it."""

    def _model(self, model: str, endpoint: "Endpoint") -> Model:
        from .anthropic import AnthropicModel

        return AnthropicModel(model, endpoint, cache=self.cache)

    def _credentials(self) -> dict[str, str]:
        if key := self._key():
            return {"x-api-key": key}
        token = os.environ.get(self.key_variable.removesuffix("API_KEY") + "AUTH_TOKEN", "").strip()
        return {"Authorization": f"Bearer {token}"} if token and self.api_key is None else {}

    def _url(self) -> str:
        return super()._url().rstrip("/").removesuffix("/v1")


@dataclass(kw_only=True, eq=False)
class Ollama(HttpProvider):
    """Ollama's native API. It honours `OLLAMA_HOST` and `OLLAMA_API_KEY`."""

    variables = "OLLAMA"
    hosted_url = "https://ollama.com"

    name: str = "ollama"
    # Ollama queues what it cannot run yet and says nothing meanwhile, which looks like a stall.
    max_concurrent: int = 4
    stall_timeout: float = 600.0

    def _model(self, model: str, endpoint: "Endpoint") -> Model:
        from .ollama import OllamaModel

        return OllamaModel(model, endpoint)

    def _url(self) -> str:
        """Read the address as Ollama's own clients do: scheme, host and port are all optional."""
        address = (self.base_url or os.environ.get("OLLAMA_HOST", "")).strip()
        address = address.rstrip("/").removesuffix("/v1").removesuffix("/api")
        if "://" in address:
            return address
        try:
            parts = urlsplit(f"http://{address}")
            host, port = parts.hostname or "127.0.0.1", parts.port or 11434
        except ValueError:
            raise InvalidArgument(
                f"provider {self.name!r}: write its address as HOST:PORT"
            ) from None
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)  # these are bind addresses
        return f"http://{f'[{host}]' if ':' in host else host}:{port}{parts.path}"

import os
from contextlib import AsyncExitStack

import pytest

from greenroom.plugins.models import Anthropic, Ollama, OpenAI
from tests.fake_openai import FakeOpenAI, echo, history_fault
from tests.plugins.models.asking import (
    anthropic_fault,
    anthropic_reply,
    ollama_description,
    ollama_reply,
)
from tests.plugins.models.responses_wire import responses_fault, responses_reply


@pytest.fixture(autouse=True)
def no_provider_variables(monkeypatch):
    """The developer's own keys and servers stay out of these tests."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "OLLAMA_")):
            monkeypatch.delenv(name)


@pytest.fixture
async def connect():
    """`await connect(OpenAI, *replies, **settings)` gives a model and its scripted server."""
    wires = {
        OpenAI: (echo, history_fault),
        "responses": (responses_reply("ok"), responses_fault),
        Anthropic: (anthropic_reply("ok"), anthropic_fault),
        Ollama: (ollama_reply("ok"), None),
    }
    async with AsyncExitStack() as stack:

        async def connect(kind, *replies, described=None, **settings):
            if kind is Ollama:
                replies = (described or ollama_description("tools", "vision"), *replies)
            default, check = wires["responses" if settings.get("api") == "responses" else kind]
            server = FakeOpenAI(*replies, default=default, check=check)
            await stack.enter_async_context(server)
            plugin = kind(**{"base_url": server.url, "retry_delay": 0, **settings})
            stack.push_async_callback(plugin.stop)
            [provider] = plugin.provides()
            return provider.make("m"), server

        yield connect

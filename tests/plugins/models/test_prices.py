"""No request is made here: a model is priced by its server's URL alone."""

import subprocess
import sys

import pytest

from greenroom.actors import Usage
from greenroom.plugins.models import Anthropic, Ollama, OpenAI
from greenroom.plugins.models.prices import PriceEntry
from tests.plugins.models.asking import ask


def model_of(plugin, name):
    return plugin.provides()[0].make(name)


def test_a_hosted_model_is_priced_with_its_cache_rates():
    usage = Usage(100_000, 1000, cache_read_tokens=60_000, cache_write_tokens=30_000)
    dollars = (10_000 * 1 + 60_000 * 0.1 + 30_000 * 1.25 + 1000 * 5) / 1e6
    assert model_of(Anthropic(), "claude-haiku-4-5").price(usage) == pytest.approx(dollars)
    assert model_of(OpenAI(), "gpt-4o").price(Usage(1000, 100)) == pytest.approx(0.0035)


def test_another_listed_host_has_its_own_prices():
    groq = OpenAI(name="groq", base_url="https://api.groq.com/openai/v1")
    assert model_of(groq, "llama-3.3-70b-versatile").price(Usage(1000, 100)) > 0


@pytest.mark.parametrize(
    ("plugin", "name"),
    [
        (OpenAI(), "no-such-model"),
        (OpenAI(base_url="https://localhost/v1"), "gpt-4o"),
        (OpenAI(base_url="http://localhost/v1"), "gpt-4o"),
        (OpenAI(base_url="https://api.githubcopilot.com"), "gpt-4o"),
        (Ollama(), "gpt-oss-20b"),
    ],
    ids=range(5),
)
def test_an_unknown_price_is_none_and_never_zero(plugin, name):
    assert model_of(plugin, name).price(Usage(1000, 100)) is None


async def test_the_window_comes_from_the_table_unless_it_is_given(connect):
    for given, window in [(None, 128_000), (5000, 5000)]:
        model, _ = await connect(OpenAI, context_window=given)
        model._price_entry = PriceEntry(OpenAI.hosted_url, "gpt-4o")
        await ask(model)
        assert model.context_window == window


def test_the_table_is_loaded_off_the_event_loop():
    program = """
import asyncio, sys, threading
from greenroom.plugins.models.prices import PriceEntry
def note(event, arguments):
    if event == "import" and arguments[0] == "genai_prices.data":
        print(threading.current_thread() is threading.main_thread())
sys.addaudithook(note)
asyncio.run(PriceEntry("https://api.openai.com/v1", "gpt-4o").loaded())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False"]

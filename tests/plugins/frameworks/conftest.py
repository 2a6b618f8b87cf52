import pytest

from tests.fake_openai import FakeOpenAI
from tests.hosting import host  # noqa: F401
from tests.plugins.frameworks.their_agents import NEEDS


@pytest.fixture(params=NEEDS, ids=lambda build: build.__name__)
def build(request):
    pytest.importorskip(NEEDS[request.param])
    return request.param


@pytest.fixture
async def server():
    async with FakeOpenAI() as server:
        yield server

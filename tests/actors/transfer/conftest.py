import pytest

from greenroom import Agent, Runtime
from greenroom.testing import FunctionModel


@pytest.fixture
async def sessions():
    """Their model answers with the texts of the context that it was given, one on each line."""
    model = FunctionModel(lambda messages: "\n".join(each.text for each in messages))
    async with Runtime(":memory:", agents=[Agent(model=model)]) as runtime:
        yield runtime.sessions

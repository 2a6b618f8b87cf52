import pytest

from tests.host.client.cast import agents, waiting_agents
from tests.host.client.conformance import Conformance


class TestShards(Conformance):
    @pytest.fixture
    async def host(self, front):
        async with front(setup=None, agents=agents() + waiting_agents(), drain_seconds=0) as shards:
            yield shards

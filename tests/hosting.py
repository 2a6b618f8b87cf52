import pytest

from greenroom import Agent, Runtime
from tests.scripting import Script


class Host:
    """Starts runtimes, one after another, on one store."""

    def __init__(self, store):
        self.store = store
        self.runtime = None

    async def start(self, *agents, **settings):
        await self.stop()
        self.runtime = Runtime(self.store, agents=agents, **{"drain_seconds": 0} | settings)
        await self.runtime.start()
        self._last = agents, settings
        return self.runtime

    async def session(self, *answers, runtime=(), **settings):
        """A session "s" whose model gives these answers."""
        self.model = settings.setdefault("model", Script(*answers))
        await self.start(Agent(**settings), **dict(runtime))
        return await self.runtime.sessions.create("s")

    async def restart(self, session_id="s"):
        agents, settings = self._last
        await self.start(*agents, **settings)
        return await self.runtime.sessions.get(session_id)

    async def stop(self):
        if self.runtime:
            await self.runtime.stop()


@pytest.fixture
async def host(tmp_path):
    host = Host(tmp_path / "store")
    yield host
    await host.stop()

import asyncio
import inspect

import pytest

import greenroom
from greenroom.actors import Session, Sessions, Turn
from greenroom.blocking import Blocking
from greenroom.client import RemoteSession, RemoteTurn
from greenroom.client.catalogue import RemoteSessions
from tests.host.client.cast import agents, waiting_agents
from tests.host.client.conformance import Conformance
from tests.host.server.rig import TOKEN, served

END = object()


class InThreads:
    """Lets the async suite drive a blocking handle, by making each call in a thread."""

    def __init__(self, handle):
        self._handle = handle

    def __getattr__(self, name):
        member = getattr(self._handle, name)
        if not inspect.isfunction(member):
            return wrap(member)

        def call(*args, **kwargs):
            return wrap(member(*args, **kwargs))

        if inspect.iscoroutinefunction(member.__wrapped__):
            return lambda *args, **kwargs: asyncio.to_thread(call, *args, **kwargs)
        return call

    def __eq__(self, other):
        return self._handle == other._handle

    def __hash__(self):
        return hash(self._handle)

    async def __aenter__(self):
        return wrap(await asyncio.to_thread(self._handle.__enter__))

    async def __aexit__(self, *error):
        await asyncio.to_thread(self._handle.__exit__, *error)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if (item := await asyncio.to_thread(next, self._handle, END)) is END:
            raise StopAsyncIteration
        return item

    async def aclose(self):
        self._handle.close()


def wrap(value):
    return InThreads(value) if isinstance(value, Blocking) or inspect.isgenerator(value) else value


@pytest.fixture
def runtime(tmp_path):
    return greenroom.Runtime(
        tmp_path / "store", agents=agents() + waiting_agents(), drain_seconds=0
    )


class TestRuntime(Conformance):
    @pytest.fixture
    async def host(self, runtime):
        async with runtime:
            yield runtime


class TestClient(Conformance):
    @pytest.fixture
    async def host(self, runtime):
        async with runtime, served(runtime) as url, greenroom.connect(url, token=TOKEN) as client:
            yield client


class TestBlockingRuntime(Conformance):
    @pytest.fixture
    async def host(self, runtime):
        async with InThreads(greenroom.blocking(runtime)) as host:
            yield host


class TestBlockingClient(Conformance):
    @pytest.fixture
    async def host(self, runtime):
        async with (
            runtime,
            served(runtime) as url,
            InThreads(greenroom.connect(url, token=TOKEN)) as client,
        ):
            yield client


@pytest.mark.parametrize(
    ("local", "remote"), [(Sessions, RemoteSessions), (Session, RemoteSession), (Turn, RemoteTurn)]
)
def test_a_remote_handle_has_every_call_with_the_same_parameters(local, remote):
    def calls(kind):
        return {
            name: [(p.name, p.kind, p.default) for p in inspect.signature(call).parameters.values()]
            for name, call in inspect.getmembers(kind, inspect.isfunction)
            if not name.startswith("_")
        }

    assert calls(remote) == calls(local)

import asyncio
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

import pytest

import greenroom
from tests.bus.receivers import Receiver, record, until_standing
from tests.host.client.cast import agents, collector
from tests.host.server.rig import TOKEN, served
from tests.scripting import stored


class Wire:
    """Stands between a client and a server, and can lose a reply or be unplugged."""

    def __init__(self, url):
        self.lead_to(url)
        self.on_loss = None
        """If set, the next reply is lost and this is called."""
        self._port = 0
        self._writers = set()

    def lead_to(self, url):
        self.target = int(url.rpartition(":")[2])

    async def plug(self):
        self._listener = await asyncio.start_server(self._join, "127.0.0.1", self._port)
        self._port = self._listener.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    def unplug(self):
        self._listener.close()
        self.cut()

    async def _join(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.target)
        self._writers |= {to_client, to_server}
        with suppress(asyncio.CancelledError):
            await asyncio.gather(
                self._copy(from_client, to_server, False), self._copy(from_server, to_client, True)
            )

    async def _copy(self, reader, writer, replies):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                if replies and self.on_loss:
                    on_loss, self.on_loss = self.on_loss, None
                    on_loss()
                    break
                writer.write(data)
        writer.close()


@pytest.fixture
async def runtime():
    async with greenroom.Runtime(":memory:", agents=agents()) as runtime:
        yield runtime


@pytest.fixture
async def wire(runtime):
    async with served(runtime) as url:
        wire = Wire(url)
        await wire.plug()
        yield wire
        wire.unplug()


@pytest.fixture
async def client(wire):
    async with greenroom.connect(wire.url, token=TOKEN) as client:
        yield client


async def test_a_call_whose_reply_is_lost_acts_once(client, wire, runtime):
    def losing(call):
        wire.on_loss = wire.cut
        return call

    session = await losing(client.sessions.create("s"))
    await (await losing(session.send("hi"))).result()
    await losing(session.add_message("user", "note"))
    before = (await session.info()).prompt_tokens
    assert (await losing(session.update(usage=greenroom.Usage(5)))).prompt_tokens == before + 5
    fork = await losing(session.fork())
    assert len(await fork.messages()) == 3
    await losing(client.sessions.delete("s"))
    assert [info.id for info in await runtime.sessions.list()] == [fork.id]


async def test_a_server_that_has_forgotten_a_call_does_not_guess(client, wire, runtime):
    async def losing_to_a_new_server(call):
        async with served(runtime) as url:
            await client.agents()  # so that the call goes out on a live connection
            wire.on_loss = lambda: (wire.lead_to(url), wire.cut())
            try:
                return await call
            finally:
                wire.lead_to(first)

    first = f":{wire.target}"
    session = await losing_to_a_new_server(client.sessions.create())
    await losing_to_a_new_server(session.send("hi"))
    with pytest.raises(greenroom.ReplyLost):
        await losing_to_a_new_server(session.add_message("user", "note"))
    await session.wait_idle()
    assert [info.message_count for info in await runtime.sessions.list()] == [3]


async def test_a_signal_that_is_resent_across_a_restart_counts_once(client, wire, tmp_path):
    @asynccontextmanager
    async def server():
        async with greenroom.Runtime(tmp_path, agents=[collector]) as own, served(own) as url:
            wire.unplug()
            wire.lead_to(url)
            await wire.plug()
            yield own

    lost = asyncio.Event()
    async with server() as first:
        session = await client.sessions.create("s")
        turn = await session.send("paid")
        wire.on_loss = lambda: (wire.unplug(), lost.set())
        signalling = asyncio.create_task(session.signal("paid", 5))
        await lost.wait()
        assert len(await stored(first, "signal.received")) == 1
    assert not signalling.done()
    async with server():
        await signalling
        await session.signal("paid", 0)
        assert (await turn.result()).output == [5]


async def test_a_named_subscription_loses_nothing_to_broken_connections(client, wire, runtime):
    session = await runtime.sessions.create()
    got = []
    async with client.bus.subscribe("job", name="n") as events:
        for number in range(5):
            await session.record("job", number)
            while number not in got:
                got.append((await anext(events)).data)
            wire.cut()
    assert sorted(set(got)) == [0, 1, 2, 3, 4]


async def test_a_failing_callback_keeps_each_session_s_order_over_broken_connections(
    client, wire, runtime
):
    receiver, calls = Receiver(), []

    async def deliver(event):
        calls.append(event)
        if len(calls) in (4, 9, 10):
            wire.cut()
        if len(calls) in (2, 4, 7, 14, 15):
            raise OSError
        await receiver(event)

    for name in "abc":
        await record(runtime, name, *range(6))
    await client.bus.attach("job.*", deliver, name="n", start="beginning", concurrency=2)
    await until_standing(runtime, (0, 0, 0))
    assert [list(dict.fromkeys(receiver.of(name))) for name in "abc"] == [list(range(6))] * 3


async def test_a_wait_for_an_event_can_be_given_up_and_made_again(client):
    async with client.bus.subscribe("a") as events:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(events), 0.01)
        await client.bus.publish("a", 1)
        assert (await anext(events)).data == 1


async def test_a_call_gives_up_after_its_patience_but_a_callback_never_does(wire, runtime):
    got = asyncio.Queue()
    async with greenroom.connect(wire.url, token=TOKEN, patience=0.1) as client:
        await client.bus.attach("session.created", got.put_nowait, name="n")
        wire.unplug()
        for _ in range(2):
            with pytest.raises(greenroom.RuntimeStopped, match=wire.url):
                await client.sessions.list()
        with pytest.raises(greenroom.Unreachable):
            await client.sessions.create()
        await runtime.sessions.create("s")
        await wire.plug()
        assert (await got.get()).session_id == "s"


async def test_closing_a_client_ends_its_waits(client):
    session = await client.sessions.create()
    turn = await session.send("later", at=timedelta(hours=1))
    events, stream = await client.bus.subscribe("a").__aenter__(), session.events(after=1)
    await anext(stream)
    waits = asyncio.gather(turn.result(), anext(events), anext(stream), return_exceptions=True)
    await session.info()
    await client.stop()
    assert all(isinstance(each, greenroom.RuntimeStopped) for each in await waits)


async def test_a_wrong_address_or_token_fails_at_once(wire, monkeypatch):
    monkeypatch.delenv("GREENROOM_TOKEN", raising=False)
    with pytest.raises(greenroom.AccessDenied, match="GREENROOM_TOKEN"):
        greenroom.connect(wire.url)
    with pytest.raises(greenroom.AccessDenied, match="refuses this token"):
        await greenroom.connect(wire.url, token="wrong").start()
    with pytest.raises(greenroom.InvalidArgument, match="without /v1"):
        await greenroom.connect(f"{wire.url}/v1", token=TOKEN).start()
    for address in ("127.0.0.1:8321", "", "http://127.0.0.1:port"):
        with pytest.raises(greenroom.InvalidArgument):
            greenroom.connect(address, token=TOKEN)
    wire.unplug()
    with pytest.raises(greenroom.Unreachable):
        await greenroom.connect(wire.url, token=TOKEN, patience=1000).start()

import asyncio
import queue

import pykka
import pytest

from greenroom import InvalidArgument, Runtime, RuntimeStopped, SubscriptionBusy


@pytest.fixture
async def runtime():
    async with Runtime(":memory:") as runtime:
        yield runtime


async def test_a_subscriber_gets_the_stored_event(runtime):
    async with runtime.bus.subscribe("session.*") as events:
        session = await runtime.sessions.create("a", title="T")
        await session.add_message("user", "not matched")
        await session.archive()
        created, archived = await anext(events), await anext(events)
    assert (created.topic, created.seq, created.data.title) == ("session.created", 1, "T")
    assert (archived.topic, archived.seq) == ("session.archived", 3)
    assert (await runtime.journal.read("a"))[0] == created


async def test_overflow_is_counted_in_a_gap_where_it_happened(runtime):
    async with runtime.bus.subscribe("app.*", buffer=2) as events:
        for number in range(7):
            await runtime.bus.publish("app.tick", number)
        assert [(await anext(events)).data for _ in range(2)] == [0, 1]
        await runtime.bus.publish("app.tick", 7)
        gap, last = await anext(events), await anext(events)
    assert (gap.topic, gap.data.missed, last.data, last.seq) == ("bus.gap", 5, 7, None)


@pytest.mark.parametrize("topic", ["session.created", "turn.delta", "bus.gap", "a.*", ""])
async def test_publish_refuses_built_in_and_malformed_topics(runtime, topic):
    with pytest.raises(InvalidArgument):
        await runtime.bus.publish(topic, 1)


async def test_a_named_subscription_resumes_with_the_event_that_was_not_handled(tmp_path):
    async with Runtime(tmp_path) as runtime:
        await runtime.sessions.create("before")
        with pytest.raises(ZeroDivisionError):
            async with runtime.bus.subscribe("session.created", name="audit") as events:
                for name in "abc":
                    await runtime.sessions.create(name)
                assert [(await anext(events)).session_id for _ in range(2)] == ["a", "b"]
                raise ZeroDivisionError
    async with Runtime(tmp_path) as runtime:
        for expected in "bc":
            async with runtime.bus.subscribe("session.created", name="audit") as events:
                assert (await anext(events)).session_id == expected


async def test_a_name_has_one_consumer_and_can_be_dropped(runtime):
    await runtime.sessions.create("old")
    async with runtime.bus.subscribe("**", name="n"):
        with pytest.raises(SubscriptionBusy):
            await runtime.bus.subscribe("**", name="n").__aenter__()
        with pytest.raises(SubscriptionBusy):
            await runtime.bus.drop("n")
    await runtime.bus.drop("n")
    async with runtime.bus.subscribe("**", name="n", start="beginning") as events:
        assert (await anext(events)).session_id == "old"


async def test_a_lagging_subscriber_hears_only_that_a_session_was_deleted(tmp_path):
    async with Runtime(tmp_path) as runtime:
        await runtime.sessions.create("a", title="secret")
        await runtime.sessions.delete("a")
        async with runtime.bus.subscribe("**", name="n", start="beginning") as events:
            assert (await anext(events)).topic == "session.deleted"


@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError])
@pytest.mark.parametrize(("name", "expected"), [(None, ["a", "b"]), ("n", ["a", "a", "b"])])
async def test_a_failed_callback_is_retried_only_if_it_is_named(runtime, name, expected, error):
    seen, done = [], asyncio.Event()

    async def callback(event):
        seen.append(event.session_id)
        if len(seen) == 1:
            raise error
        if len(seen) == len(expected):
            done.set()

    await runtime.bus.attach("session.created", callback, name=name)
    await runtime.sessions.create("a")
    await runtime.sessions.create("b")
    await done.wait()
    assert sorted(seen) == expected  # "b" does not wait for the retry


async def test_a_plain_pykka_actor_can_subscribe(runtime):
    seen = queue.Queue()

    class Listener(pykka.ThreadingActor):
        def on_receive(self, message):
            seen.put(message.session_id)

    ref = Listener.start()
    try:
        await runtime.bus.attach("session.created", ref)
        await runtime.sessions.create("a")
        assert await asyncio.to_thread(seen.get, timeout=20) == "a"
    finally:
        ref.stop()


async def test_stopping_delivers_what_is_waiting_and_then_ends_the_wait():
    seen = []
    async with Runtime(":memory:") as runtime:
        await runtime.bus.attach("app.*", lambda event: seen.append(event.data))
        events = await runtime.bus.subscribe("app.*").__aenter__()
        await runtime.bus.publish("app.last", 1)
    assert seen == [(await anext(events)).data] == [1]
    with pytest.raises(RuntimeStopped):
        await anext(events)


@pytest.mark.parametrize("name", [None, "audit"])
async def test_reading_a_subscription_that_was_not_entered_is_refused(runtime, name):
    await runtime.sessions.create("a")
    with pytest.raises(InvalidArgument, match="async with"):
        await asyncio.wait_for(anext(runtime.bus.subscribe("**", name=name)), 20)


async def test_a_callback_can_close_its_own_attachment(runtime):
    seen = []

    async def once(event):
        await attachment.close()
        seen.append(event.session_id)

    attachment = await runtime.bus.attach("session.created", once, name="audit")
    for name in "ab":
        await runtime.sessions.create(name)
    async with asyncio.timeout(20):
        while not attachment.closed:
            await asyncio.sleep(0)
    async with runtime.bus.subscribe("session.created", name="audit") as events:
        assert (seen, (await anext(events)).session_id) == (["a"], "b")


async def test_closing_with_grace_keeps_the_place(runtime):
    arrived = asyncio.Event()

    async def handle(event):
        arrived.set()
        await asyncio.sleep(0.01)

    attachment = await runtime.bus.attach("session.created", handle, name="audit")
    await runtime.sessions.create("a")
    await arrived.wait()
    await attachment.close(20)
    await runtime.sessions.create("b")
    async with runtime.bus.subscribe("session.created", name="audit") as events:
        assert (await anext(events)).session_id == "b"


async def test_a_failing_named_callback_does_not_hold_up_closing(runtime):
    failed = asyncio.Event()

    def fail(event):
        failed.set()
        raise ValueError

    attachment = await runtime.bus.attach("session.created", fail, name="audit")
    await runtime.sessions.create("a")
    await failed.wait()
    await asyncio.wait_for(attachment.close(3600), 20)
    async with runtime.bus.subscribe("session.created", name="audit") as events:
        assert (await anext(events)).session_id == "a"

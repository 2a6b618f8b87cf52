"""What every way of reaching a runtime promises.

Subclass `Conformance` with a fixture `host`: something started, with `.sessions` and `.bus`, an
empty store, and the `agents` and `waiting_agents` of `tests.host.client.cast`.
"""

import asyncio
from contextlib import aclosing, nullcontext
from datetime import UTC, datetime, timedelta
from types import MappingProxyType

import pytest
from msgspec import to_builtins

import greenroom as g
from tests.bus.receivers import record, until_standing
from tests.host.client.cast import text_shown, until, until_shown
from tests.scripting import waiting

ODD_IDS = [
    *("a/b", "/", "a//b/", ".", "..", "~..", "~.", "~a", "../x", "a/events", "%", "%2F", "%252e"),
    *("a b+c", "?x=1#y", "a;b", "{id}", "null", "a\nb\x00", "A", "a", "会" * 256, "😀"),
]


async def said(session, text="hi"):
    return await (await session.send(text)).result()


async def halted(host, gate):
    """A session and its turn, in the middle of the answer."""
    session = await host.sessions.create(agent="halting")
    turn = await session.send(str(gate))
    async with aclosing(turn.events()) as events:
        await until_shown(events, "Hello, ")
    return session, turn


async def asking(session):
    turn = await session.send('!refund {"cents": 5}')
    async with aclosing(turn.events()) as events:
        return turn, (await until(events, "approval.requested"))[-1].data


async def started(host, agent, text):
    session = await host.sessions.create(agent=agent)
    return session, await session.send(text)


class Conformance:
    async def test_a_turn_gives_a_typed_result_and_history(self, host):
        session = await host.sessions.create("s", title="T", metadata=MappingProxyType({"a": 1}))
        turn = await session.send("one\u2028\r\n\x00 \ud83d", metadata={"chat": [7]})
        result = await turn.result()
        assert isinstance(result, g.TurnResult) and result.usage.total_tokens > 0
        assert (result.status, result.metadata) == ("completed", {"chat": [7]})
        asked, answered = await session.messages()
        assert (asked.text, answered.text) == ("one\u2028\r\n\x00 \ufffd", result.text)
        assert await session.messages(1, before=answered.id) == [asked]
        info, status = await session.info(), await session.status()
        assert (info.title, info.metadata, info.turn_count) == ("T", {"a": 1}, 1)
        assert isinstance(status, g.Status) and status.state == "idle"
        assert await (await session.turn(turn.id)).result(0) == result
        assert (await session.summary()).agents_spawned == 0

    async def test_every_id_reaches_its_own_session(self, host):
        for id in ODD_IDS:
            await (await host.sessions.create(id, title=id)).remember(id, 1, namespace=id)
        for id in ODD_IDS:
            session = await host.sessions.get(id)
            assert (await session.info()).title == id
            assert await session.memories() == [g.MemoryEntry(id, id, 1)]
        await host.sessions.create("child", parent="null")
        assert [info.id for info in await host.sessions.list(parent="null")] == ["child"]
        shared = await host.sessions.shared("team/1")
        assert (await shared.info()).id == "$$team/1"

    async def test_errors_keep_their_classes(self, host):
        sessions = host.sessions
        session = await sessions.create("s")
        await session.send("one", key="k")
        for error, call in [
            (g.SessionNotFound, lambda: sessions.get("missing")),
            (g.SessionNotFound, lambda: sessions.delete("missing")),
            (g.SessionNotFound, lambda: sessions.restore()),
            (g.SessionExists, lambda: sessions.create("s")),
            (g.AgentNotFound, lambda: sessions.create(agent="nobody")),
            (g.KeyConflict, lambda: session.send("two", key="k")),
            (g.TurnNotFound, lambda: session.turn("t99-00")),
            (g.MessageNotFound, lambda: session.fork("m99-00")),
            (g.ApprovalNotFound, lambda: session.approve("c1")),
            (g.LimitExceeded, lambda: session.rename("x" * 2**21)),
            (g.InvalidArgument, lambda: sessions.get("")),
            (g.InvalidArgument, lambda: sessions.get(None)),
            (g.InvalidArgument, lambda: sessions.get("\ud83d")),
            (g.InvalidArgument, lambda: sessions.create("a$$b")),
            (g.InvalidArgument, lambda: sessions.list(cursor="nonsense")),
            (g.InvalidArgument, lambda: session.send("")),
            (g.InvalidArgument, lambda: session.send(5)),
            (g.InvalidArgument, lambda: session.send("x", when_busy="later")),
            (g.InvalidArgument, lambda: session.send("x", at=datetime(2099, 1, 1))),
            (g.InvalidArgument, lambda: session.send("x", metadata={"a": object()})),
            (g.InvalidArgument, lambda: session.messages(-1)),
            (g.InvalidArgument, lambda: host.bus.publish("turn.finished")),
        ]:
            with pytest.raises(error):
                await call()
        await session.wait_idle()
        assert (await session.info()).turn_count == 1

    async def test_a_repeated_key_gives_the_first_turn(self, host):
        session = await host.sessions.create()
        turns = await asyncio.gather(*(session.send("hi", key="ключ 1") for _ in range(3)))
        assert len({turn.id for turn in turns}) == 1

    async def test_the_catalogue_lists_finds_and_deletes(self, host):
        sessions = host.sessions
        assert await sessions.last() is None
        for name in ("one", "two", "three"):
            await said(await sessions.get_or_create(name, metadata={"n": name}), f"say {name}")
        page = await sessions.list(limit=2)
        rest = await sessions.list(cursor=page.cursor)
        assert [info.id for info in [*page, *rest]] == ["three", "two", "one"]
        assert rest.cursor is None
        assert [info.id for info in await sessions.list(metadata={"n": "two"})] == ["two"]
        assert [info.id for info in await sessions.search("say two")] == ["two"]
        assert await sessions.find("th") == await sessions.last()
        assert len({await sessions.get("one"), await sessions.get_or_create("one")}) == 1
        await sessions.delete("two")
        assert [info.id for info in await sessions.list()] == ["three", "one"]

    async def test_a_sessions_record_can_be_changed(self, host):
        session = await host.sessions.create()
        await session.rename("first")
        await session.update(usage=g.Usage(1, 2), metadata={"a": 1, "b": 2})
        info = await session.update(metadata={"a": None}, todos=[g.Todo("pack")])
        assert (info.title, info.usage, info.metadata) == ("first", g.Usage(1, 2), {"b": 2})
        assert info.has_incomplete_todos
        added = await session.add_message("system", "note", {"by": "me"})
        assert await session.messages() == [added]
        event = await session.record("billing.charged", {"cents": 5})
        assert (event.seq, event.data) == ((await session.info()).seq, {"cents": 5})
        await session.remember("k", None)
        assert [await session.forget("k"), await session.forget("k")] == [True, False]

    async def test_a_session_is_archived_closed_and_brought_back(self, host):
        session = await host.sessions.create("s")
        await session.archive()
        with pytest.raises(g.SessionArchived):
            await session.send("hi")
        assert [len(await host.sessions.list(archived=a)) for a in (False, True, None)] == [0, 1, 1]
        await session.unarchive()
        assert (await session.close(metrics={"n": 1})).state.metrics == {"n": 1}
        with pytest.raises(g.SessionClosed):
            await session.send("hi")
        assert (await host.sessions.restore()).session_id == "s"
        await session.close()
        assert isinstance(await session.restore(), g.Restoration)
        await session.unquarantine()
        assert (await said(session)).status == "completed"

    async def test_history_is_forked_compacted_exported_and_imported(self, host, tmp_path):
        session = await host.sessions.create()
        image = g.Image(b"\x89PNG\xff", "image/png")
        documents = [g.Document.from_bytes(data, "é") for data in (b"%PDF-\xff", b"plain words")]
        await (await session.send("会話", images=[image], documents=documents)).result()
        await said(session)
        first = await session.messages()
        fork = await session.fork(first[1].id, title="F")
        assert [message.text for message in await fork.messages()] == [m.text for m in first[:2]]
        text = "".join([piece async for piece in session.export()])
        (tmp_path / "s.jsonl").write_text(text, "utf-16")
        for copy in (
            await host.sessions.import_text(text, id="copy"),
            await host.sessions.import_file(tmp_path / "s.jsonl"),
        ):
            assert [m.parts for m in await copy.messages()] == [m.parts for m in first]
        assert (first[0].images, first[0].documents) == ([image], documents)
        assert "会話" in "".join([piece async for piece in session.export("markdown")])
        assert (await session.compact()).id == (await session.info()).summary_message_id

    async def test_an_import_says_what_it_left_out(self, host):
        text = '[{"role": "user", "content": "a"}, {"type": "item_reference", "id": "b"}]'
        session = await host.sessions.import_text(text)
        assert (await session.info()).left_out == {"item_reference item": 1}

    async def test_timers_wait_and_can_be_cancelled(self, host):
        session = await host.sessions.create()
        soon = await session.send("a", at=timedelta(hours=1))
        late = await session.send("b", at=datetime(2099, 1, 1, tzinfo=UTC))
        assert [timer.turn_id for timer in await session.timers()] == [soon.id, late.id]
        await session.cancel_timer(soon.id)
        assert [await late.cancel(), await late.cancel()] == [True, False]
        assert await session.timers() == []

    async def test_sessions_are_listed_by_state_agent_and_tenant(self, host, tmp_path):
        async def ids(sessions=host.sessions, **filters):
            return [info.id for info in await sessions.list(**filters)]

        acme = host.tenant("acme").sessions
        await (await host.sessions.create("closed")).close()
        await asking(await host.sessions.create("asks", incognito=True))
        await acme.create("idle", agent="halting")
        running, turn = await halted(host, tmp_path / "gate")
        [of_acme] = await ids(tenant="acme")
        assert await ids(state="streaming") == [running.id]
        assert await ids(agent="halting") == [running.id, of_acme]
        assert await ids(agent="halting", state="idle", tenant="acme") == [of_acme]
        assert await ids(acme, state="idle", tenant="acme") == ["idle"]
        assert await ids(acme, tenant="globex") == await ids(agent="gone") == []
        some = {"state": ["closed", "awaiting_approval"], "limit": 1}
        first = await host.sessions.list(**some)
        last = await host.sessions.list(**some, cursor=first.cursor)
        assert ([info.id for info in first + last], last.cursor) == (["asks", "closed"], None)
        await turn.cancel()
        assert [await ids(state=each) for each in ("streaming", "cancelled")] == [[], [running.id]]
        for wrong in ("running", ["idle", "failed"], [], "", 3):
            with pytest.raises(g.InvalidArgument, match="state"):
                await host.sessions.list(state=wrong)
        assert await host.sessions.tenants() == await acme.tenants() == ["acme"]
        assert await host.tenant("globex").sessions.tenants() == []
        assert await host.sessions.problems() == []

    async def test_the_timers_of_all_sessions_come_soonest_first(self, host):
        acme = host.tenant("acme").sessions
        late, paused, soon = [await each.create() for each in (host.sessions, host.sessions, acme)]
        await late.send("late", at=datetime(2099, 1, 1, tzinfo=UTC))
        await paused.send("paused", at=timedelta(hours=1))
        await paused.archive()
        await soon.schedule("soon", cron="0 9 * * *", zone="Europe/Paris")
        found = [(each.timer.text, each.paused) for each in await host.sessions.timers()]
        assert found == [("soon", False), ("late", False), ("paused", True)]
        [own], [first] = await acme.timers(), await host.sessions.timers(limit=1)
        assert (own.session_id, [own.timer]) == (soon.id, await soon.timers())
        await (await host.sessions.get(first.session_id)).cancel_timer(first.timer.turn_id)
        assert await acme.timers() == []

    async def test_a_tool_waits_for_its_approval(self, host):
        session = await host.sessions.create()
        turn, approval = await asking(session)
        assert await session.approvals() == await host.sessions.approvals() == [approval]
        await session.deny(approval.call_id, "too much", by="me")
        assert "too much" in (await turn.result()).text
        turn, approval = await asking(session)
        await session.approve(approval.call_id, always=True)
        assert "refunded 5" in (await turn.result()).text
        assert "refunded 6" in (await said(session, '!refund {"cents": 6}')).text

    async def test_approvals_come_oldest_first_and_are_filtered_and_counted(self, host):
        sessions, acme = host.sessions, host.tenant("acme").sessions
        old = await sessions.create("old")
        first = (await asking(old))[1]
        second = (await asking(await acme.create("s")))[1]
        third = (await asking(await sessions.create("new", incognito=True)))[1]
        await old.rename("updated last")
        assert (first.tenant, second.tenant) == (None, "acme")
        assert await acme.approvals() == [second]
        everything = [each.call_id for each in (first, second, third)]
        for filters, wanted in [
            ({}, everything),
            ({"tool": "refund"}, everything),
            ({"tool": "pay"}, []),
            ({"tenant": "acme"}, [second.call_id]),
            ({"before": third.requested_at}, everything[:2]),
            ({"session": "new"}, [third.call_id]),
        ]:
            assert [each.call_id for each in await sessions.approvals(**filters)] == wanted
            assert await sessions.count_approvals(**filters) == len(wanted)
        assert await sessions.approvals(limit=1) == [first]
        await old.deny(first.call_id)
        assert await sessions.count_approvals() == 2
        for wrong in ({"tenant": "a/b"}, {"tool": ""}, {"before": datetime(2030, 1, 1)}):
            with pytest.raises(g.InvalidArgument):
                await sessions.count_approvals(**wrong)

    async def test_a_call_is_approved_with_edited_arguments(self, host):
        session = await host.sessions.create()
        turn, approval = await asking(session)
        with pytest.raises(g.InvalidArgument):
            await session.approve(approval.call_id, arguments={"cents": "all"})
        assert await session.approvals() == [approval]
        await session.approve(approval.call_id, arguments=MappingProxyType({"cents": 3}))
        assert "refunded 3" in (await turn.result()).text
        [call] = (await session.messages())[1].tool_calls
        assert call.arguments == {"cents": 3}

    async def test_a_workflow_says_what_it_waits_for_and_goes_on_with_each_reply(self, host):
        session, turn = await started(host, "claim", "450")
        wait = await waiting(session, "question")
        [question] = await session.questions()
        assert isinstance(question, g.Question) and await host.sessions.questions() == [question]
        assert (question.prompt, question.schema) == ("Refund 450?", {"type": "boolean"})
        assert (await session.info()).waiting_for == (wait,) == (g.Wait("question", question.id),)
        with pytest.raises(g.InvalidArgument):
            await session.answer(question.id, "perhaps")
        await session.answer(question.id, True, by="me")
        with pytest.raises(g.QuestionNotFound):
            await session.answer(question.id, False)
        await session.approve((await waiting(session, "approval")).name, arguments={"cents": 400})
        assert await waiting(session, "signal") == g.Wait("signal", "paid")
        await session.signal("paid", {"number": 7})
        assert to_builtins((await turn.result()).output) == {"number": 7}  # a client has no types
        assert "refunded 400" in [message.text for message in await session.messages()]
        assert (await session.status()).waiting_for == ()
        data = {event.topic: event.data async for event in turn.events()}
        assert (data["question.asked"], data["question.resolved"].by) == (question, "me")

    async def test_a_hosted_agent_waits_for_approval_and_its_history_is_forked(self, host):
        session, turn = await started(host, "guest", "450")
        await session.approve((await waiting(session, "approval")).name, arguments={"cents": 400})
        result = await turn.result()
        assert (result.text, result.usage) == ("450, refunded 400", g.Usage(20, 6, 1.0))
        [saved] = [event.data async for event in turn.events() if event.topic == "history.saved"]
        assert saved.data == ["450", "refunded 400", result.text]
        assert (await said(await session.fork())).text == ", ".join([*saved.data, "hi"])

    async def test_a_sub_agent_is_answered_and_signalled_through_its_parent(self, host):
        session, turn = await started(host, "manager", "5")
        await session.signal("paid", {"number": 7})
        wait = await waiting(session, "question")
        [question] = await session.questions()
        assert question.id == wait.name and g.is_child_id(question.session_id)
        assert (await session.status()).state == "awaiting_approval"
        await session.answer(question.id, False)
        assert (await turn.result()).output == 7

    async def test_a_model_asks_the_user(self, host):
        asked = '!ask_user {"question": "Which?", "choices": ["red", "blue"]}'
        session, turn = await started(host, "asker", asked)
        wait = await waiting(session, "question")
        assert [question.role for question in await session.questions()] == ["chat"]
        with pytest.raises(g.InvalidArgument):
            await session.answer(wait.name, "green")
        await session.answer(wait.name, "blue")
        assert (await turn.result()).text == "ask_user: blue"

    async def test_a_running_tool_asks_the_user(self, host):
        session, turn = await started(host, "asker", "!form {}")
        async with aclosing(turn.events()) as events:
            for answer in ({"name": "Ada"}, None):
                question = (await until(events, "question.asked"))[-1].data
                assert await host.sessions.questions() == [question]
                with pytest.raises(g.InvalidArgument):
                    await session.answer(question.id, "Ada")
                await session.answer(question.id, answer)
        assert (await turn.result()).text == 'form: [{"name":"Ada"},null]'

    async def test_early_signals_are_kept_in_order_and_a_key_counts_once(self, host):
        session, name = await host.sessions.create(agent="collector"), "a/b ✓"
        for value, key in [(1, "ключ"), (2, None), (2, None), (9, "ключ")]:
            await session.signal(name, value, key)
        await session.signal("other", 8, "k")
        turn = await session.send(name)
        await asyncio.gather(*(session.signal(name, 3, key="k") for _ in range(3)))
        await session.signal(name, 0)
        assert (await turn.result()).output == [1, 2, 2, 3]
        for arguments in [("",), (name, object())]:
            with pytest.raises(g.InvalidArgument):
                await session.signal(*arguments)

    async def test_a_sleep_ends_by_itself_or_by_a_cancel(self, host):
        session, turn = await started(host, "sleeper", "0.01")
        assert (await turn.result()).text == "awake"
        turn = await session.send("86400")
        wait = await waiting(session, "sleep")
        assert wait.until - (await session.messages(1))[0].at >= timedelta(days=1)
        assert await session.cancel() and (await turn.result()).status == "cancelled"

    async def test_a_schedule_is_listed_and_cancelled_like_a_timer(self, host):
        session, when = await host.sessions.create(), {"cron": "0 9 29 2 *", "zone": "Asia/Tokyo"}
        timer = await session.schedule("leap", key="k", **when)
        assert (timer.text, timer.cron, timer.zone) == ("leap", *when.values())
        assert timer.at.astimezone(UTC).timetuple()[1:4] == (2, 29, 0)
        assert (
            [await session.schedule("leap", key="k", **when)] == await session.timers() == [timer]
        )
        with pytest.raises(g.KeyConflict):
            await session.schedule("other", key="k", **when)
        for wrong in ({"cron": "often"}, {"zone": "Mars/Olympus"}):
            with pytest.raises(g.InvalidArgument):
                await session.schedule("x", **when | wrong)
        await session.cancel_timer(timer.turn_id)
        assert await session.timers() == []

    async def test_a_busy_session_refuses_times_out_and_cancels(self, host, tmp_path):
        session, turn = await halted(host, tmp_path / "never")
        with pytest.raises(g.SessionBusy):
            await session.send("x", when_busy="reject", options=g.TurnOptions(max_steps=1))
        with pytest.raises(g.TurnTimeout):
            await turn.result(0.02)
        with pytest.raises(TimeoutError):
            await session.wait_idle(0.02)
        assert await session.cancel()
        result = await turn.result()
        assert (result.status, result.text) == ("cancelled", "Hello, ")
        assert not await session.cancel()

    async def test_a_stream_joined_in_mid_turn_gives_the_text_so_far(self, host, tmp_path):
        session, turn = await halted(host, tmp_path / "go")
        async with aclosing(session.events(after=1)) as events:
            seen = await until_shown(events, "Hello, ")
            (tmp_path / "go").touch()
            seen += await until(events, "turn.finished")
            assert text_shown(seen) == "Hello, world"
            assert seen[-1].data == await turn.result()
            last = (await session.info()).seq
            assert [event.seq for event in seen if event.seq] == list(range(2, last + 1))
            await host.sessions.delete(session.id)
            assert [event.topic async for event in events] == ["session.deleted"]

    async def test_a_finished_turn_can_be_streamed(self, host):
        session = await host.sessions.create()
        await said(session, "earlier")
        turn = await session.send("hi")
        result = await turn.result()
        events = [event async for event in turn.events()]
        assert (events[0].data.text, events[-1].data) == ("hi", result)
        assert text_shown(events) == result.text

    async def test_a_live_subscription_gets_what_matches(self, host):
        async with host.bus.subscribe("order.*") as events:
            await host.bus.publish("other.thing")
            await host.bus.publish("order.shipped", {"n": 1})
            event = await anext(events)
        assert (event.topic, event.seq, event.data) == ("order.shipped", None, {"n": 1})
        for options in ({"pattern": "a.**.b"}, {"pattern": "a", "start": "beginning"}):
            with pytest.raises(g.InvalidArgument):
                async with host.bus.subscribe(**options):
                    pass

    async def test_a_named_subscription_goes_on_where_it_left_off(self, host):
        session = await host.sessions.create()
        for number in range(6):
            await session.record("job.done", number)

        async def take(count, *, fail=False):
            taken = []
            with pytest.raises(OSError) if fail else nullcontext():
                async with host.bus.subscribe("job.*", name="a/b", start="beginning") as events:
                    taken += [(await anext(events)).data for _ in range(count)]
                    if fail:
                        raise OSError
            return taken

        assert await take(2) == [0, 1]
        assert await take(2, fail=True) == [2, 3]
        assert await take(0) == []
        assert await take(3) == [3, 4, 5]
        await session.record("job.done", 6)
        assert await take(1) == [6]
        await host.bus.drop("a/b")
        assert await take(1) == [0]

    async def test_a_tenant_has_its_own_sessions_events_and_subscriptions(self, host):
        acme, globex = host.tenant("acme"), host.tenant("globex")
        async with (
            acme.bus.subscribe("job.*", name="n") as ours,
            globex.bus.subscribe("job.*", name="n") as theirs,
        ):
            for tenant in (globex, acme):
                recorded = await (await tenant.sessions.create("s")).record("job.done", tenant.name)
                assert recorded.tenant == tenant.name
            for events, name in ((ours, "acme"), (theirs, "globex")):
                event = await anext(events)
                assert (event.session_id, event.tenant, event.data) == ("s", name, name)
        assert await acme.sessions.get("s") == await host.tenant("acme").sessions.get("s")
        assert await acme.sessions.get("s") != await globex.sessions.get("s")
        await acme.delete()
        assert (await acme.sessions.list(), await acme.bus.named()) == ([], [])
        assert [(info.id, info.tenant) for info in await globex.sessions.list()] == [
            ("s", "globex")
        ]
        with pytest.raises(g.InvalidArgument, match="tenant's name"):
            await host.tenant("a/b").quota()

    async def test_a_tenant_is_charged_and_held_to_its_quota(self, host, tmp_path):
        acme, quota = host.tenant("acme"), g.Quota(turns_per_minute=1, per="day")
        await acme.set_quota(quota)
        assert await acme.quota() == quota
        session = await acme.sessions.create(agent="halting")
        await said(session, str(tmp_path))
        with pytest.raises(g.QuotaExceeded) as refusal:
            await session.send("again")
        assert 0 < refusal.value.retry_after <= 60
        now, spent = datetime.now(UTC), g.Usage(10, 3, 0.5)
        assert await acme.usage_by_model(until=now) == {"test:halting": spent}
        [(day, models)] = (await acme.usage_by_day()).items()
        assert (now.date() - day).days in (0, 1) and models == {"test:halting": spent}
        assert await acme.usage_by_day(since=now) == {}
        assert (await acme.usage(), await acme.usage(since=now)) == (spent, g.Usage())
        with pytest.raises(g.InvalidArgument):
            await acme.usage(since=datetime(2030, 1, 1))

    async def test_a_name_has_one_consumer(self, host):
        async with host.bus.subscribe("**", name="n"):
            with pytest.raises(g.SubscriptionBusy):
                async with host.bus.subscribe("**", name="n"):
                    pass
            with pytest.raises(g.SubscriptionBusy):
                await host.bus.drop("n")

    async def test_a_named_callback_gets_every_event_though_it_fails(self, host):
        loop, got, failures = asyncio.get_running_loop(), asyncio.Queue(), [OSError()]

        def deliver(event):
            if failures:
                raise failures.pop()
            loop.call_soon_threadsafe(got.put_nowait, event.data.metadata)

        attachment = await host.bus.attach("turn.finished", deliver, name="replies")
        session = await host.sessions.create()
        for number in range(3):
            await session.send("hi", metadata={"n": number})
        assert [await got.get() for _ in range(3)] == [{"n": 0}, {"n": 1}, {"n": 2}]
        await attachment.close()
        assert attachment.closed

    async def test_a_failing_event_holds_back_its_session_and_can_be_parked(self, host):
        got, bad = [], {1}

        def deliver(event):
            if event.data in bad:
                raise KeyError(event.data)
            got.append(event.data)

        held = await host.bus.attach("job.*", deliver, name="a/b", concurrency=2)
        await record(host, "bad", 0, 1, 2, 3)
        await record(host, "good", 9)
        await until_standing(host, (3, 1, 0), "a/b")
        await held.close()
        assert sorted(got) == [0, 9]
        await host.bus.attach("job.*", deliver, name="a/b", max_attempts=1)
        await until_standing(host, (0, 0, 1), "a/b")
        [parked] = await host.bus.parked("a/b")
        assert (parked.session_id, parked.data, parked.error) == ("bad", 1, "KeyError")
        assert await host.bus.discard("a/b", session_id="good") == 0
        bad.clear()
        assert await host.bus.retry("a/b") == 1
        await until_standing(host, (0, 0, 0), "a/b")
        assert got[2:] == [2, 3, 1]
        with pytest.raises(g.InvalidArgument, match="no subscription"):
            await host.bus.parked("other")

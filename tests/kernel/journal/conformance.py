"""What every `Journal` promises.

Subclass `Conformance` as `TestSomething`, with a fixture `journal` that yields an open, empty
store made with `notes.VIEW`. A store that outlives its process subclasses `DurableConformance`
and adds a fixture `reopen`: `await reopen(journal)` closes it and returns a new one, open.
"""

import asyncio
import threading

import pytest

from greenroom.bus import Event, RuntimeStopped
from greenroom.bus.state import Span, SubscriptionState
from greenroom.kernel.errors import JournalError, SessionExists, SessionNotFound
from greenroom.kernel.journal import (
    AT_ONCE,
    DELETED,
    Deleted,
    Query,
    partition_of,
    short_hash,
    terms,
)
from tests.kernel.journal.notes import NotesEntry, at, drain, history, marked, noted, opened, write

ODD_IDS = ["a:b", "a_b", "A", "a", "../x", ".", "a/b", "a\\b", "a\0b", "a\nb", "%", "語" * 512]
ODD_TEXT = 'a\u2028b\u2029c\x85d\re\0f\ng\r\n"\\u0000 \ufeff😀'


async def listed(journal, **query):
    return [entry.id for entry in await journal.entries(Query(**query))]


async def found(journal, text, limit=10, **tenant):
    return [entry.id for entry in await journal.search(text, limit, **tenant)]


class Conformance:
    async def test_appended_events_come_back_equal_and_typed(self, journal):
        events = [opened("a"), noted("a", 2, "one"), marked("a", 3, wake_at=at(0.000001))]
        await journal.append(events)
        assert await history(journal, "a") == events

    async def test_an_unknown_topic_is_kept_as_plain_json(self, journal):
        event = Event("plugin.thing", "a", None, 2, at(0), {"list": [1, 2.5, None, "x"]})
        await journal.append([opened("a"), event])
        assert await journal.read("a", after=1) == [event]

    async def test_odd_characters_come_back_unchanged(self, journal):
        metadata = {ODD_TEXT: ODD_TEXT}
        events = [opened("a"), noted("a", 2, ODD_TEXT, key=ODD_TEXT)]
        events.append(marked("a", 3, metadata=metadata))
        await journal.append(events)
        assert await history(journal, "a") == events
        assert await journal.find("a", ODD_TEXT) == 2
        assert await listed(journal, metadata=metadata) == ["a"]

    async def test_odd_ids_are_distinct_sessions(self, journal):
        written = {name: await write(journal, name, f"of {name}") for name in ODD_IDS}
        assert {name: await history(journal, name) for name in ODD_IDS} == written
        assert await listed(journal) == sorted(ODD_IDS, reverse=True)

    async def test_a_message_of_several_megabytes_is_kept(self, journal):
        events = await write(journal, "a", "before", "long " * 1_200_000, "after")
        assert await history(journal, "a") == events
        assert await journal.read_back("a", before=4, limit=1) == [events[2]]

    @pytest.mark.parametrize(
        ("count", "text"), [(3000, "short"), (1, "x" * 9_000_000)], ids=["many", "huge"]
    )
    async def test_a_long_decision_is_stored_like_any_other_amid_other_writers(
        self, journal, count, text
    ):
        start = await journal.feed_end()
        events = [opened("a"), *(noted("a", seq, text) for seq in range(2, count + 2))]
        events += [noted("a", count + 2, "last", key="k"), noted("a", count + 3, "later")]
        appends = [journal.append(events[:-1]), journal.append(events[-1:])]
        other = await write(journal, "b", "y" * 5_000_000)
        await asyncio.gather(*appends)
        assert await history(journal, "a") == events
        assert (await journal.entry("a")).notes == count + 2
        assert (await journal.find("a", "k"), await found(journal, "last")) == (count + 2, ["a"])
        fed = [placed.event for placed in await drain(journal, start)]
        assert sorted(fed, key=lambda event: event.session_id) == events + other

    async def test_an_unknown_session_reads_as_nothing(self, journal):
        assert await journal.read("a") == await journal.read_back("a") == []
        assert await journal.entry("a") is None
        assert await journal.find("a", "key") is None
        assert await journal.load_snapshot("a") is None

    async def test_pages_start_and_stop_where_they_are_asked_to(self, journal):
        events = await write(journal, "a", *map(str, range(39)))
        for edge in (0, 1, 17, 39, 40, 99):
            assert await journal.read("a", after=edge, limit=5) == events[edge : edge + 5]
            earlier = events[: max(edge - 1, 0)]
            assert await journal.read_back("a", before=edge, limit=5) == earlier[::-1][:5]
        assert await journal.read_back("a", limit=3) == events[:-4:-1]

    async def test_appends_need_not_wait_and_settle_in_order(self, journal):
        settled = []
        futures = [journal.append([opened("a")])]
        futures += [journal.append([noted("a", seq)]) for seq in range(2, 60)]
        for future in futures:
            future.add_done_callback(settled.append)
        await asyncio.gather(*futures)
        await asyncio.sleep(0)
        assert settled == futures
        assert (await journal.entry("a")).seq == 59

    async def test_many_sessions_write_at_once(self, journal):
        names = [f"s{n}" for n in range(60)]
        written = await asyncio.gather(*(write(journal, name, name, "x") for name in names))
        assert [await history(journal, name) for name in names] == written

    async def test_cancelling_the_wait_withdraws_nothing(self, journal):
        journal.append([opened("a")]).cancel()
        await journal.append([noted("a", 2)])
        assert await history(journal, "a") == [opened("a"), noted("a", 2)]

    async def test_a_taken_id_is_refused(self, journal):
        events = await write(journal, "a", "kept")
        with pytest.raises(SessionExists):
            await journal.append([opened("a", time=9)])
        assert await history(journal, "a") == events

    async def test_of_two_creations_at_once_the_first_wins(self, journal):
        first, second = journal.append([opened("a")]), journal.append([opened("a", time=1)])
        with pytest.raises(SessionExists):
            await second
        assert await history(journal, "a") == [opened("a")]
        await first

    async def test_a_missing_session_or_parent_is_refused(self, journal):
        for events in ([noted("a", 2)], [opened("a", "nobody")]):
            with pytest.raises(SessionNotFound):
                await journal.append(events)
        assert await journal.entry("a") is None

    async def test_a_seq_that_does_not_continue_is_refused_and_harms_nothing(self, journal):
        events = await write(journal, "a", "one")
        for seq in (2, 4):
            with pytest.raises(JournalError):
                await journal.append([noted("a", seq, "wrong", key="wrong")])
        await journal.append([noted("a", 3)])
        assert await history(journal, "a") == [*events, noted("a", 3)]
        assert await journal.find("a", "wrong") is None

    async def test_an_entry_is_the_fold_of_its_events_and_the_callers_to_keep(self, journal):
        await write(journal, "root")
        await write(journal, "a", "one", "two", ancestors=["root"], time=5)
        expected = NotesEntry(id="a", seq=3, ancestors=("root",), updated_at=at(5), notes=2)
        entry = await journal.entry("a")
        assert entry == expected
        entry.notes = (await journal.entries(Query()))[0].notes = 99
        assert await journal.entry("a") == expected

    async def test_entries_are_paged_last_updated_first(self, journal):
        for n in range(9):
            await write(journal, f"s{n}", time=n // 3)
        await journal.append([noted("s0", 2, time=7)])
        names, before = [], None
        while page := await journal.entries(Query(limit=2, before=before)):
            names += [entry.id for entry in page]
            before = (page[-1].updated_at, page[-1].id)
        assert names == ["s0", "s8", "s7", "s6", "s5", "s4", "s3", "s2", "s1"]

    async def test_entries_are_filtered(self, journal):
        await write(journal, "root")
        await write(journal, "child", ancestors=["root"])
        await write(journal, "leaf", ancestors=["root", "child"])
        await journal.append([opened("old"), marked("old", 2, archived=True)])
        await journal.append([opened("asks"), marked("asks", 2, flagged=True)])
        await journal.append([opened("unseen"), marked("unseen", 2, hidden=True)])
        assert await listed(journal) == ["root", "old", "leaf", "child", "asks"]
        assert await listed(journal, top_level=True) == ["root", "old", "asks"]
        assert await listed(journal, top_level=True, archived=False) == ["root", "asks"]
        assert await listed(journal, archived=True) == ["old"]
        assert await listed(journal, flagged=True) == ["asks"]
        assert await listed(journal, flagged=False, limit=2) == ["root", "old"]
        assert await listed(journal, parent="root") == ["child"]
        assert await listed(journal, root="root") == ["root", "leaf", "child"]
        assert await listed(journal, root="child") == []
        assert (await journal.entry("unseen")).hidden
        assert await listed(journal, hidden=True, facets={"notes": ["0"]}) == ["unseen"]

    async def test_facets_filter_by_present_values_and_any_of_several(self, journal):
        for count, name in enumerate("abcd"):
            await write(journal, name, *["note"] * count, tenant="acme" if count else None)
        assert await listed(journal, facets={"notes": ["1"]}) == ["b"]
        await journal.append([noted("b", 3), marked("b", 4, flagged=True, metadata={"notes": "1"})])
        assert await listed(journal, facets={"notes": ["1"]}) == []
        some = {"notes": ["0", "2"]}
        assert await listed(journal, facets=some) == ["c", "b", "a"]
        assert await listed(journal, facets=some, limit=1, before=(at(0), "c")) == ["b"]
        assert await listed(journal, facets=some, tenant="acme") == ["c", "b"]
        assert await listed(journal, facets=some, metadata={"notes": "1"}) == ["b"]
        assert await listed(journal, facets=some | {"flagged": ["False"]}) == ["c", "a"]
        assert await listed(journal, facets={"other": ["2"]}) == []

    async def test_metadata_matches_whole_values(self, journal):
        values = {"a": {"n": 1, "tags": ["x", "y"]}, "b": {"n": "1", "none": None}, "c": {}}
        for name, metadata in values.items():
            await journal.append([opened(name), marked(name, 2, metadata=metadata)])
        assert await listed(journal, metadata={"n": 1}, limit=1) == ["a"]
        assert await listed(journal, metadata={"n": "1"}) == ["b"]
        assert await listed(journal, metadata={"none": None}) == ["b"]
        assert await listed(journal, metadata={"tags": ["x", "y"], "n": 1}) == ["a"]
        assert await listed(journal, metadata={"tags": ["x"]}) == []

    async def test_a_prefix_is_of_the_id_or_its_hash_and_has_no_wildcards(self, journal):
        for name in ("x%1", "x_2", "xy😀", "Xy"):
            await write(journal, name)
        assert await listed(journal, prefix="x") == ["xy😀", "x_2", "x%1"]
        assert await listed(journal, prefix="x%") == ["x%1"]
        assert await listed(journal, prefix="x_") == ["x_2"]
        assert await listed(journal, prefix="xy") == ["xy😀"]
        assert await listed(journal, prefix=short_hash("Xy")[:6]) == ["Xy"]

    async def test_search_wants_every_word_anywhere_in_a_session(self, journal):
        await write(journal, "a", "The Parcel is late", "Straße_42, café", time=1)
        await write(journal, "b", "parcel arrived", "日本語 ПРИВЕТ", time=2)
        assert await found(journal, "PARCEL") == ["b", "a"]
        assert await found(journal, "parcel", limit=1) == ["b"]
        assert await found(journal, "42 late STRASSE Café") == ["a"]
        assert await found(journal, "привет 日本語") == ["b"]
        assert await found(journal, "late arrived") == await found(journal, "parc") == []
        await journal.append([noted("a", 4, "it arrived", time=3)])
        assert await found(journal, "late arrived") == ["a"]

    async def test_search_finds_words_in_text_without_spaces(self, journal):
        await write(journal, "zh", "我想把下周的机票改到北京iPhone15。")
        await write(journal, "ja", "東京でラーメンを食べました")
        await write(journal, "th", "ฉันต้องการคืนเงินค่าตั๋ว")
        await write(journal, "ko", "서울에서 만나요")
        words = {
            "zh": "机票 票 下周的机票 iphone15",
            "ja": "ラーメン ﾗｰﾒﾝ 食べ",
            "th": "คืนเงิน ค่า ตั",
        }
        for name, some in {**words, "ko": "서울"}.items():
            for word in some.split():
                assert await found(journal, word) == [name], word
        assert sorted(await found(journal, "京")) == ["ja", "zh"]
        for absent in ("票机", "机票 東京", "食へ", "เงินคืน"):
            assert await found(journal, absent) == [], absent

    async def test_search_ignores_accents_either_way(self, journal):
        await write(journal, "with", "Café, Łódź, İstanbul", time=2)
        await write(journal, "without", "cafe lodz istanbul", time=1)
        for text in ("cafe", "CAFÉ", "cafe\u0301", "łódź", "lodz", "Istanbul"):
            assert await found(journal, text) == ["with", "without"], text

    async def test_search_wants_every_one_of_many_words_in_a_long_session(self, journal):
        words = [f"word{n}" for n in range(4000)]
        await write(journal, "a", *(" ".join(words[n : n + 800]) for n in range(0, 4000, 800)), "z")
        await write(journal, "b", " ".join(words))
        assert await found(journal, " ".join(words)) == ["b", "a"]
        assert await found(journal, " ".join([*words[::100], "z"])) == ["a"]

    async def test_a_long_text_is_not_indexed_on_the_event_loop(self, journal, monkeypatch):
        split, on_the_loop, loop_thread = terms._words, [], threading.current_thread()

        def watched(text, sizes):
            if threading.current_thread() is loop_thread:
                on_the_loop.append(len(text))
            return split(text, sizes)

        monkeypatch.setattr(terms, "_words", watched)
        await write(journal, "a", "word " * 200_000 + "parcel")
        assert await found(journal, "parcel") == ["a"]
        assert sum(on_the_loop) < 100

    async def test_a_metadata_filter_follows_changes_and_deletes(self, journal):
        for name in "abc":
            await journal.append([opened(name), marked(name, 2, metadata={"plan": "free", "n": 1})])
        await journal.append([marked("a", 3, metadata={"plan": "pro", "n": 1.0})])
        await journal.delete("c", at(1))
        await write(journal, "c")
        assert await listed(journal, metadata={"plan": "free"}) == ["b"]
        assert await listed(journal, metadata={"plan": "pro", "n": 1}) == ["a"]
        assert await listed(journal, metadata={"n": True}) == ["b", "a"]

    async def test_a_tenant_lists_and_finds_only_its_own(self, journal):
        tenants = {"a": "acme", "b": "acme", "c": "Acme", "d": "", "e": ODD_TEXT * 999, "f": None}
        for name, tenant in tenants.items():
            await write(journal, name, "parcel", tenant=tenant)
            await journal.append([marked(name, 3, metadata={"n": 1}, flagged=True)])
        for tenant in {*tenants.values(), "nobody"}:
            own = [name for name in "fedcba" if tenant in (None, tenants[name])]
            assert await found(journal, "parcel", tenant=tenant) == own
            assert await found(journal, "", tenant=tenant) == []
            for more in ({}, {"metadata": {"n": 1}}, {"flagged": True}, {"top_level": True}):
                assert await listed(journal, tenant=tenant, **more) == own
        assert (await journal.entry("a")).tenant == "acme"
        assert await listed(journal, tenant="acme", limit=1, before=(at(0), "b")) == ["a"]
        assert await found(journal, "parcel", limit=1, tenant="acme") == ["b"]

    async def test_naming_a_session_does_not_get_past_a_tenant_filter(self, journal):
        await write(journal, "a", tenant="acme")
        await write(journal, "child", ancestors=["a"], tenant="acme")
        for query in ({"root": "a"}, {"parent": "a"}, {"prefix": "ch"}):
            assert "child" in await listed(journal, tenant="acme", **query)
            assert await listed(journal, tenant="other", **query) == []

    async def test_an_id_that_is_made_again_has_only_its_new_tenant(self, journal):
        await write(journal, "a", "parcel", tenant="old")
        await journal.delete("a", at(1))
        await write(journal, "a", "parcel", tenant="new")
        for tenant, own in (("old", []), ("new", ["a"])):
            assert await listed(journal, tenant=tenant) == own
            assert await found(journal, "parcel", tenant=tenant) == own

    async def test_any_text_is_a_valid_search(self, journal):
        await write(journal, "a", "this AND that, or NOT near")
        for text in ('"this', "this AND", "NOT that*", "(or) -near:", "this\0that", "th\u0069s'"):
            assert await found(journal, text) == ["a"]
        for text in ("", " ", '"', "*", "_", "\ud800", "w" * 50_000):
            assert await found(journal, text) == []
        assert await found(journal, " ".join(f"w{n}" for n in range(3000))) == []

    async def test_search_leaves_out_hidden_sessions(self, journal):
        await journal.append([opened("a"), noted("a", 2, "secret"), marked("a", 3, hidden=True)])
        assert await found(journal, "secret") == []

    async def test_a_key_finds_the_latest_event_of_its_own_session(self, journal):
        await journal.append([opened("a"), noted("a", 2, key="k"), noted("a", 3, key="K")])
        await write(journal, "b")
        assert [await journal.find("a", key) for key in ("k", "K", "x")] == [2, 3, None]
        assert await journal.find("b", "k") is None
        await journal.append([noted("a", 4, key="k")])
        assert await journal.find("a", "k") == 4

    async def test_due_sessions_come_soonest_first(self, journal):
        for name, time in {"a": at(9), "b": AT_ONCE, "c": at(3), "d": at(3), "e": None}.items():
            await journal.append([opened(name), marked(name, 2, wake_at=time, hidden=name == "d")])
        assert await journal.due((AT_ONCE, ""), 2) == [(AT_ONCE, "b"), (at(3), "c")]
        assert await journal.due((at(3), "c"), 9) == [(at(3), "d"), (at(9), "a")]
        await journal.append([marked("b", 3)])
        assert await journal.due((AT_ONCE, ""), 1) == [(at(3), "c")]

    async def test_delete_takes_the_descendants_and_nothing_else(self, journal):
        kept = await write(journal, "root", "word")
        await write(journal, "sibling", ancestors=["root"])
        await write(journal, "child", "word", ancestors=["root"])
        leaf = [opened("leaf", "root", "child"), noted("leaf", 2, "word", key="k")]
        await journal.append([*leaf, marked("leaf", 3, wake_at=AT_ONCE)])
        tombstones = await journal.delete("child", at(8))
        assert sorted(tombstones, key=lambda event: event.seq) == [
            Event(DELETED, "child", None, 3, at(8), Deleted()),
            Event(DELETED, "leaf", None, 4, at(8), Deleted()),
        ]
        assert await listed(journal) == ["sibling", "root"]
        assert await found(journal, "word") == ["root"]
        assert await history(journal, "root") == kept
        assert await history(journal, "leaf") == await journal.due((AT_ONCE, ""), 9) == []
        assert await journal.find("leaf", "k") is await journal.entry("leaf") is None

    async def test_delete_tells_of_its_tombstones_once_they_are_stored(self, journal):
        await write(journal, "a", "one")
        told = []
        tombstones = await journal.delete("a", at(1), told.append)
        with pytest.raises(SessionNotFound):
            await journal.delete("a", at(2), told.append)
        assert told == [tombstones]

    async def test_a_deleted_session_takes_no_events_children_or_second_delete(self, journal):
        await write(journal, "a", "one")
        await journal.delete("a", at(1))
        for events in ([noted("a", 3)], [noted("a", 4)], [opened("child", "a")]):
            with pytest.raises(SessionNotFound):
                await journal.append(events)
        with pytest.raises(SessionNotFound):
            await journal.delete("a", at(2))

    async def test_writes_that_race_a_delete_leave_nothing_behind(self, journal):
        await write(journal, "a")
        racers = [journal.append([noted("a", 2)]), journal.append([opened("early", "a")])]
        deleting = asyncio.ensure_future(journal.delete("a", at(1)))
        for seq in range(3, 9):
            await asyncio.sleep(0)
            racers += [journal.append([noted("a", seq)]), journal.append([opened(f"c{seq}", "a")])]
        outcomes = await asyncio.gather(*racers, return_exceptions=True)
        await deleting
        assert all(each is None or isinstance(each, SessionNotFound) for each in outcomes)
        assert await listed(journal) == []

    async def test_an_id_made_again_inherits_nothing(self, journal):
        await journal.append([opened("a"), noted("a", 2, "old", key="k")])
        await journal.save_snapshot("a", 2, b"old")
        await journal.delete("a", at(1))
        events = await write(journal, "a", "new", "newer")
        assert await history(journal, "a") == events
        assert await journal.find("a", "k") is await journal.load_snapshot("a") is None
        assert await found(journal, "old") == []

    async def test_the_last_snapshot_comes_back(self, journal):
        await write(journal, "a", "one", "two")
        assert await journal.load_snapshot("a") is None
        await journal.save_snapshot("a", 2, b"a longer, earlier one")
        await journal.save_snapshot("a", 3, b"\0\xff\n")
        await journal.append([noted("a", 4)])
        assert await journal.load_snapshot("a") == b"\0\xff\n"

    async def test_a_snapshot_of_events_that_are_not_stored_is_ignored(self, journal):
        await journal.save_snapshot("a", 1, b"too early")
        await write(journal, "a")
        await journal.save_snapshot("a", 2, b"too early")
        await journal.append([noted("a", 2)])
        assert await journal.load_snapshot("a") is None

    async def test_the_feed_holds_every_event_in_its_roots_partition(self, journal):
        written = {name: await write(journal, name, *"abcdefgh") for name in ("a", "b", "c")}
        written["child"] = await write(journal, "child", "x", ancestors=["a"])
        feed = await drain(journal)
        for name, events in written.items():
            mine = [placed for placed in feed if placed.event.session_id == name]
            assert [placed.event for placed in mine] == events
            assert {p.partition for p in mine} == {partition_of("a" if name == "child" else name)}

    async def test_the_feeds_end_lies_between_the_past_and_the_future(self, journal):
        assert await drain(journal, await journal.feed_end()) == []
        await write(journal, "a", "past")
        end = await journal.feed_end()
        assert await drain(journal, end) == []
        await journal.append([noted("a", 3)])
        assert [placed.event for placed in await drain(journal, end)] == [noted("a", 3)]

    async def test_a_reader_that_follows_writers_misses_nothing(self, journal):
        async def converse(name):
            await journal.append([opened(name)])
            for seq in range(2, 21):
                await journal.append([noted(name, seq)])

        writers = asyncio.gather(*(converse(f"s{n}") for n in range(8)))
        cursor, seen, finished = {}, {}, False
        while not finished:
            finished = writers.done()
            for partition, position, event in await drain(journal, cursor):
                cursor[partition] = position
                seen.setdefault(event.session_id, []).append(event.seq)
            await asyncio.sleep(0)
        await writers
        assert seen == {f"s{n}": list(range(1, 21)) for n in range(8)}

    async def test_a_lagging_reader_gets_only_the_tombstone(self, journal):
        await write(journal, "a", "secret")
        tombstones = await journal.delete("a", at(1))
        again = await write(journal, "a", "new")
        feed = await drain(journal)
        assert [placed.event for placed in feed] == tombstones + again
        assert {placed.partition for placed in feed} == {partition_of("a")}

    async def test_a_subscription_s_state_is_kept_by_name_until_dropped(self, journal):
        store, span = journal.subscriptions, Span("a\0", 3, 2, 5, "job.done", at(1))
        assert (await store.states(), await store.load_verdicts("../mail")) == ([], {})
        await store.save(state := SubscriptionState("../mail", "job.*", (span,), (span,)))
        await store.save(other := SubscriptionState("../Mail", "**"))
        await store.save_verdicts("../mail", {"ticket": "retry"})
        assert (await store.load("../mail"), {*await store.states()}) == (state, {state, other})
        assert await store.load_verdicts("../mail") == {"ticket": "retry"}
        await store.drop("../mail")
        assert (await store.states(), await store.load_verdicts("../mail")) == ([other], {})

    async def test_cursors_are_kept_by_name_until_dropped(self, journal):
        await write(journal, "a")
        end = dict(await journal.feed_end())
        assert await journal.load_cursor("../mail") is None
        await journal.save_cursor("../mail", {})
        await journal.save_cursor("../Mail", end)
        assert await journal.load_cursor("../mail") == {}
        await journal.drop_cursor("../mail")
        await journal.drop_cursor("never saved")
        assert await journal.load_cursor("../mail") is None
        assert await journal.load_cursor("../Mail") == end

    async def test_close_settles_pending_appends_and_refuses_later_calls(self, journal):
        pending = journal.append([opened("a")])
        await journal.close()
        assert pending.result() is None
        for call in (journal.append([noted("a", 2)]), journal.read("a"), journal.entries(Query())):
            with pytest.raises(RuntimeStopped):
                await call
        await journal.close()


class DurableConformance(Conformance):
    async def test_everything_outlives_a_restart(self, journal, reopen):
        events = [opened("a"), noted("a", 2, ODD_TEXT + " word", key="k")]
        events.append(marked("a", 3, wake_at=at(4), metadata={"n": 1}))
        await journal.append(events)
        await write(journal, "gone", "word")
        await journal.delete("gone", at(1))
        await journal.save_snapshot("a", 3, b"state")
        await journal.save_cursor("mail", {3: 1})
        entry, feed = await journal.entry("a"), await drain(journal)
        journal = await reopen(journal)
        assert await history(journal, "a") == events
        assert await journal.entries(Query()) == await journal.search("word", 9) == [entry]
        assert await journal.find("a", "k") == 2
        assert await journal.due((AT_ONCE, ""), 9) == [(at(4), "a")]
        assert await journal.load_snapshot("a") == b"state"
        assert await journal.load_cursor("mail") == {3: 1}
        assert await drain(journal) == feed

    async def test_tenants_words_and_filters_outlive_a_restart(self, journal, reopen):
        for name in "ab":
            await write(journal, name, "café 机票", tenant=f"of {name}")
            await journal.append([marked(name, 3, metadata={"n": 1})])
        journal = await reopen(journal)
        await journal.append([noted("a", 4, "later")])
        assert await found(journal, "cafe 机票 later", tenant="of a") == ["a"]
        assert await listed(journal, tenant="of b", metadata={"n": 1}) == ["b"]

    async def test_positions_go_on_rising_after_a_restart(self, journal, reopen):
        await write(journal, "a", "one")
        await journal.delete("a", at(1))
        end = await journal.feed_end()
        journal = await reopen(journal)
        events = await write(journal, "a", "two")
        assert [placed.event for placed in await drain(journal, end)] == events

    async def test_what_json_cannot_hold_fails_its_whole_decision_cleanly(self, journal):
        events = await write(journal, "a")
        unwritable = Event("plugin.thing", "a", None, 3, at(0), object())
        for bad in (noted("a", 3, "half \ud83d"), unwritable):
            futures = [journal.append([noted("a", 2), bad]), journal.append([noted("a", 4)])]
            outcomes = await asyncio.gather(*futures, return_exceptions=True)
            assert all(isinstance(outcome, JournalError) for outcome in outcomes)
        await journal.append([noted("a", 2, "fine")])
        assert await history(journal, "a") == [*events, noted("a", 2, "fine")]

    async def test_commits_are_timed(self, journal):
        seconds = []
        journal.on_sync = seconds.append
        await write(journal, "a")
        assert seconds
        assert min(seconds) >= 0

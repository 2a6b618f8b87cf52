"""Some hundreds of seeds; and proof that the simulation notices when a safeguard is taken out."""

import asyncio
import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

from greenroom.actors import events
from greenroom.actors.rules.record import CountChild
from greenroom.actors.session import inputs, run_log, tool_call
from greenroom.actors.session.admission import Admission
from greenroom.actors.session.billing import Billing
from greenroom.actors.session.keyed_state import KeyedState
from greenroom.actors.session.order import CallOrder
from greenroom.actors.session.outbox import Outbox
from greenroom.actors.session.requesting import Requester
from greenroom.actors.session.step import StepJob
from greenroom.kernel.journal.jsonl import log
from tests.kernel.journal.jsonl.fragile_disk import FragileDisk, FragileFile
from tests.simulation.world import simulate


def with_(forced):
    return " ".join(["--with", *forced]) if forced else ""


def broken(seeds, forced=()):
    for seed in seeds:
        for promise in simulate(seed, forced).record.broken:
            yield f"seed {seed}: {promise}"


def test_every_promise_is_kept_in_runs_that_reach_every_kind_of_event_and_outcome():
    missing = {*events.STORED, "ok", "error", "denied", "never_ran", "cancelled", "unknown"}
    for seed in range(1000):
        if seed >= 100 and not missing:  # any change of timing moves a rare event to other seeds
            break
        forced = ("workflows", "sub-agents", "restarts", "deploys") if seed >= 100 else ()
        record = simulate(seed, forced).record
        assert record.broken == [], f"see: python -m tests.simulation --seed {seed} {with_(forced)}"
        for fact in record.of("published"):
            missing -= {fact.event.topic, getattr(fact.event.data, "outcome", None)}
    assert not missing


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 1100, 200))
def test_every_promise_is_kept_for_hundreds_of_seeds_more(first):
    assert list(broken(range(first, first + 200))) == []


@pytest.mark.slow
@pytest.mark.parametrize("faults", [("restarts", "cancels"), ("bad disk", "deletes", "crashes")])
def test_every_promise_is_kept_while_tenants_wait_for_a_model(faults):
    assert list(broken(range(150), ("slots", "outages", "quotas", "guardrails", *faults))) == []


def test_no_fault_leaves_memory_that_cannot_be_collected():
    """A struct with `gc=False` leaks if it holds a future: an error's traceback leads back."""
    worlds = [weakref.ref(simulate(seed)) for seed in range(20)]
    gc.collect()
    assert [seed for seed, world in enumerate(worlds) if world()] == []


def test_a_seed_tells_the_same_story_in_any_process():
    def has_much_going_on(seed):
        world = simulate(seed)
        return len(world.features) > 20 and {"restarts", "crashes"} <= {*world.features}

    seed = next(filter(has_much_going_on, range(200)))
    told = subprocess.run(
        [sys.executable, "-m", "tests.simulation", "--seed", str(seed)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert told.stdout.splitlines()[1:] == list(simulate(seed).record.trace())


def catches(*promises, forced=()):
    return any(promise in found for found in broken(range(300), forced) for promise in promises)


def test_a_commit_without_its_sync_is_caught(monkeypatch):
    commit = log.LogWriter.commit

    def commit_without_sync(*args):
        with monkeypatch.context() as within:
            within.setattr(FragileFile, "sync", lambda _: None)
            commit(*args)

    monkeypatch.setattr(log.LogWriter, "commit", commit_without_sync)
    assert catches("what was published survives")


def test_a_checkpoint_without_its_sync_is_caught(monkeypatch):
    sync = FragileDisk.sync

    def sync_all_but_sessions(disk, paths):
        sync(disk, [path for path in paths if "/sessions/" not in path])

    monkeypatch.setattr(FragileDisk, "sync", sync_all_but_sessions)
    assert catches("what was published survives", "a crash never calls for repair")


def test_a_tool_that_does_not_wait_for_its_stored_intent_is_caught(monkeypatch):
    async def go_ahead(job, intent):
        job.cell.hand(intent, None, urgent=True)
        return True

    monkeypatch.setattr(tool_call.ToolCallJob, "_store", go_ahead)
    assert catches("a tool call starts at most once", "only after its intent", forced=["bad disk"])


def test_a_forgotten_key_is_caught(monkeypatch):
    async def no_turn(*_):
        return None

    monkeypatch.setattr(inputs, "earlier", no_turn)
    assert catches("an input is taken once")


def test_a_lost_wake_up_is_caught(monkeypatch):
    monkeypatch.setattr("greenroom.kernel.Alarm.expect", lambda *_: None)
    assert catches("unfinished turns go on")


def test_usage_that_is_counted_twice_is_caught(monkeypatch):
    def count_again(command, decision):
        decision.state.children.clear()
        count(command, decision)

    count = CountChild.decide
    monkeypatch.setattr(CountChild, "decide", count_again)
    assert catches("usage is counted exactly once")


def test_a_run_that_does_not_wait_for_its_record_s_sync_is_caught(monkeypatch):
    def reply_at_once(outbox, callback, value):
        if isinstance(callback, run_log._Callback) and callback.on_success:
            callback.set_result(value)
        else:
            reply(outbox, callback, value)

    reply = Outbox.reply
    monkeypatch.setattr(Outbox, "reply", reply_at_once)
    assert catches("a replay is given what the first run was")


def test_a_run_that_is_not_woken_is_caught(monkeypatch):
    monkeypatch.setattr("greenroom.actors.rules.steps.wake", lambda *_: None)
    assert catches("unfinished turns go on")


@pytest.mark.slow
def test_a_keyed_actor_that_does_not_wait_for_its_sync_is_caught(monkeypatch):
    async def save_later(keyed, saved):
        asyncio.ensure_future(save(keyed, saved)).add_done_callback(lambda task: task.exception())

    save = KeyedState.save
    monkeypatch.setattr(KeyedState, "save", save_later)
    assert catches("a keyed actor keeps what it answered")


async def at_once(*_):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    "owner, safeguard, without, promise, forced",
    [
        (Requester, "release_slot", lambda *_: None, "unfinished turns", "slots guardrails"),
        (Admission, "_claim_room", lambda *_: None, "its turns at once", "quotas"),
        (Billing, "may_be_charged", lambda *_: False, "is charged once", "tenants restarts"),
        (Billing, "_store", at_once, "is charged before", "tenants"),
        (CallOrder, "wait", at_once, "one order key", "order"),
        (StepJob, "_show", StepJob.show, "what a hook removes", "guardrails"),
    ],
)
def test_the_lack_of_a_safeguard_of_turns_or_tenants_is_caught(
    monkeypatch, owner, safeguard, without, promise, forced
):
    monkeypatch.setattr(owner, safeguard, without)
    assert catches(promise, forced=forced.split())

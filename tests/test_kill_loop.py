"""A real process on real files, killed again and again while tools and workflows run."""

import asyncio
import json
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path
from random import Random

import pytest

from greenroom import Runtime
from greenroom.actors import SessionView
from greenroom.actors.values.ids import ledger_id
from greenroom.kernel.journal import check, replay

CHILD = Path(__file__).with_name("kill_loop_child.py")
SIGNALS = ("early", "late")


class Customer:
    """Remembers what each process said, and has the next one repeat the last orders."""

    def __init__(self, folder):
        self.folder = folder
        self.last = {f"{kind}{number}": 0 for number, kind in enumerate("stww" * 6)}
        self.told = defaultdict(dict)

    def run(self, orders, kill_after_lines=None, delay=0):
        command = [sys.executable, CHILD, self.folder, json.dumps(self.last), str(orders)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            try:
                for number, line in enumerate(child.stdout):
                    if number == kill_after_lines:
                        time.sleep(delay)
                        child.kill()
                    if line != "starting\n":
                        self._hear(*line.split())
            except BaseException:
                child.kill()
                raise
        return child.returncode

    def _hear(self, news, order, detail):
        first = self.told[news].setdefault(order, detail)
        assert first == detail or news in SIGNALS, "a repeat got another answer"
        name, number = order.split(":")
        self.last[name] = int(number)


async def stored_turns(store, names):
    turns = defaultdict(lambda: defaultdict(list))
    async with Runtime(store, read_only=True) as runtime:
        for name in names:
            async for event in replay(runtime.journal, f"acme$$:{name}" if "t" in name else name):
                if event.turn_id:
                    turns[event.turn_id][event.topic].append(event.data)
    return turns


async def stored_charges(store):
    async with Runtime(store, read_only=True) as runtime:
        events = replay(runtime.journal, ledger_id("acme"))
        return [event.data async for event in events if event.topic == "usage.charged"]


def check_ledger(folder, turns):
    """Each answer is charged; and a request is charged once, however often it was made."""
    keys = [charge.key for charge in asyncio.run(stored_charges(folder / "store"))]
    follows = Counter(key.rsplit("-", 2)[0] for key in keys)
    assert set(follows.values()) == {1} and follows.keys() <= {
        *(folder / "requests").read_text().split()
    }
    for turn in turns.values():
        for before, message in pairwise(turn["message.added"]):
            if turn["input.accepted"][0].text.startswith("t") and message.role == "assistant":
                assert before.id in follows


def check_workflow(order, output, told, last_parcels):
    parcel, answer, *signals = output
    assert parcel == told["asked"][order] == last_parcels[order], "a stored step ran again"
    assert answer == told["answered"].get(order, answer), "an acknowledged answer was lost"
    for key, value in zip(SIGNALS, signals, strict=True):
        sent_under, sent_at = value.split("/")
        assert sent_under == key, "a signal counted twice"
        assert sent_at <= told[key][order], "a repeat took the place of an acknowledged signal"


@pytest.mark.parametrize(
    "kills", [8, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])]
)
def test_no_acknowledged_input_is_lost_and_no_effect_happens_twice(tmp_path, kills):
    random, customer = Random(kills), Customer(tmp_path)
    for kill in range(kills):
        lines = 0 if kill % 4 == 3 else random.randint(40, 300)  # 0: during recovery
        assert customer.run(10**6, lines, random.random() / 50) == -signal.SIGKILL
    assert customer.run(2) == 0

    assert check(tmp_path / "store", SessionView()).ok
    turns = asyncio.run(stored_turns(tmp_path / "store", customer.last))
    orders = [(turn["input.accepted"][0].text, turn_id) for turn_id, turn in turns.items()]
    assert sorted(orders) == sorted(customer.told["accepted"].items())

    check_ledger(tmp_path, turns)
    charges = Counter((tmp_path / "charges").read_text().split())
    assert set(charges.values()) == {1}
    steps = (tmp_path / "steps").read_text().splitlines()
    last_parcels = dict(map(str.split, steps))
    outcomes, workflows = Counter(), Counter()
    for order, turn_id in orders:
        turn = turns[turn_id]
        [result] = turn["turn.finished"]
        assert result.status == customer.told["finished"].get(order, result.status)
        assert result.status == "completed" or result.reason == "crashed"
        outcome = next((each.outcome for each in turn["tool.finished"]), "never_ran")
        possible = {"ok": [1], "unknown": [0, 1], "never_ran": [0]}[outcome]
        assert charges.pop(order, 0) in possible
        assert len(turn["tool.started"]) == (outcome != "never_ran")
        outcomes[outcome] += 1
        if order.startswith("w") and result.status == "completed":
            check_workflow(order, result.output, customer.told, last_parcels)
            assert len(turn["question.resolved"]) == 1 and not turn["run.held"]
            workflows["resumed" if turn["turn.resumed"] else "undisturbed"] += 1
    assert not charges
    assert outcomes["ok"] and outcomes["unknown"], "no kill fell within a tool call"
    assert workflows["resumed"], "no kill fell within a workflow"
    print(f"{kills} kills, {len(orders)} orders: {dict(outcomes)}; workflows: {dict(workflows)}")
    print(f"{len(steps) - len(last_parcels)} steps ran again because a kill hid their result")

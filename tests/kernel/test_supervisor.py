import asyncio
from contextlib import suppress
from random import Random

import pytest

from greenroom import (
    ActorFailed,
    Child,
    FindChild,
    InvalidArgument,
    LoopActor,
    Policy,
    Runtime,
    Supervisor,
    ask,
)
from greenroom.kernel import Environment, Root
from greenroom.kernel.policy import RestartBudget
from tests.simulation.machine import VirtualLoop


class Witness(LoopActor):
    def __init__(self, name, log):
        super().__init__()
        self.name, self.log = name, log

    def on_start(self):
        self.log.append(f"+{self.name}")

    def on_stop(self):
        self.log.append(f"-{self.name}")

    async def on_receive(self, message):
        if message == "fail":
            raise ValueError
        if message == "hang":
            await asyncio.Event().wait()
        return message


def children(log, names="abc", **settings):
    return [Child(Witness, [name, log], name=name, **settings) for name in names]


@pytest.fixture
async def runtime():
    async with Runtime(":memory:") as runtime:
        yield runtime


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("one_for_one", "+b"), ("one_for_all", "-c -a +a +b +c"), ("rest_for_one", "-c +b +c")],
)
async def test_a_strategy_restarts_the_right_children_in_order(runtime, strategy, expected):
    log = []
    top = await runtime.spawn(Supervisor, children(log), Policy(strategy))
    b = await ask(top, FindChild("b"))
    b.tell("fail")
    await ask(b, "ping")
    await ask(top, FindChild("b"))
    assert log == ["+a", "+b", "+c", *expected.split()]


@pytest.mark.parametrize(
    ("restart", "after_failure", "after_stop"),
    [("permanent", True, True), ("transient", True, False), ("temporary", False, False)],
)
async def test_a_restart_type_decides_who_comes_back(runtime, restart, after_failure, after_stop):
    async def survives(end):
        ref = await runtime.spawn(Witness, "a", [], restart=restart)
        end(ref)
        (answer,) = await asyncio.gather(ask(ref, "ping"), return_exceptions=True)
        return answer == "ping"

    assert await survives(lambda ref: ref.tell("fail")) == after_failure
    assert await survives(lambda ref: ref.stop(block=False)) == after_stop


async def test_a_temporary_sibling_is_not_brought_back_with_its_group(runtime):
    log = []
    group = [*children(log, "a"), *children(log, "t", restart="temporary")]
    top = await runtime.spawn(Supervisor, group, Policy("one_for_all"))
    a = await ask(top, FindChild("a"))
    a.tell("fail")
    await ask(a, "ping")
    assert (log, await ask(top, FindChild("t"))) == (["+a", "+t", "-t", "+a"], None)


async def test_too_many_restarts_escalate_to_the_supervisor_above(runtime):
    log = []
    top = await runtime.spawn(Supervisor, children(log, "ab"), Policy(max_restarts=1), name="top")
    async with runtime.bus.subscribe("actor.restarted") as restarts:
        a = await ask(top, FindChild("a"))
        a.tell("fail")
        a.tell("fail")
        assert [(await anext(restarts)).data.name for _ in range(2)] == ["a", "top"]
    assert log == ["+a", "+b", "+a", "-b", "+a", "+b"]


async def test_giving_up_at_the_top_ends_that_branch_alone(runtime):
    doomed = await runtime.spawn(Witness, "a", [], policy=Policy(max_restarts=0))
    other = await runtime.spawn(Witness, "b", [])
    doomed.tell("fail")
    with pytest.raises(ActorFailed):
        await ask(doomed, "ping")
    assert await ask(other, "ping") == "ping"


async def test_children_stop_in_reverse_and_one_that_hangs_is_cut_off():
    log = []
    async with Runtime(":memory:") as runtime:
        top = await runtime.spawn(Supervisor, children(log, shutdown=0.01))
        hanging = (await ask(top, FindChild("b"))).ask("hang", block=False)
    assert log[3:] == ["-c", "-b", "-a"]
    with pytest.raises(ActorFailed):
        await hanging


def test_backoff_doubles_with_jitter_and_the_window_slides():
    budget = RestartBudget(Policy(max_restarts=4, within=10, backoff=1, max_backoff=5), Random(1))
    for now, ceiling in enumerate([1, 2, 4, 5]):
        assert ceiling / 2 < budget.spend(now) < ceiling
    assert budget.spend(4) is None
    assert budget.spend(100) <= 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: Policy("all"),
        lambda: Policy(within=-1),
        lambda: Child(int),
        lambda: Child(Witness, restart="x"),
    ],
)
def test_a_bad_policy_is_refused_when_it_is_written(make):
    with pytest.raises(InvalidArgument):
        make()


# Overlapping failures and long shutdowns, on a virtual clock


def on_virtual_clock(scenario):
    """Run `scenario(root)` and stop the tree as a runtime does. Returns the seconds it took."""

    async def main():
        root = await Root.start(Environment(Random(0)))
        try:
            await scenario(root)
        finally:
            await root.stop(20)

    loop = VirtualLoop()
    try:
        loop.run_until_complete(main())
        assert loop.unfinished() == []
    finally:
        loop.close()
    return loop.time()


@pytest.mark.parametrize("strategy", ["rest_for_one", "one_for_all"])
@pytest.mark.parametrize("seed", range(20))
def test_a_child_restarts_only_after_those_before_it_however_failures_overlap(strategy, seed):
    random, running, starts = Random(seed), set(), []

    class Part(LoopActor):
        def __init__(self, number):
            if len(starts) >= 4 and random.random() < 0.1:
                raise ValueError
            super().__init__()
            self.number = number
            starts.append((number, set(running)))
            running.add(number)

        async def on_start(self):
            await asyncio.sleep(random.choice([0, 0.3]))
            if len(starts) > 4 and random.random() < 0.1:
                raise ValueError

        def on_receive(self, message):
            raise ValueError

        def on_cut_off(self):
            running.discard(self.number)

        async def on_stop(self):
            await asyncio.sleep(random.choice([0, 0.3]))

        async def on_failure(self, *_):
            await asyncio.sleep(random.choice([0, 2]))

    async def scenario(root):
        parts = [Child(Part, [number], name=str(number)) for number in range(4)]
        policy = Policy(strategy, max_restarts=None, backoff=0.5, max_backoff=1)
        top = await root.spawn(Child(Supervisor, [parts, policy]), Policy())
        refs = [await ask(top, FindChild(part.name)) for part in parts]
        for _ in range(12):
            random.choice(refs).tell("fail")
            await asyncio.sleep(random.choice([0, 0.1, 0.5, 3]))
        await asyncio.sleep(600)
        assert running == {0, 1, 2, 3}

    on_virtual_clock(scenario)
    assert len(starts) > 12
    assert [(number, before) for number, before in starts if before != set(range(number))] == []


def test_a_restart_goes_on_when_the_child_that_it_waited_for_is_not_brought_back():
    log = []

    class SlowToFail(Witness):
        async def on_failure(self, *_):
            await asyncio.sleep(3)

    async def scenario(root):
        group = [Child(SlowToFail, ["a", log], name="a", restart="temporary"), *children(log, "b")]
        top = await root.spawn(Child(Supervisor, [group, Policy("rest_for_one")]), Policy())
        a, b = [await ask(top, FindChild(name)) for name in "ab"]
        a.tell("fail")
        b.tell("fail")
        assert await ask(b, "ping") == "ping"

    on_virtual_clock(scenario)
    assert log == ["+a", "+b", "+b", "-b"]


def test_children_that_fail_together_use_one_restart_of_their_group():
    log = []

    async def scenario(root):
        policy = Policy("one_for_all", max_restarts=1)
        top = await root.spawn(Child(Supervisor, [children(log), policy]), Policy())
        refs = [await ask(top, FindChild(name)) for name in "abc"]
        for ref in refs:
            ref.tell("fail")
        assert await ask(refs[-1], "ping") == "ping"

    on_virtual_clock(scenario)
    assert log[3:6] == ["+a", "+b", "+c"]


class SlowToStop(Witness):
    async def on_stop(self):
        await asyncio.sleep(29)
        super().on_stop()


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("cause", ["stop", "restart", "escalation", "dismissal", "cut dismissal"])
def test_children_get_all_of_their_shutdown_time_at_any_depth(depth, cause):
    log = []
    group = [Child(SlowToStop, [name, log], shutdown=30) for name in "ab"]
    for _ in range(depth):
        group = [Child(Supervisor, [group])]

    async def scenario(root):
        policy = Policy("one_for_all", max_restarts=0 if cause == "escalation" else 1)
        top = await root.group("top", policy)
        branch, sibling = await top.adopt(group[0]), await top.adopt(Child(Witness, ["x", []]))
        if cause == "dismissal":
            await top.dismiss(branch)
        elif cause == "cut dismissal":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(top.dismiss(branch), 1)
        elif cause != "stop":
            sibling.ref.tell("fail")
            await asyncio.gather(ask(sibling.ref, "ping"), return_exceptions=True)

    on_virtual_clock(scenario)
    assert log == ["+a", "+b", "-b", "-a"] * (2 if cause == "restart" else 1)


def test_a_child_that_stops_itself_gets_its_shutdown_time():
    log = []

    async def scenario(root):
        child = Child(SlowToStop, ["a", log], restart="transient", shutdown=30)
        (await root.spawn(child, Policy())).stop(block=False)

    on_virtual_clock(scenario)
    assert log == ["+a", "-a"]


def test_a_stop_hook_that_ignores_cancellation_takes_no_time_from_other_children():
    log = []

    class Stubborn(LoopActor):
        async def on_stop(self):
            while "-a" not in log:
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(0.1)

    async def scenario(root):
        group = [Child(SlowToStop, ["a", log], shutdown=30), Child(Stubborn, shutdown=1)]
        await root.spawn(Child(Supervisor, [group]), Policy())
        await root.stop(20)
        await asyncio.sleep(0.2)

    assert on_virtual_clock(scenario) < 32
    assert log == ["+a", "-a"]

"""One seed's run: several lives of a process on one disk, and a last one in which faults stop."""

import asyncio
import gc
import logging
import random
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from random import Random
from unittest.mock import patch

from greenroom import JournalError, Plugin, PluginError, Policy, Runtime, Subscriber
from greenroom.actors import SessionView
from greenroom.kernel.journal import JsonlJournal, check
from tests.simulation import cast, guards, load_promises, promises, rest
from tests.simulation.clients import Client
from tests.simulation.machine import SlowDisk, Stuck, VirtualLoop
from tests.simulation.provider import Provider
from tests.simulation.record import EPOCH, Record

ROOT = "/data/store"

FEATURES = (
    *("cancels", "crashes", "deletes", "when_busy", "timers", "options", "streams", "records"),
    *("approvals", "expiry", "sub-agents", "titles", "budgets", "compaction", "windows", "hooks"),
    *("archive", "closing", "forks", "imports", "incognito", "subscriber", "snapshots", "sleep"),
    *("bad disk", "full disk", "restarts", "deploys"),
    *("workflows", "durable tools", "schedules", "edits", "hosting", "actors"),
    *("slots", "outages", "tenants", "quotas", "handoffs", "order", "guardrails"),
    *("fallback", "documents", "asking tools"),
)
"""Each seed has some of these. Leaving features out finds faults that a full mix would hide."""


class World:
    """All that outlives a process."""

    def __init__(self, seed, forced):
        self.random = random = Random(seed)
        share = random.choice([0.3, 0.5, 0.8])
        self.features = [each for each in FEATURES if random.random() < share or each in forced]
        self.record = Record()
        self.disk = SlowDisk(Random(random.random()))
        self.disk.on_write = self._written
        self.now = 0.0
        self.serial = count()
        self.unanswered = []
        self.turns_at_once = random.choice([None, 1, 1, 2]) if "quotas" in self.features else None

    def _written(self, data):
        self.record.require(cast.SECRET.encode() not in data, "incognito writes nothing", data)
        self.record.require(guards.MARK.encode() not in data, "what a hook removes is gone", data)

    def run(self):
        random = self.random
        restarts = random.randint(1, 4) if "restarts" in self.features else 0
        scripts = [*[Life.until_the_end] * restarts, Life.until_rest, Life.audit]
        for number, script in enumerate(scripts):
            rolled_back = number < restarts and "deploys" in self.features and random.random() < 0.5
            Life(self, number, rolled_back).live(script)
            if self.record.broken:
                return
            self.disk.restart(power_loss=random.random() < 0.7)
            if random.random() < 0.05:
                self.disk.remove(f"{ROOT}/index.sqlite")
            self.now += random.choice([0.01, 1, 10])
        self.record.broken += promises.broken(self.record, self.features, promises, load_promises)


class Life(Plugin):
    """One process. As a plugin of its runtime, it sees the store before any work resumes."""

    name = "witness"

    def __init__(self, world, number, rolled_back):
        self.world, self.number = world, number
        self.rolled_back = rolled_back
        """Whether it runs a version of the application that lacks some agents and tools."""
        self.record, self.disk, self.features = world.record, world.disk, world.features
        self.unanswered = world.unanswered
        self.random = random = Random(world.random.random())
        self.loop = VirtualLoop(world.now)
        self.loop.set_exception_handler(self._unhandled)
        self.disk_has_failed = self.stopping = False
        self.waits, self.streams, self._lurking = [], [], []
        self.disk.latency = random.choice([0.0001, 0.001, 0.01])
        self.disk.on_power_loss = self.die
        self.provider = Provider(self)
        sleepy = "sleep" in self.features
        checkpoint = random.choice([2000, 8000, 40_000])
        journal = JsonlJournal(
            ROOT,
            SessionView(),
            disk=self.disk,
            checkpoint_bytes=checkpoint,
            checkpoint_seconds=random.choice([0.2, 2]),
            lag_bytes=2 * checkpoint,
            stretch_bytes=8000,
        )
        self.runtime = Runtime(
            journal,
            agents=cast.agents(self),
            plugins=[self],
            hooks=cast.HOOKS * ("hooks" in self.features)
            + guards.HOOKS * ("guardrails" in self.features),
            deps=self,
            workspace="/",
            max_active=random.choice([1, 2]) if sleepy else 100,
            idle_seconds=random.choice([0.005, 0.1]) if sleepy else 5,
            drain_seconds=random.choice([0, 0.02, 1]),
            supervision=Policy(max_restarts=2, within=1),
            clock=lambda: EPOCH + timedelta(seconds=self.loop.time()),
            random=Random(random.random()),
        )

    def provides(self):
        if "subscriber" in self.features:
            yield Subscriber("**", self._delivered, name="named", start="beginning", concurrency=2)
            yield Subscriber(
                "input.accepted", self._handled, "parking", "beginning", max_attempts=1
            )

    def _delivered(self, event):
        self._fail_once("named", event, event.seq % 7 == 0)
        self.record.note("delivered", event=event)

    def _handled(self, event):
        self._fail_once("parking", event, event.seq % 2 == 0)
        self.record.note("handled", event=event)

    def _fail_once(self, name, event, wanted):
        key = (name, event.session_id, event.seq)
        if wanted and key not in self.record.refused:
            self.record.refused.add(key)
            raise ConnectionError

    async def start(self, runtime):
        await self.record.recount(runtime.journal)
        await runtime.bus.attach("**", self.record.published)

    # For the cast and the clients

    async def pause(self):
        """A while; or until just after something happens, since that is when races are run."""
        seconds = self.random.choice([0, 0.0002, 0.003, 0.03, 0.2, None, None])
        if seconds is None:
            self._lurking.append(lurker := self.loop.create_future())
            await asyncio.wait([lurker], timeout=0.2)
            seconds = self.random.choice([0, 0.0001, self.disk.latency])
        await asyncio.sleep(seconds * self.random.random())

    def something_happened(self):
        if self._lurking and self.random.random() < 0.4:
            self._lurking.pop(0).set_result(None)

    def word(self, secret=False, tenant=None):
        """A text that no other has, or holds."""
        return f"{cast.SECRET * secret}{tenant or ''}word{next(self.world.serial)}x"

    def wait_for(self, work, endless=False):
        (self.streams if endless else self.waits).append(self.loop.create_task(work))

    # Living and dying

    def live(self, script):
        self.record.life = self
        main = self.loop.create_task(script(self))
        main.add_done_callback(lambda _: self.die())
        try:
            self.loop.run_forever()
        except Stuck as stuck:
            self.record.require(False, "no wait is forgotten", stuck)
        finished = main.done()
        self.die()
        self.loop.bury()
        self._heal()
        if finished and not main.cancelled() and isinstance(error := main.exception(), Exception):
            raise error

    def die(self):
        if self.record.life is self:
            self.record.note("ended", orderly=self.stopping)
            self.record.life, self.world.now = None, self.loop.time()
            self.disk.steps_left = -2
            self.loop.stop()

    def _unhandled(self, _, context):
        if self.record.life is self:
            error = context.get("exception")
            self.record.require(False, "no error goes unheard", context["message"], repr(error))

    def _heal(self):
        self.disk.failure_rate, self.disk.full = 0, False

    async def _trouble_the_disk(self):
        faults = [fault for fault in ("bad disk", "full disk") if fault in self.features]
        while faults:
            for _ in range(self.random.randrange(6)):
                await self.pause()
            self.disk_has_failed = True
            if (fault := self.random.choice(faults)) == "full disk":
                self.disk.full = True
            else:
                self.disk.failure_rate = self.random.choice([0.05, 0.3, 1])
            self.record.note(fault)
            await self.pause()
            self._heal()
            self.record.note("sound disk")

    async def _work(self):
        clients = [Client(self).act(self.random.randint(2, 8)) for _ in range(4)]
        await asyncio.gather(*clients)

    async def _stop(self):
        self.stopping = True
        self.record.note("stopping")
        with Client(self).expecting():
            await self.runtime.stop()
        await asyncio.sleep(0.5)
        gc.collect(0)  # asyncio reports an unheard error when its future is collected
        waiting = [task for task in (*self.waits, *self.streams) if not task.done()]
        self.record.require(not waiting, "stopping ends every wait", *map(rest.where, waiting))

    async def until_the_end(self):
        """Work under faults until a stop, a kill or a power cut, which may come at any step."""
        random = self.random
        self.loop.create_task(self._trouble_the_disk())
        self.loop.create_task(self.provider.come_and_go())
        if random.random() < 0.5:
            self.disk.steps_left = random.randint(0, random.choice([40, 150, 400]))
        await asyncio.sleep(0)
        try:
            await self.runtime.start()
        except (JournalError, PluginError) as error:
            self.record.require(self.disk_has_failed, "a store opens after any crash", error)
            return
        self.loop.create_task(self._work())
        for _ in range(random.randrange(16)):
            await self.pause()
        if random.random() < 0.35:
            await self._stop()

    async def until_rest(self):
        """Work under faults, and then see that all ends well with no help from a restart."""
        if not await self._starts():
            return
        trouble = self.loop.create_task(self._trouble_the_disk())
        outages = self.loop.create_task(self.provider.come_and_go())
        await self._work()
        trouble.cancel()
        outages.cancel()
        self._heal()
        await rest.come_to_rest(self)
        await self._stop()

    async def audit(self):
        damage = [p for p in check(ROOT, SessionView(), disk=self.disk).problems if p.damage]
        self.record.require(not damage, "a crash never calls for repair", *damage)
        if await self._starts():
            await rest.compare_answers(self)

    async def _starts(self):
        try:
            await self.runtime.start()
        except (JournalError, PluginError) as error:
            self.record.require(False, "a store opens after any crash", error)
        return not self.record.broken


@contextmanager
def _surroundings(features):
    """No git, no log, no collector that runs when it likes; and snapshots in a short run."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    gc.disable()
    try:
        with (
            patch("greenroom.actors.handles.session.inspect_git", lambda directory: None),
            patch("greenroom.actors.session.keyed_state._SEGMENT_BYTES", 600),
            patch(
                "greenroom.actors.session.snapshots._EVERY", 4 if "snapshots" in features else 512
            ),
        ):
            yield
    finally:
        gc.collect(1)
        gc.enable()
        logging.disable(level)


def simulate(seed, forced=()):
    """Run one seed, with the `forced` features too. `record.broken` lists the broken promises."""
    world = World(seed, forced)
    # Subscribers' retries have jitter. The module's own generator is also drawn on by imports.
    with _surroundings(world.features), patch("greenroom.bus.retry.random", random.Random(seed)):
        world.run()
    return world

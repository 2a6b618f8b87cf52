"""The answering end of one link: runs its requests, and holds their answers until it collects."""

import asyncio
import pickle
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from greenroom.actors.rules.turns import Send
from greenroom.actors.session.agents import AgentRegistry
from greenroom.bus import Event, InvalidArgument, SubscriptionBusy
from greenroom.bus.sizes import QUEUE_BYTES

from .handlers import Handlers
from .wire import HEARTBEAT_SECONDS, Answer, Request, pack, receiver, take_batch

_MOST_WAITING = 50_000  # answers; past it, events are counted and not kept


class Connection:
    def __init__(self, handlers: Handlers, agents: AgentRegistry, front: bool) -> None:
        self.token = uuid.uuid4().hex
        self.front = front
        self._handlers = handlers
        self._agents = agents
        self._loop = asyncio.get_running_loop()
        self.heard_at = self._loop.time()
        self._answers: list[Answer] = []
        self._event_bytes = 0
        self._wakeup = asyncio.Event()
        self._missed: dict[int, int] = {}
        self._cancels: dict[int, Callable[[], object]] = {}

    def deliver(self, requests: list[Request]) -> None:
        receiver.set(self._agents)
        for number, method, arguments in requests:
            if method != "cancel":
                task = asyncio.create_task(self._serve(number, method, arguments))
                self._cancels[number] = task.cancel
            elif cancel := self._cancels.pop(number, None):
                cancel()

    async def collect(self) -> list[Answer]:
        self.heard_at = self._loop.time()
        if not (self._answers or self._missed):
            self._wakeup.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._wakeup.wait()
        batch = take_batch(self._answers)
        self._event_bytes -= sum(len(packed) for _, kind, packed in batch if kind == "event")
        self._answers += [(number, "gap", pack(count)) for number, count in self._missed.items()]
        self._missed.clear()
        return batch

    def close(self) -> None:
        """Commands that have reached their sessions go on."""
        while self._cancels:
            self._cancels.popitem()[1]()

    async def _serve(self, number: int, method: str, arguments: bytes) -> None:
        own = self._cancels.get(number)
        try:
            serve: Callable[..., Awaitable[object]]
            serve = getattr(self, f"_{method}", None) or getattr(self._handlers, method)
            self._answer(number, await serve(*pickle.loads(arguments)))
        except Exception as error:
            self._answer(number, error)
        finally:
            if self._cancels.get(number) is own:  # a tap that is made again leaves its own there
                self._cancels.pop(number, None)

    def _answer(self, number: int, value: object) -> None:
        failed = isinstance(value, Exception)
        try:
            packed = pack(value, plain=not failed)
        except InvalidArgument as error:
            failed, packed = True, pack(error)
        self._answers.append((number, "error" if failed else "value", packed))
        self._wakeup.set()

    def _offer(self, tap: int, event: Event) -> None:
        self._wakeup.set()
        fits = len(self._answers) < _MOST_WAITING and self._event_bytes < QUEUE_BYTES
        if fits and tap not in self._missed:
            with suppress(InvalidArgument):
                self._answers.append((tap, "event", pack(event, plain=bool(event.session_id))))
                self._event_bytes += len(self._answers[-1][2])
                return
        self._missed[tap] = self._missed.get(tap, 0) + 1

    async def _revoke_named(self, tenant: str) -> None:
        await self._handlers.bus._revoke_named(tenant)

    # The methods that answer more than once

    async def _send(self, session_id: str, send: Send, promise: int) -> tuple[str, bool]:
        turn_id, ending = await self._handlers.ask(session_id, send, False)
        if ending:
            ending.add_done_callback(lambda _: self._answer(promise, ending.result()))
        return turn_id, ending is not None

    async def _tap(self, tap: int, pattern: str, name: str | None, tenant: str | None) -> None:
        offer = partial(self._offer, tap)
        revoke = partial(self._answer, tap, SubscriptionBusy("its tenant was deleted"))
        self._cancels[tap] = self._handlers.bus.tap(pattern, name, offer, tenant, revoke)

    async def _watch(self, tap: int, session_id: str) -> list[Any]:
        handlers = self._handlers
        await handlers.require(session_id)
        self._cancels[tap] = handlers.bus.tap_session(session_id, partial(self._offer, tap))
        return handlers.local.publisher.text_so_far(session_id)

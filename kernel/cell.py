"""The asyncio runtime for pykka: a bounded mailbox, and the actor that currently reads it.

An *incarnation* is one instance of an actor, from its construction to its stop or failure.

Invariants:

- One message is handled at a time, in the order of arrival.
- The mailbox and the ref outlive each incarnation. Messages wait during a restart.
- Every ask is answered: with the result, with the handler's error, or when the cell closes.
  An ask that was cancelled while queued is skipped. That is also how results from the
  cancelled tasks of an earlier incarnation are ignored.
- A `GreenroomError` from a handler is a refusal, and the actor lives. Any other is a failure,
  under `ask` as under `tell`.
- An idle cell has no task and no timer.
"""

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context, ContextVar
from types import CoroutineType
from typing import Any, TypeVar

import pykka

from greenroom.bus import GreenroomError, Log, failure_fields

from . import pykka_bridge as bridge
from .environment import Environment
from .errors import ActorFailed, Deadlock, MailboxFull
from .replies import Reply, answer

log = Log("greenroom.kernel")

T = TypeVar("T")

DEFAULT_CAPACITY = 10_000
_BURST = 64  # messages handled before other actors get the loop
_UNWIND_SECONDS = 5.0  # the least time to clean up, for an actor that fails or stops itself
_FAILURES = (Exception, SystemExit, asyncio.CancelledError)

_handling: ContextVar["tuple[Cell, object] | None"] = ContextVar("handling", default=None)


class LoopActor(bridge.CellActor):
    """A pykka actor that runs on the event loop and needs no thread.

    `on_start`, `on_receive`, `on_stop` and `on_failure` may each be plain or async. They must
    not block. Start one with `runtime.spawn`.
    """

    actor_inbox: "Cell"

    def on_cut_off(self) -> None:
        """Called as soon as this incarnation ends, before its tasks are cancelled."""

    def create_task(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` in a task that ends with this incarnation. Its error fails the actor."""
        return self.actor_inbox.own(work)


class Cell:
    """One actor's mailbox and ref, and its current incarnation.

    `hatch` constructs each incarnation. `on_exit` is called when one fails or stops itself.
    """

    ref: pykka.ActorRef[Any]

    def __init__(
        self,
        name: str,
        hatch: Callable[[], LoopActor],
        on_exit: Callable[["Cell", BaseException | None], None],
        environment: Environment,
        capacity: int = DEFAULT_CAPACITY,
        shutdown: float = _UNWIND_SECONDS,
    ) -> None:
        self.name = name
        self.environment = environment
        self.actor: LoopActor | None = None
        self.restarts = 0
        self.caller: str | None = None
        """The session that it last worked for, which a report of its failure names."""
        self.worker_thread: int | None = None
        """The id of the thread that runs the handlers, for a threading actor."""
        self.guest_class: type[pykka.ThreadingActor] | None = None
        """The class of that threading actor. Its ref names the class of its host."""
        self.stopping_children: asyncio.Task[None] | None = None
        """Set by a supervisor's stop hook. This task is not subject to the hook's time limit."""
        self.loop = asyncio.get_running_loop()
        self.thread = threading.get_ident()
        self._context = Context()  # no sender's context variables leak into the actor
        self._construct = hatch
        self._on_exit = on_exit
        self._capacity = capacity
        self._shutdown = max(shutdown, _UNWIND_SECONDS)
        self._mail: deque[tuple[object, Reply | None]] = deque()
        self._reply: Reply | None = None
        self._scheduled = False
        self._handler: asyncio.Task[None] | None = None
        self._waits_for: tuple[Cell, Reply] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._ending: asyncio.Task[None] | None = None
        self._closed: Exception | None = None

    @property
    def depth(self) -> int:
        return len(self._mail)

    @property
    def resting(self) -> bool:
        return self.actor is not None and not (self._mail or self._handler or self._tasks)

    # Sending

    def post(
        self,
        message: object,
        reply: Reply | None = None,
        *,
        urgent: bool = False,
        first: bool = False,
    ) -> None:
        """Queue a message from the loop's thread; with `first`, at the front.

        Raises:
            MailboxFull: The mailbox is full, and the message is not `urgent`.
            Deadlock: The sender is a handler that this actor is waiting for.
            Exception: The cell is closed. It is the error given to `close`.
        """
        self._enqueue(message, reply, urgent)
        if first:
            self._mail.rotate()
        self._schedule()

    def hand(self, message: object, reply: Reply | None, *, urgent: bool = False) -> None:
        """Like `post`, but an idle actor handles the message at once, on the caller's stack.

        That saves a loop iteration. Use it only for handlers that are quick and ask no actor.
        """
        if self._mail or self._scheduled or self._handler or self.actor is None:
            self.post(message, reply, urgent=urgent)
            return
        self._scheduled, self._reply = True, reply
        self._run(self.actor.deliver, message)
        self._scheduled = False
        if self._mail:
            self._schedule()

    def begin(self, message: object, reply: Reply) -> None:
        """Like `post`, from a task, but an idle actor takes the message up at once.

        Unlike `hand`, it notices a deadlock, and the handler sees none of the sender's variables.
        """
        self._enqueue(message, reply, False)
        if self.actor and not (self._scheduled or self._handler):
            self._scheduled = True
            self._context.run(self._drain)

    def ask(self, message: object, *, urgent: bool = False) -> asyncio.Future[Any]:
        """Like `post`, and return a future of the handler's result or error."""
        reply = self.loop.create_future()
        self.post(message, reply, urgent=urgent)
        return reply

    def put(self, envelope: bridge.Envelope[Any], /) -> None:
        """Queue a message for `ActorRef.tell` or `ask`, from any thread. Raises as `post` does."""
        reply: Any = envelope.reply_to
        if reply is not None:
            if threading.get_ident() == self.worker_thread:
                raise Deadlock(f"actor {self.name!r} asked itself, and would wait for ever")
            reply.answered_on = self.thread
        self._enqueue(envelope.message, reply, isinstance(envelope.message, bridge.Stop))
        self.loop.call_soon_threadsafe(self._schedule)

    def get(self) -> bridge.Envelope[Any]:
        raise NotImplementedError("a cell hands out its own mail")

    def empty(self) -> bool:
        return not self._mail

    def _enqueue(self, message: object, reply: Reply | None, urgent: bool) -> None:
        if self._closed:
            raise self._closed.with_traceback(None)
        if len(self._mail) >= self._capacity and not urgent:
            raise MailboxFull(
                f"the mailbox of {self.name!r} holds {self._capacity:,} messages; try again later"
            )
        if reply is not None and (handling := _handling.get()):
            asker, handler = handling
            # A timer's callback inherits the context of the handler that set it, but cannot wait.
            if asker._handler is handler and not self._in_callback():
                self._check_cycle(asker)
                asker._waits_for = (self, reply)
        self._mail.append((message, reply))

    def _in_callback(self) -> bool:
        return threading.get_ident() == self.thread and asyncio.current_task() is None

    def _check_cycle(self, asker: "Cell") -> None:
        cell = self
        while cell is not asker:
            if cell._waits_for is None or cell._waits_for[1].done():
                return
            cell = cell._waits_for[0]
        raise Deadlock(f"actor {asker.name!r} asked {self.name!r}, which waits for the asker")

    # Receiving

    def defer(self) -> Reply | None:
        """Take the current message's reply, to `answer` it later while other messages go on."""
        reply, self._reply = self._reply, None
        return reply

    def own(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self.loop.create_task(work, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        try:
            if error := task.exception():
                self.end(error)
        except asyncio.CancelledError as error:
            if not task.cancelling():  # nobody called `cancel()`: the task raised it
                self.end(self._as_exception(error))

    def _schedule(self) -> None:
        if self._closed:  # another thread queued a message while the cell was closing
            self.close(self._closed)
        elif self._mail and self.actor and not (self._scheduled or self._handler):
            self._scheduled = True
            self.loop.call_soon(self._drain, context=self._context)

    def _drain(self) -> None:
        for _ in range(_BURST):
            if not self._mail or self.actor is None or self._handler:
                break
            message, self._reply = self._mail.popleft()
            if self._reply is not None and self._reply.done():
                continue
            if isinstance(message, bridge.Stop):
                self.end(None, self.defer())
            else:
                self._run(self.actor.deliver, message)
        self._scheduled = False
        self._schedule()

    def _run(self, handler: Callable[..., Any], *args: object, starting: bool = False) -> None:
        try:
            outcome = handler(*args)
        except _FAILURES as error:
            self._raised(error, starting)
            return
        if isinstance(outcome, CoroutineType):

            def close(_: object) -> None:  # if the task is cancelled before it begins
                outcome.close()

            self._handler = self.loop.create_task(self._finish(outcome, starting, close))
            self._handler.add_done_callback(close)
        elif self._reply is not None:
            answer(self.defer(), outcome)

    async def _finish(
        self, outcome: Awaitable[object], starting: bool, close: Callable[[Any], None]
    ) -> None:
        task = asyncio.current_task(self.loop)
        assert task is not None
        task.remove_done_callback(close)  # it would cost a turn of the loop
        token = _handling.set((self, task))
        try:
            value = await outcome
        except _FAILURES as error:
            if self._handler is task:  # or else the incarnation has ended already
                self._handler = None
                self._raised(error, starting)
        else:
            if self._handler is task:
                self._handler = None
                answer(self.defer(), value)
        _handling.reset(token)  # the task and its context would wait for the garbage collector
        self._waits_for = None
        self._schedule()

    def _as_exception(self, error: BaseException) -> Exception:
        """Wrap an error that would cancel or end whoever awaits it, or that futures refuse."""
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            return error
        wrapped = RuntimeError(f"actor {self.name!r} raised {error!r}")
        wrapped.__cause__ = error
        return wrapped

    def _raised(self, error: BaseException, starting: bool) -> None:
        reply, error = self.defer(), self._as_exception(error)
        answer(reply, error=error)
        if starting or not isinstance(error, GreenroomError):
            self.end(error)
        elif reply is None:
            log.warning("message refused", actor=self.name, **failure_fields(error))

    # Incarnations

    def incarnate(self, started: Reply | None = None) -> None:
        """Construct an actor and run its `on_start`, whose outcome goes to `started`."""
        token = bridge.constructing.set(self)
        try:
            actor = self._construct()
            if hasattr(self, "ref"):
                bridge.reuse_ref(self.ref, actor)
            self.ref = actor.actor_ref
        except _FAILURES as raised:
            error = self._as_exception(raised)
            log.error("actor failed to start", actor=self.name, **failure_fields(error))
            answer(started, error=error)
            self._on_exit(self, error)
            return
        finally:
            bridge.constructing.reset(token)
        self.actor, self._reply = actor, started
        self._run(actor.on_start, starting=True)
        self._schedule()

    def end(self, error: BaseException | None, ended: Reply | None = None) -> None:
        """End this incarnation, as a failure if there is an error, and then call `on_exit`."""

        def report(_: object) -> None:
            answer(ended)
            if not self._closed:
                self._on_exit(self, error)

        if self.actor is None:
            return
        if error is not None:
            log.error("actor failed", actor=self.name, **failure_fields(error))
        self._begin_ending(self.actor, error, self._shutdown).add_done_callback(report)

    async def retire(self, seconds: float, *, drain: bool = False) -> None:
        """Stop this incarnation without calling `on_exit`, once its current message is handled.

        With `drain` it handles its queued messages too. It has `seconds` for that, and again for
        its tasks to end and for `on_stop`; whatever takes longer is cancelled.
        """
        deadline = self.loop.time() + seconds
        last = self._handler
        while self.actor and self.loop.time() < deadline:
            if self._handler and (drain or self._handler is last):
                await asyncio.wait([self._handler], timeout=deadline - self.loop.time())
            elif drain and self._mail:
                await asyncio.sleep(0)
            else:
                break
        if self.actor:
            self._begin_ending(self.actor, None, max(seconds, 0.1))
        if self._ending:
            await asyncio.wait([self._ending])

    def _begin_ending(
        self, actor: LoopActor, error: BaseException | None, seconds: float
    ) -> asyncio.Task[None]:
        tasks = [task for task in (*self._tasks, self._handler) if task]
        self.actor = self._handler = self.stopping_children = None
        actor.on_cut_off()
        self._tasks.clear()
        for task in tasks:
            task.remove_done_callback(self._task_ended)
            task.cancel()
        answer(self.defer(), error=ActorFailed(f"actor {self.name!r} ended before it answered"))
        self._ending = self.loop.create_task(self._clean_up(actor, error, tasks, seconds))
        return self._ending

    async def _clean_up(
        self,
        actor: LoopActor,
        error: BaseException | None,
        tasks: list[asyncio.Task[Any]],
        seconds: float,
    ) -> None:
        if tasks and (await asyncio.wait(tasks, timeout=seconds))[1]:
            log.warning("a task ignores its cancellation", actor=self.name)
        hook = self.loop.create_task(self._call_stop_hook(actor, error))
        try:
            await asyncio.wait([hook], timeout=seconds)
            if self.stopping_children and not hook.done():
                await asyncio.wait([self.stopping_children])  # each child has its own limit
                await asyncio.wait([hook], timeout=seconds)
        finally:
            timed_out = hook.cancel()
        if timed_out and (await asyncio.wait([hook], timeout=seconds))[1]:
            log.warning("a stop hook ignores its cancellation", actor=self.name)

    async def _call_stop_hook(self, actor: LoopActor, error: BaseException | None) -> None:
        try:
            if error is None:
                outcome = actor.on_stop()
            else:
                outcome = actor.on_failure(type(error), error, error.__traceback__)
            if inspect.isawaitable(outcome):
                await outcome
        except _FAILURES as problem:
            log.error("actor failed while stopping", actor=self.name, **failure_fields(problem))

    def close(self, error: Exception) -> None:
        """Close the cell permanently. Queued and later asks get `error`."""
        self._closed, self.actor = error, None
        if hasattr(self, "ref"):
            self.ref.actor_stopped.set()
        unread = 0
        while self._mail:
            message, reply = self._mail.popleft()
            unread += reply is None
            answer(reply, error=None if isinstance(message, bridge.Stop) else error)
        if unread:
            log.warning("actor stopped with unread mail", actor=self.name, unread=unread)


def class_of(ref: pykka.ActorRef[Any]) -> type[Any]:
    """The class of the actor that handles a ref's messages."""
    inbox = ref.actor_inbox
    return (inbox.guest_class if isinstance(inbox, Cell) else None) or ref.actor_class


async def ask(ref: pykka.ActorRef[Any], message: object, timeout: float | None = None) -> Any:
    """Ask any pykka actor from a coroutine, and return its answer or raise its handler's error.

    Raises:
        TimeoutError: No answer came within `timeout` seconds.
        ActorFailed: The actor has stopped, or ended before it answered.
        MailboxFull: Its mailbox is full.
        Deadlock: It is waiting for the caller.
    """
    inbox = ref.actor_inbox
    async with asyncio.timeout(timeout):
        if isinstance(inbox, Cell) and inbox.loop is asyncio.get_running_loop():
            return await inbox.ask(message)
        return await bridge.ask_thread(ref, message)

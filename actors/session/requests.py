"""Messages whose answer takes a while, because users' code must run first.

The actor starts each in a task of its own, and goes on with its mail.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from greenroom.bus import InvalidArgument
from greenroom.kernel import ActorFailed, MailboxFull, answer

from ..ports.hooks import Deny
from ..rules import calls, runs, turns
from ..rules.decision import Command, Decision
from ..rules.record import Bookkeeping
from ..tools.functions import FunctionTool
from ..values import events as ev
from ..values.errors import AgentNotFound, InputDenied, ToolError
from ..values.messages import Message
from ..values.records import Question
from ..values.types import codec_for
from .job import Job, read_only
from .replaying import replay
from .step import StepJob

_SIMPLE = {"string": str, "boolean": bool, "integer": int, "number": float}


class SlowRequest(Struct, frozen=True):
    def start(self, job: StepJob, decision: Callable[[], Decision]) -> Coroutine[Any, Any, object]:
        """Refuse the request, or return the work that answers it. `job` has the session's state."""
        raise NotImplementedError

    def serve(self, job: StepJob, decision: Callable[[], Decision]) -> None:
        """Start the work, and answer the message that the actor is handling when it ends."""
        work = self.start(job, decision)
        reply: Any = job.cell.defer()

        async def answer_it() -> None:
            try:
                answer(reply, await work)
            except Exception as error:
                answer(reply, error=error)

        def end(_: object) -> None:
            work.close()  # in case it never began
            why = f"session {job.session_id!r} stopped before it answered"
            answer(reply, error=ActorFailed(why))

        task = job.cell.own(answer_it())
        task.add_done_callback(end)
        reply.add_done_callback(lambda _: task.cancel())  # the caller may give up


class InputLine:
    """A session's inputs that are being screened: one at a time, in their order."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._length = 0

    @asynccontextmanager
    async def turn(self, most: int) -> AsyncIterator[None]:
        """They have left the mailbox, so they need a bound of their own."""
        if self._length >= most:
            raise MailboxFull(f"{most:,} inputs are waiting to be checked; try again later")
        self._length += 1
        try:
            async with self._lock:
                yield
        finally:
            self._length -= 1


async def _store(job: Job, command: Command) -> Any:
    return await job.cell.ask(command, urgent=True)


async def _screened_input(job: Job, text: str, **details: Any) -> str:
    if "on_input" not in job.services.hooks.points:
        return text
    context = job.context(_key=job.new_key(), **details)
    verdict = await job.services.hooks.on_text("on_input", text, context)
    if isinstance(verdict, Deny):
        raise InputDenied(f"the input was denied: {verdict.reason}")
    return verdict


class ScreenedSend(SlowRequest, frozen=True):
    """Send what the `on_input` hooks leave of an input, if the tenant's quota allows it."""

    input: ev.InputAccepted
    line: InputLine

    def start(self, job: StepJob, decision: Callable[[], Decision]) -> Coroutine[Any, Any, object]:
        decision().require_open("send")
        return self._screen(job)

    async def _screen(self, job: Job) -> object:
        given, services = self.input, job.services
        turn = {"turn_metadata": read_only(given.metadata), "options": given.options}
        async with self.line.turn(services.settings.limits.mailbox):
            if tenant := job.state.listing.tenant:
                model = services.admission.model_of(job.state, given.options)
                quota = await services.billing.allow(tenant, model, is_input=True)
                services.admission.set_room(tenant, quota.turns_at_once)
            text = await _screened_input(job, given.text, turn_id=None, **turn)
            if not (text or given.images or given.documents):
                raise InputDenied("the input was denied: a hook left nothing of it")
            send = turns.Send(replace(given, text=text, rewritten=text != given.text), True)
            sent = job.cell.ask(send, urgent=True)
        return await sent


class CompactNow(SlowRequest, frozen=True):
    """Answered with the stored summary, or None."""

    def start(self, job: StepJob, decision: Callable[[], Decision]) -> Coroutine[Any, Any, object]:
        decision().require_open("compact it")
        job.prepare_to_compact()
        return self._compact(job)

    async def _compact(self, job: StepJob) -> Message | None:
        try:
            command = await job.compact()
        except Exception:
            if usage := (draft := job.draft()).usage + draft.other_usage:
                await _store(job, Bookkeeping(ev.SessionUpdated(usage=usage, touch=False)))
            raise
        events = await _store(job, command) if command else []
        return next((e.data.summary for e in events if type(e.data) is ev.ContextCompacted), None)


class FindProblem(SlowRequest, frozen=True):
    """Answered with why this runtime's code would hold the running turn, or None."""

    def start(self, job: StepJob, decision: Callable[[], Decision]) -> Coroutine[Any, Any, object]:
        return self._find(job)

    async def _find(self, job: Job) -> str | None:
        return (await replay(job)).problem


class CheckedAnswer(SlowRequest, frozen=True):
    """Store an answer if it fits the question's type, or without that code, its schema."""

    answer: runs.Answer

    def start(self, job: StepJob, decision: Callable[[], Decision]) -> Coroutine[Any, Any, object]:
        question = runs.open_question(decision(), self.answer.id).question
        assert question is not None
        return self._check(job, question)

    async def _check(self, job: Job, question: Question) -> None:
        given, schema = self.answer, question.schema
        if question.role == "chat" and isinstance(given.value, str):
            given = replace(given, value=await _screened_input(job, given.value))
        try:
            if schema.keys() == {"type"} and (kind := _SIMPLE.get(str(schema["type"]))):
                codec_for(kind).load(given.value)
            elif not schema:  # any value fits, so the code need not be run to find out
                pass
            elif check := (await replay(job)).checks.get(given.id):
                check(given.value)
            else:
                _check_schema(schema, given.value)
        except InvalidArgument as error:
            raise InvalidArgument(f"the answer does not fit the question: {error}") from None
        await _store(job, given)


class CheckedEdit(SlowRequest, frozen=True):
    """Approve a call with other arguments, if they fit its tool."""

    answer: ev.ApprovalResolved

    def start(self, job: StepJob, decision: Callable[[], Decision]) -> Coroutine[Any, Any, object]:
        return self._check(job, calls.pending_approval(decision(), self.answer.call_id).call.name)

    async def _check(self, job: Job, name: str) -> None:
        given, found = self.answer, await replay(job)
        if job.state.open_call(given.call_id):
            if (tool := found.tools.get(given.call_id)) is None:
                why = found.problem or "it has no such tool"
                raise AgentNotFound(f"this runtime cannot check the arguments of {name!r}: {why}")
            try:
                if not isinstance(tool, FunctionTool):
                    _check_schema(tool.spec.parameters, given.arguments)
                tool.parse(dict(given.arguments or {}))
            except (ToolError, InvalidArgument) as error:
                raise InvalidArgument(f"the edit does not fit {name!r}: {error}") from None
        await _store(job, calls.ResolveApproval(given))


def _check_schema(schema: dict[str, Any], value: Any) -> None:
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import best_match
    from referencing import Registry

    validator = Draft202012Validator(schema, registry=Registry())  # so that it fetches no $ref
    if error := best_match(validator.iter_errors(value)):
        raise InvalidArgument(f"{error.message:.300} - at `{error.json_path}`")

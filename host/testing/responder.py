"""Stands in for the people and systems that an agent waits for."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from greenroom.actors import Approval, ApprovalNotFound, QuestionNotFound
from greenroom.actors.events import SignalReceived
from greenroom.bus import InvalidArgument
from greenroom.kernel.journal import Query
from greenroom.runtime import Runtime

Approve = bool | Callable[[Approval], Any]


class Responder:
    """See `crash_test`."""

    def __init__(
        self, approve: Approve, answers: Mapping[str, Any], signals: Mapping[str, Any]
    ) -> None:
        if not (isinstance(approve, bool) or callable(approve)):
            raise InvalidArgument(f"approve is True, False or a function, not {approve!r:.80}")
        if not (isinstance(answers, Mapping) and isinstance(signals, Mapping)):
            raise InvalidArgument("answers and signals are dicts, by prompt and by name")
        self._approve = approve
        self._answers = answers
        self._signals = signals

    async def respond(self, runtime: Runtime, session_id: str) -> None:
        """Answer what a session and its sub-agents are waiting for. It is safe to repeat."""
        session = await runtime.sessions.get(session_id)
        for approval in await session.approvals():
            verdict = await value_of(self._approve, approval)
            with suppress(ApprovalNotFound):
                if isinstance(verdict, Mapping):
                    await session.approve(approval.call_id, arguments=verdict)
                elif verdict and (callable(self._approve) or not approval.repeat):
                    await session.approve(approval.call_id)
                else:
                    await session.deny(approval.call_id)
        for question in await session.questions():
            if keys := [key for key in self._answers if key in question.prompt]:
                answer = await value_of(self._answers[keys[0]], question)
                with suppress(QuestionNotFound):
                    await session.answer(question.id, answer)
        for row in await runtime.journal.entries(Query(root=session_id, limit=100_000)):
            for place, wait in row.waits.items():
                if wait.kind == "signal" and wait.name in self._signals:
                    sent = SignalReceived(wait.name, key=f"{row.running} {place}")
                    if not await runtime.journal.find(session_id, str(sent.index_key)):
                        value = await value_of(self._signals[wait.name], wait)
                        await session.signal(wait.name, value, sent.key)


async def value_of(given: Any, subject: object) -> Any:
    """`given`, or what it returns if it is a function, plain or async."""
    value = given(subject) if callable(given) else given
    return await value if inspect.isawaitable(value) else value

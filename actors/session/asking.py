"""The questions of a tool that is running, and that is not replayed as a durable tool is.

They are stored as the waits of a run that is named by the call, so they are listed, answered,
expired and withdrawn as a workflow's are. That run is never suspended, since the tool must stay in
memory. A crash ends the call as it ends any other. An idempotent tool is run again, and a question
that it repeats finds its stored answer, or is still open.
"""

import asyncio
import hashlib
from collections import Counter
from datetime import timedelta
from typing import Any

import msgspec
from msgspec.structs import asdict

from ..ports.tools import AskingContext, Context
from ..values.errors import QuestionNotFound
from ..values.events import StepFinished
from .job import Job
from .run_log import StoredLog


class CallQuestions:
    """Its job is the call's. The scheduler feeds `log`, which is made at the first question."""

    def __init__(self, job: Job) -> None:
        self.log: StoredLog | None = None
        self.waiting = 0
        """How many questions are open."""
        self._job = job
        self._closed = False
        self._counts: Counter[str] = Counter()
        self._news = asyncio.Event()

    def context(self, plain: Context[Any]) -> AskingContext[Any]:
        return AskingContext(**asdict(plain), ask=self._ask)

    def close(self) -> None:
        """The call is over. The rule that ends it withdraws its questions."""
        self._closed = True
        self._news.set()
        if self.log:
            self.log.closed, self.log = True, None

    async def _ask(self, prompt: str, schema: dict[str, Any], timeout: float | None) -> Any:
        limits = self._job.services.settings.limits
        prompt = limits.text(prompt, "a question", limits.metadata_bytes)
        schema = limits.json(schema, "a question's schema")
        until = None if timeout is None else timedelta(seconds=timeout)
        log = await self._load()
        key = self._key(log, prompt, schema)
        if key not in log.open and _record(log, key) is None:
            while log.open:  # from before a crash, and this attempt has gone another way
                log.withdraw(log.open.popitem()[0])
        log.open.pop(key, None)
        log.ask(key, "ask", prompt, schema, "chat", until, None)
        self.waiting += 1
        try:
            while (record := _record(log, key)) is None:
                self._require_open()
                self._news.clear()
                await self._news.wait()
        except asyncio.CancelledError:
            # If the call is being cut off, an idempotent tool may yet take the question up again.
            if not self._job.task.cancelling():
                log.withdraw(key)
            raise
        finally:
            self.waiting -= 1
        if record.error:
            raise TimeoutError("nobody answered in time")
        return record.value

    async def _load(self) -> StoredLog:
        self._require_open()
        if self.log is None:
            self.log = StoredLog(self._job, self._job.key, lambda text: None)
            self.log.on_record = self._news.set
        log = self.log
        await log.load()
        self._require_open()
        return log

    def _key(self, log: StoredLog, prompt: str, schema: dict[str, Any]) -> str:
        """A question is known by its content and its count among equal ones."""
        digest = hashlib.sha256(msgspec.json.encode((prompt, schema))).hexdigest()[:16]
        while True:
            self._counts[digest] += 1
            record = _record(log, key := f"ask:{digest}:{self._counts[digest]}")
            if not (record and record.error and record.error.kind == "withdrawn"):
                return key

    def _require_open(self) -> None:
        if self._closed:
            raise QuestionNotFound("the tool call is over, so it cannot wait for an answer")


def _record(log: StoredLog, key: str) -> StepFinished | None:
    return next((record for record in log.records if record.step.key == key), None)

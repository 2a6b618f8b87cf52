"""Counts the tool bodies and steps that really run, whatever the journal says of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

import msgspec

from greenroom.actors import events as ev
from greenroom.actors.ports.tools import Tool
from greenroom.actors.session.run_log import StoredLog
from greenroom.actors.tools.runner import Invoke, ToolRunner, ToolRunners
from greenroom.bus import Event


class Executions:
    """Of one run of a test, before and after its crash."""

    def __init__(self) -> None:
        _watch_steps()
        self.tools_running = 0
        self.run_again: set[str] = set()
        """The steps and idempotent tools that ran again because the crash hid their result."""
        self._repeats: list[str] = []
        self._arguments: dict[str | None, str] = {}
        self._called: set[str | None] = set()
        self._equal_calls: Counter[tuple[str, str]] = Counter()
        self._logs: dict[tuple[str | None, str, str], StoredLog] = {}
        self._stored: set[tuple[str, str]] = set()

    @property
    def running(self) -> bool:
        steps = (log.running for log in self._logs.values() if not log.closed)
        return bool(self.tools_running) or any(steps)

    def stored(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(data := event.data, ev.ToolStarted):
                arguments = msgspec.json.encode(data.arguments, order="sorted")
                self._arguments[data.call_id] = arguments.decode()
            elif isinstance(data, ev.StepFinished) and (
                log := self._logs.get((event.session_id, data.step.run, data.step.key))
            ):
                self._stored.add((log.id, data.step.key))

    def tool_begins(self, tool: Tool, call_id: str | None) -> None:
        if call_id not in self._called:
            self._called.add(call_id)
            if not tool.idempotent:
                self._equal_calls[tool.name, self._arguments.get(call_id, "")] += 1
        elif tool.idempotent:
            self.run_again.add(f"the idempotent tool {tool.name!r}")
        else:
            self._repeats.append(f"one call of the tool {tool.name!r} ran twice")

    def step_begins(self, log: StoredLog, key: str) -> None:
        place, name = (log._job.session_id, log._name, key), key.rsplit(":", 2)[0]
        if (log.id, key) in self._stored:
            self._repeats.append(f"the step {name!r} ran again though its result was stored")
        elif place in self._logs and self._logs[place].id == log.id:
            self.run_again.add(f"the step {name!r}")
        self._logs[place] = log

    def repeats(self, usual: "Executions") -> Iterator[str]:
        """What ran twice. Ids in arguments may differ between runs, so only counts are compared."""
        yield from self._repeats
        for (name, arguments), count in self._equal_calls.items():
            most = max((n for (of, _), n in usual._equal_calls.items() if of == name), default=1)
            if count > most:
                yield f"the tool {name!r} ran {count} times with the arguments {arguments:.200}"


class WatchedRunners(ToolRunners):
    executions: Executions

    async def get(self, tool: Tool) -> ToolRunner:
        runner = await super().get(tool)
        return _WatchedRunner(runner.cell, runner.slots, self.executions)


class _WatchedRunner(ToolRunner, frozen=True):
    executions: Executions

    async def call(self, invoke: Invoke) -> object:
        self.executions.tool_begins(invoke.tool, invoke.context.call_id)
        self.executions.tools_running += 1
        try:
            return await super().call(invoke)
        finally:
            self.executions.tools_running -= 1


@cache
def _watch_steps() -> None:
    """A step starts only with its log's leave. The logs of other runtimes behave as before."""
    begin = StoredLog.begin

    def watched(log: StoredLog, key: str) -> bool:
        may = begin(log, key)
        if may and isinstance(runners := log._job.services.tools, WatchedRunners):
            runners.executions.step_begins(log, key)
        return may

    StoredLog.begin = watched  # type: ignore[method-assign, assignment]

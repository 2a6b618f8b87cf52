"""Replays a framework's run, which is not as regular as a workflow's.

A framework uses threads and real I/O between its steps, and may resume from a checkpoint, past
steps that it will never take again. So a stored step that nothing claims holds nothing up. That is
safe because a call's key comes from a stored reply or from its place, never from its arguments.
"""

from collections.abc import Sequence

from greenroom.actors import RunLog
from greenroom.actors.events import StepFinished

from ..loops.replay import Replayer


class LenientReplayer(Replayer):
    def __init__(self, log: RunLog) -> None:
        super().__init__(log)
        self._unclaimed, self._undelivered, self._live = {}, 0, True
        self._unreached: set[str] | None = set(log.open)
        self._places: dict[str, int] = {}

    def news(self) -> Sequence[StepFinished]:
        """The records, once those that have just arrived are indexed."""
        records = self.log.records
        for place in range(self._next, len(records)):
            self._places[records[place].step.key] = place
            self._finished.add(records[place].step.key)
        self._next = len(records)
        return records

    def record(self, key: str) -> StepFinished | None:
        records = self.news()
        return records[self._places[key]] if key in self._places else None

    def knows(self, key: str) -> bool:
        """Whether this step has been taken before."""
        return self.record(key) is not None or key in self.log.open

    def _deliver_next(self) -> bool:
        """Of the records that the code is waiting for, give it the one that was stored first."""
        records = self.news()
        if self._unreached is not None:
            self._unreached -= self._waiting.keys()
            if not self._unreached:
                self._unreached = None
                self.log.caught_up()
        places = [self._places[key] for key in self._waiting if key in self._places]
        if not places:
            return False
        record = records[min(places)]
        future, read = self._waiting.pop(record.step.key)
        self._tasks.pop(record.step.key, None)
        if not future.done():
            try:
                future.set_result(read(record))
            except Exception as error:
                future.set_exception(error)
        self._go_on()
        return True

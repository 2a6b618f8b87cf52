"""The server's log: one form for every line on standard error."""

import logging
import sys

import structlog

from greenroom.actors import TurnResult
from greenroom.actors import events as ev
from greenroom.bus import GAP, Event, Log

log = Log("greenroom.server")


def configure_logging() -> None:
    """Lines are JSON, unless they go to a terminal. An earlier configuration stands."""
    if not structlog.is_configured():
        structlog.configure(
            processors=[
                structlog.contextvars.merge_contextvars,
                structlog.processors.add_log_level,
                structlog.processors.TimeStamper("iso"),
                structlog.dev.ConsoleRenderer()
                if sys.stderr.isatty()
                else structlog.processors.JSONRenderer(),
            ],
            wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
            logger_factory=structlog.WriteLoggerFactory(sys.stderr),
            cache_logger_on_first_use=True,
        )
        logging.basicConfig(handlers=[_Relay()], format="%(message)s")


class _Relay(logging.Handler):
    """Takes what asyncio, uvicorn and other libraries give to `logging`."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            level = min(record.levelno // 10 * 10, logging.CRITICAL)  # structlog knows no others
            log.log(level, self.format(record), logger=record.name)
        except Exception:
            self.handleError(record)


def log_ending(event: Event) -> None:
    data, ids = event.data, {"session_id": event.session_id, "turn_id": event.turn_id}
    if event.topic == TurnResult.topic:
        tokens = data.usage.total_tokens
        log.info(event.topic, **ids, status=data.status, reason=data.reason, tokens=tokens)
    elif event.topic == ev.ToolFinished.topic:
        log.info(event.topic, **ids, call_id=data.call_id, tool=data.name, outcome=data.outcome)
    elif event.topic == GAP:
        log.warning("log lines were lost", missed=data.missed)

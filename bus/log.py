"""Logging that configures nothing and carries no message content."""

import logging
import traceback
from typing import Any

_FIRST_FRAMES = 16
_LAST_FRAMES = 4


class Log:
    """A structlog logger that follows the application's configuration, if there is one.

    Unconfigured, structlog prints every level to standard output, which a library must not do.
    So until it is configured, lines go to the standard `logging` logger of the same name.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, level: str) -> Any:
        import structlog  # it would double the time of `import greenroom`

        if structlog.is_configured():
            return getattr(structlog.get_logger(self._name), level)
        fallback = structlog.wrap_logger(
            logging.getLogger(self._name),
            wrapper_class=structlog.stdlib.BoundLogger,
            processors=[
                structlog.stdlib.filter_by_level,
                structlog.processors.KeyValueRenderer(key_order=["event"]),
            ],
        )
        return getattr(fallback, level)


def failure_fields(error: BaseException) -> dict[str, str]:
    """Say what was raised and where. The exception's text stays out: it may quote a message.

    An exception that stands for one in another process gives its place as `remote_frames`.
    """
    where = vars(error).get("remote_frames") or " > ".join(_places(error))
    return {"error": type(error).__name__, "where": where}


def _places(error: BaseException) -> list[str]:
    """The last frames, and before them all that are not ours, since one is the user's own line."""
    frames = list(traceback.walk_tb(error.__traceback__))
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
        frames += traceback.walk_tb(error.__traceback__)
    places = [
        f"{frame.f_code.co_filename}:{line}"
        for depth, (frame, line) in enumerate(frames, -len(frames))
        if depth >= -_LAST_FRAMES
        or not str(frame.f_globals.get("__name__")).startswith("greenroom.")
    ]
    places = list(dict.fromkeys(places))  # recursion repeats them
    if len(places) > _FIRST_FRAMES + _LAST_FRAMES:
        places[_FIRST_FRAMES:-_LAST_FRAMES] = ["..."]
    return places

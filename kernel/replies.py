"""Where the answer to an ask goes."""

from typing import Any, Protocol


class Reply(Protocol):
    """The future that receives the answer to an ask."""

    def done(self) -> bool: ...
    def set_result(self, value: Any, /) -> None: ...
    def set_exception(self, error: BaseException, /) -> None: ...


def answer(reply: Reply | None, value: object = None, error: BaseException | None = None) -> None:
    """Set `reply` to `error` if given, or else to `value`. Does nothing if it is None or done."""
    if reply is None or reply.done():
        return
    if error is None:
        reply.set_result(value)
    else:
        reply.set_exception(error)

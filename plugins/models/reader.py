"""What the readers of all wire formats share: joining deltas, and bounding what a reply holds."""

from abc import ABC, abstractmethod

from greenroom.actors import ModelReply, ModelStream

from .calls import write_json
from .failures import Failure
from .framing import Framing

_PART_BYTES = 1024  # the memory that a call or a block takes, however little it holds


class Reader(ABC):
    """Reads the answer to one attempt. It does no I/O, and raises `Failure` or `ValueError`.

    A subclass keeps text as UTF-8 in a `bytearray`, since a list of small pieces takes many times
    their size, and adds all that it keeps to `_size`.
    """

    started = False
    """The server accepted the request, so deltas or usage may have been reported."""
    done = False
    """The server has said that nothing more will come."""

    def __init__(self, stream: ModelStream, framing: Framing, max_bytes: int) -> None:
        self._stream = stream
        self._framing = framing
        self._max_bytes = max_bytes
        self._size = 0
        self._unreported: list[str] = []
        self._kept_in = bytearray()  # where those pieces belong
        self._is_reasoning = False

    @property
    def under_way(self) -> bool:
        """Whether any of the answer has come."""
        return self._size > 0

    def feed(self, data: bytes) -> bool:
        """Read more of the body, or its end if `data` is empty. Say whether it held content.

        Text that arrives together is reported as one delta.
        """
        has_content = False
        try:
            for payload in self._framing.feed(data) if data else self._framing.end():
                if not self.done and self.take(payload):
                    has_content = True
        finally:
            self._report()
        if self._size + self._framing.pending > self._max_bytes:
            raise Failure(
                f"the reply has over {self._max_bytes:,} bytes, which is max_reply_bytes",
                transient=False,
            )
        return has_content

    @abstractmethod
    def take(self, payload: bytes) -> bool:
        """Read one payload, and say whether it was content rather than a ping."""

    @abstractmethod
    def reply(self) -> ModelReply:
        """The whole answer, once the body is over."""

    def _keep(self, piece: str, kept: bytearray) -> None:
        kept += (encoded := piece.encode())
        self._size += len(encoded)

    def _count_part(self, data: object) -> None:
        self._size += _PART_BYTES + len(write_json(data))

    def _add_text(self, piece: str, kept: bytearray, *, is_reasoning: bool = False) -> None:
        """Show a piece and keep it, by the time that `feed` returns."""
        if kept is not self._kept_in or is_reasoning is not self._is_reasoning:
            self._report()
            self._kept_in, self._is_reasoning = kept, is_reasoning
        self._unreported.append(piece)

    def _report(self) -> None:
        if delta := "".join(self._unreported):
            self._unreported.clear()
            self._keep(delta, self._kept_in)
            (self._stream.reasoning if self._is_reasoning else self._stream.text)(delta)

"""Reads many streams in batches, since waking for each chunk costs more than parsing it.

A socket is held by raising its low-water mark: the kernel then wakes the loop only for a large
backlog or a hang-up. One timer lowers every mark again. Pausing the transport would not do, since
asyncio goes on reading a paused TLS connection.
"""

import asyncio
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Elsewhere, lowering the mark may not wake the loop for bytes that have already arrived.
CAN_HOLD = sys.platform == "linux" and int(os.uname().release.partition(".")[0]) >= 5

_FEW_STREAMS = 3  # up to this many are read as each chunk arrives
_SECONDS_A_STREAM = 0.001
_BACKLOG_BYTES = 32 * 1024


class Pacer:
    """Paces the streams of one endpoint. The delay grows with their number, up to `max_delay`."""

    def __init__(self, max_delay: float) -> None:
        self._max_delay = max_delay if CAN_HOLD else 0
        self._streams = 0
        self._held: set[socket.socket] = set()

    @contextmanager
    def counting(self, connection: socket.socket | None) -> Iterator[None]:
        """Count one more stream. Its connection may serve another request afterwards."""
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1
            if connection in self._held:
                _wake_at(connection, 1)

    def hold(self, connection: socket.socket) -> None:
        """Under load, leave what comes next in the kernel until the next batch is due."""
        if self._streams <= _FEW_STREAMS or not self._max_delay:
            return
        if not self._held:
            delay = min(self._streams * _SECONDS_A_STREAM, self._max_delay)
            asyncio.get_running_loop().call_later(delay, self._release)
        self._held.add(connection)
        _wake_at(connection, _BACKLOG_BYTES)

    def _release(self) -> None:
        held, self._held = self._held, set()
        for connection in held:
            _wake_at(connection, 1)


def _wake_at(connection: socket.socket, size: int) -> None:
    try:  # noqa: SIM105, as `suppress` would cost more than the call
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
    except OSError:  # it has been closed
        pass

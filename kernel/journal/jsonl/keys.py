"""A server's signing keys, in a file of the store that only its owner can read."""

import asyncio
import os
import tempfile
from contextlib import suppress

from ...errors import JournalError
from .layout import Layout


class FolderKeys:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._path = f"{layout.state}/signing-keys"

    async def read(self) -> str:
        try:
            return (await asyncio.to_thread(self._layout.read, self._path) or b"").decode()
        except (OSError, UnicodeDecodeError) as error:
            raise JournalError(f"cannot read {self._path}: {error}") from None

    async def write(self, keys: str, *, replace: bool) -> None:
        try:
            await asyncio.to_thread(self._write, keys, replace)
        except OSError as error:
            raise JournalError(f"cannot write {self._path}: {error}") from None

    def _write(self, keys: str, replace: bool) -> None:
        number, draft = tempfile.mkstemp(dir=self._layout.state, prefix=".")  # its mode is 0600
        try:
            with open(number, "wb") as file:
                file.write(keys.encode())
                file.flush()
                os.fsync(number)
            if replace or not os.path.exists(self._path):
                os.replace(draft, self._path)
            self._layout.disk.sync([self._layout.state])
        finally:
            with suppress(FileNotFoundError):
                os.remove(draft)

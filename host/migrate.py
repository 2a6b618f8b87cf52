"""Copies a store from a folder to PostgreSQL, or back.

Records travel as the lines that they were stored as, so fields that this version does not know
travel too. The copy becomes a store only after it has been read back and found equal.
"""

import asyncio
import hashlib
import os
import shutil
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Literal, TypeVar

import msgspec
from msgspec import Raw, Struct

from greenroom.actors import SessionView
from greenroom.bus import InvalidArgument
from greenroom.bus.state import SubscriptionState, Verdicts
from greenroom.kernel import JournalError, SessionDamaged, StoreLocked
from greenroom.kernel.journal import DELETED, PARTITIONS, Codec, JsonlJournal, check
from greenroom.kernel.journal.jsonl import RealDisk, lines
from greenroom.kernel.journal.jsonl.files import STRETCH_BYTES, SessionFiles
from greenroom.kernel.journal.jsonl.layout import Layout
from greenroom.kernel.journal.jsonl.subscriptions import SubscriptionFiles
from greenroom.kernel.journal.record import seal, trim

if TYPE_CHECKING:
    from greenroom.plugins.postgres.transfer import Page, Transfer

__all__ = ["Migration", "Progress", "migrate"]

T = TypeVar("T")
_States = list[tuple[SubscriptionState, Verdicts]]
"""The held and parked events of each subscription."""

_PAGE_BYTES = 1 << 20
_fields = msgspec.json.Decoder(dict[str, Raw]).decode


class Progress(Struct, frozen=True):
    """`done` of `total` records, which are events and tombstones."""

    step: Literal["copy", "verify"]
    done: int
    total: int


class Migration(Struct, frozen=True):
    """What both stores now hold. `deleted` counts tombstones."""

    sessions: int
    events: int
    deleted: int
    subscriptions: int


async def migrate(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    progress: Callable[[Progress], object] | None = None,
) -> Migration:
    """Copy a store that is not in use to one that is empty, and verify the copy.

    One of the two is a folder and the other a postgresql:// URL. If it is cut off, run it again:
    the target then holds either nothing, or a whole copy, which is only verified.
    """
    source, target = os.fspath(source), os.fspath(target)
    folder, url = (target, source) if _is_url(source) else (source, target)
    if not _is_url(url) or "://" in folder or folder in ("", ":memory:"):
        raise InvalidArgument(
            "migrate copies between a folder and a postgresql:// URL; between two of a kind, "
            "copy the folder or use pg_dump"
        )
    from greenroom.plugins.postgres.transfer import transfer

    report = progress or (lambda _: None)
    async with AsyncExitStack() as held:
        if url is target:
            files = await held.enter_async_context(_taken(folder))
            tables = await held.enter_async_context(transfer(url, SessionView(), create=True))
            if await tables.is_empty():
                copied = _Tally("copy", await files.count(), report)
                await tables.fill(copied.passing(files.pages()), await files.places())
                for state, verdicts in await files.states():
                    await tables.subscriptions.save(state)
                    await tables.subscriptions.save_verdicts(state.name, verdicts)
                return await _verify(files, tables, report, copied)
            return await _verify(files, tables, report)
        tables = await held.enter_async_context(transfer(url, SessionView(), create=False))
        if os.path.exists(Layout(folder, RealDisk()).format):
            return await _verify(tables, await held.enter_async_context(_taken(folder)), report)
        draft = held.enter_context(_draft_of(folder))
        copied = _Tally("copy", await tables.count(), report)
        await _Folder(draft).fill(copied.passing(tables.pages()), await tables.places())
        await _Folder(draft).add_states(await _states(tables))
        async with _taken(draft) as files:
            return await _verify(tables, files, report, copied)


def _is_url(store: str) -> bool:
    return store.startswith(("postgresql://", "postgres://"))


async def _states(store: "_Folder | Transfer") -> _States:
    if isinstance(store, _Folder):
        return await store.states()
    tables = store.subscriptions
    return [(state, await tables.load_verdicts(state.name)) for state in await tables.states()]


class _Tally:
    """Sums up the lines that pass, whatever their order and positions."""

    def __init__(
        self, step: Literal["copy", "verify"], total: int, report: Callable[[Progress], object]
    ) -> None:
        self._step, self._total, self._report = step, total, report
        self.sessions = self.events = self.deleted = self.digest = 0

    async def passing(self, pages: AsyncIterable["Page"]) -> AsyncIterator["Page"]:
        async for page in pages:
            for _, line in page:
                record = Codec.parse(line)
                self.deleted += record.topic == DELETED
                self.events += record.topic != DELETED
                self.sessions += record.seq == 1
                self.digest += int.from_bytes(hashlib.sha256(_placed(line, 0)).digest())
            yield page
            done = self.events + self.deleted
            self._report(Progress(self._step, done, max(done, self._total)))


async def _verify(
    source: "_Folder | Transfer",
    target: "_Folder | Transfer",
    report: Callable[[Progress], object],
    copied: _Tally | None = None,
) -> Migration:
    async def tally(store: "_Folder | Transfer") -> _Tally:
        summed = _Tally("verify", await store.count(), report)
        async for _ in summed.passing(store.pages()):
            pass
        return summed

    async def unhandled(store: "_Folder | Transfer") -> dict[str, object]:
        return {s.name: ({*s.held}, {*s.parked}, verdicts) for s, verdicts in await _states(store)}

    wanted, found = copied or await tally(source), await tally(target)
    subscriptions = (await target.places()).keys()
    if (
        found.digest == wanted.digest
        and subscriptions == (await source.places()).keys()
        and await unhandled(source) == await unhandled(target)
    ):
        return Migration(found.sessions, found.events, found.deleted, len(subscriptions))
    if copied:
        raise JournalError(f"the copy of {source.label} differed from it, and was not kept")
    raise InvalidArgument(f"{target.label} is another store already; migrate to a new one")


def _placed(line: bytes, place: int) -> bytes:
    fields = _fields(line)
    del fields["crc"]
    fields["pos"] = Raw(b"%d" % place)
    return seal(msgspec.json.encode(fields))


class _Folder:
    """A JSONL store at rest, when its files are whole."""

    def __init__(self, path: str, events: int = 0) -> None:
        self._layout = Layout(path, RealDisk())
        self._events = events
        self.label = self._layout.root

    async def count(self) -> int:
        return self._events + await asyncio.to_thread(sum, (1 for _ in self._tombstones()))

    async def pages(self) -> AsyncIterator["Page"]:
        def next_page() -> "Page":
            page, size = [], 0
            for line in remaining:
                page.append((Codec.parse(line).position, line))
                if (size := size + len(line)) >= _PAGE_BYTES:
                    break
            return page

        remaining = self._all_lines()
        while page := await self._blocking(next_page):
            yield page

    def _all_lines(self) -> Iterator[bytes]:
        files = SessionFiles(self._layout, SessionView(), STRETCH_BYTES)
        for path in self._layout.session_files():
            if (owner := files.owner(path)) is not None:  # verifying finds where a torn end starts
                yield from self._lines(path, files.verify(files.blank(owner)).size)
        yield from self._tombstones()

    def _tombstones(self) -> Iterator[bytes]:
        for path in self._layout.files(self._layout.tombstones):
            yield from self._lines(path, os.path.getsize(path))

    def _lines(self, path: str, size: int) -> Iterator[bytes]:
        with closing(self._layout.disk.open(path)) as file:
            for _, line, _, _ in lines.numbered(file, size):
                yield trim(line) + b"\n"

    async def places(self) -> dict[str, int]:
        places = {}
        for path in self._layout.files(self._layout.cursors, ".json"):
            try:
                cursor = msgspec.json.decode(
                    trim(self._layout.read(path) or b""), type=dict[int, int]
                )
            except msgspec.DecodeError:
                raise JournalError(f"{path} is damaged; drop that subscription first") from None
            places[os.path.basename(path).removesuffix(".json")] = max(cursor.values(), default=0)
        return places

    async def fill(self, pages: AsyncIterable["Page"], places: Mapping[str, int]) -> None:
        layout = self._layout
        await self._blocking(layout.make_folders)
        async for page in pages:
            await self._blocking(partial(self._add, page))
        for key, place in places.items():
            cursor = msgspec.json.encode(dict.fromkeys(range(PARTITIONS), place))
            await self._blocking(partial(layout.write, f"{layout.cursors}/{key}.json", [cursor]))

    async def states(self) -> _States:
        files = SubscriptionFiles(self._layout)
        return await self._blocking(
            lambda: [(state, files.load_verdicts(state.name)) for state in files.states()]
        )

    async def add_states(self, states: _States) -> None:
        files = SubscriptionFiles(self._layout)
        for state, verdicts in states:
            await self._blocking(partial(files.save, state))
            await self._blocking(partial(files.save_verdicts, state.name, verdicts))

    def _add(self, page: "Page") -> None:
        def file_of(item: tuple[int, bytes]) -> str:
            if (record := Codec.parse(item[1])).topic == DELETED:
                return f"{self._layout.tombstones}/{page[-1][0]:016d}.jsonl"
            return self._layout.session(record.session_id)

        disk, written = self._layout.disk, []
        for path, items in groupby(page, file_of):
            end = stamp.size if (stamp := disk.stat(path)) else 0
            with closing(disk.open(path, write=True)) as file:
                file.write(end, b"".join(_placed(line, place) for place, line in items))
            written.append(path)
        disk.sync([*written, *{os.path.dirname(path) for path in written}])

    async def _blocking(self, work: Callable[[], T]) -> T:
        job = asyncio.ensure_future(asyncio.to_thread(work))
        try:
            return await asyncio.shield(job)
        except asyncio.CancelledError:
            await asyncio.wait([job])  # nothing may write to a draft that is being removed
            raise
        except OSError as error:
            raise JournalError(f"the store {self.label} failed: {error}") from error


@asynccontextmanager
async def _taken(path: str) -> AsyncIterator[_Folder]:
    """Hold a sound store's lock. A first opening brings the files up to the commit log."""
    if not os.path.isdir(Layout(path, RealDisk()).sessions):
        raise JournalError(f"there is no store at {os.path.abspath(path)}")
    journal = JsonlJournal(path, SessionView())
    await journal.open()
    await journal.close()
    await journal.open()
    try:
        found = await asyncio.to_thread(check, path, SessionView())
        for problem in found.problems:
            if problem.damage:
                raise SessionDamaged(f"{problem}; run `greenroom repair` before migrating")
        yield _Folder(path, found.records)
    finally:
        await journal.close()


@contextmanager
def _draft_of(folder: str) -> Iterator[str]:
    """A folder beside `folder`, which takes its place if the block ends without an error."""
    disk, folder = RealDisk(), os.path.realpath(folder)
    if os.path.exists(folder) and (not os.path.isdir(folder) or os.listdir(folder)):
        raise InvalidArgument(f"{folder} is not empty; migrate to a new folder")
    if os.path.ismount(folder):
        raise InvalidArgument(f"{folder} is a mount point; migrate to a new folder inside it")
    parent, name = os.path.split(folder)
    work = Layout(f"{parent}/.{name}.migrating", disk)
    draft = f"{work.root}/store"
    try:
        work.make_root()
        release = disk.lock(work.lock)
    except BlockingIOError:
        raise StoreLocked(f"another migration is writing {folder}") from None
    except OSError as error:
        raise JournalError(f"the store {folder} cannot be made: {error}") from error
    try:
        shutil.rmtree(draft, ignore_errors=True)
        disk.make_folder(draft)
        yield draft
        disk.rename(draft, folder)
        disk.sync([parent])
    except OSError as error:
        raise JournalError(f"the store {folder} cannot be made: {error}") from error
    finally:
        shutil.rmtree(work.root, ignore_errors=True)
        release()

"""The store on a real filesystem that is full, and with derived files that cannot be used."""

import asyncio
import os
import resource
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import pytest

from greenroom.kernel.errors import JournalError
from greenroom.kernel.journal import JsonlJournal, check, repair
from tests.kernel.journal.conformance import found, listed
from tests.kernel.journal.jsonl.stores import file_of, holders, spoil
from tests.kernel.journal.notes import VIEW, at, history, noted, write

# Each scenario runs in a mount namespace of its own, so nothing stays mounted.
ON_A_SMALL_DISK = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m x "$0" && exec "$@"']
NAMES = [f"s{n}" for n in range(20)]


@asynccontextmanager
async def opened(root, **options):
    journal = JsonlJournal(root, VIEW, **options)
    await journal.open()
    try:
        yield journal
    finally:
        await journal.close()


async def populate(root):
    async with opened(root) as journal:
        for name in NAMES:
            await write(journal, name, f"secret{name}x", "text " * 20_000)


def fill_up(root):
    with suppress(OSError), open(root.parent / "filler", "ab", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 16))
    assert shutil.disk_usage(root).free == 0


async def a_delete_frees_room(root):
    await populate(root)
    async with opened(root) as journal:
        for name in NAMES[:3]:
            fill_up(root)
            await journal.delete(name, at(1))
            assert holders(root, f"secret{name}x") == []
            assert shutil.disk_usage(root).free > 50_000
        await journal.append([noted("s9", 4)])


async def a_store_starts_and_deletes(root):
    await populate(root)
    fill_up(root)
    async with opened(root) as journal:
        assert await found(journal, "secrets1x") == ["s1"]
        await journal.delete("s1", at(1))
        assert holders(root, "secrets1x") == []
    assert (root / "index.sqlite").exists()


async def deletes_get_a_store_out_of_failing_checkpoints_after_a_restart(root):
    await populate(root)
    with pytest.raises(JournalError, match="No space left"):
        async with opened(root, checkpoint_seconds=3600) as journal:
            events = await write(journal, "big", "more " * 200_000)
            fill_up(root)
    fill_up(root)
    async with opened(root, lag_bytes=500_000) as journal:
        assert await history(journal, "big") == events
        with pytest.raises(JournalError, match="No space left"):
            await journal.append([noted("big", 3)])
        for name in NAMES[:-1]:
            with suppress(JournalError):  # the purge has to wait for room
                await journal.delete(name, at(1))
            assert await journal.entry(name) is None
        await journal.delete(NAMES[-1], at(1))
        assert holders(root, "secret") == []
        await journal.append([noted("big", 3)])
        assert await history(journal, "big") == [*events, noted("big", 3)]


async def a_store_starts_with_no_room_for_an_index(root):
    await populate(root)
    for name in ("index.sqlite", "reserve"):
        (root / name).unlink()
    fill_up(root)
    assert repair(root, VIEW).ok
    async with opened(root) as journal:
        assert len(await listed(journal)) == len(NAMES)
        assert await found(journal, "secrets1x") == ["s1"]


async def repair_mends_a_file(root):
    await populate(root)
    spoil(file_of(root, "s1"), 2)
    fill_up(root)
    assert [each.lost for each in repair(root, VIEW).repaired] == [1]


SCENARIOS = {
    each.__name__: each
    for each in (
        a_delete_frees_room,
        a_store_starts_and_deletes,
        deletes_get_a_store_out_of_failing_checkpoints_after_a_restart,
        a_store_starts_with_no_room_for_an_index,
        repair_mends_a_file,
    )
}


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_a_full_disk(tmp_path, scenario):
    mounted = [*ON_A_SMALL_DISK, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("this user cannot mount a small filesystem with `unshare -rm`")
    subprocess.run([*mounted, sys.executable, "-m", __name__, scenario, tmp_path], check=True)


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


async def works_with_its_index_in_memory(root):
    async with opened(root) as journal:
        for name in NAMES:
            await write(journal, name, os.urandom(8000).hex(" ", 4))
    (root / "index.sqlite").unlink()
    with files_limited_to(100_000):
        assert repair(root, VIEW).ok
        async with opened(root, checkpoint_bytes=1) as journal:
            assert not (root / "index.sqlite").exists()
            for n in range(20):
                await asyncio.gather(write(journal, f"new{n}", "parcel"), found(journal, "absent"))
            await journal.delete("new0", at(1))
            async with opened(root, read_only=True) as reader:
                assert await found(reader, "parcel", 99) == await found(journal, "parcel", 99)
    async with opened(root) as journal:
        assert len(await found(journal, "parcel", 99)) == 19
    assert check(root, VIEW).problems == []


@pytest.mark.slow
def test_a_store_whose_index_cannot_be_written_keeps_it_in_memory(tmp_path):
    """In a process of its own, since the limit would apply to the test runner's files too."""
    command = [sys.executable, "-m", __name__, works_with_its_index_in_memory.__name__, tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize(
    "name", ["index.sqlite", "index.sqlite-wal", "state/index.json", "reserve"]
)
@pytest.mark.parametrize("repaired", [False, True])
async def test_a_folder_in_place_of_a_derived_file_stops_nothing(root, name, repaired):
    async with opened(root) as journal:
        await write(journal, "a", "parcel")
    (root / name).unlink(missing_ok=True)
    (root / name / "inner").mkdir(parents=True)
    assert not repaired or repair(root, VIEW).ok
    async with opened(root) as journal:
        assert await found(journal, "parcel") == ["a"]
        await journal.delete("a", at(1))


if __name__ == "__main__":
    store = Path(sys.argv[2], "store")
    asyncio.run(globals()[sys.argv[1]](store))
    assert check(store, VIEW).ok

"""Opens a client for `--url`, or else a local runtime with only what the command needs.

Only `serve` resumes every session. Any other command wakes just the session that it names, since
its model, workspace and `--allow` were not meant for the rest.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Protocol, cast

import greenroom
from greenroom import Plugin, Runtime, Tenant
from greenroom.actors import Sessions
from greenroom.bus import Bus

from ..config.settings import Settings
from ..exits import CommandError
from . import loading

_NEVER_IDLE = 10 * 365 * 86400.0  # a passivated session would miss its timers


class Host(Protocol):
    """What a `Runtime` and a server's client have in common."""

    sessions: Sessions
    bus: Bus

    def tenant(self, name: str) -> Tenant: ...


Opening = AbstractAsyncContextManager[Host]


def reading(settings: Settings, *, with_agents: bool = False) -> Opening:
    """Open read-only, which works while another process writes."""
    if settings.url:
        return _connect(settings, settings.url)
    parts = loading.assemble(settings) if with_agents else {}
    return Runtime(settings.store, read_only=True, **parts)


def editing(settings: Settings, *, plugins: Sequence[Plugin] = (), create: bool = False) -> Opening:
    """Open for writing, with no agents, so that no turn can run."""
    if settings.url:
        return _connect(settings, settings.url)
    if not create:
        require_store(settings)
    runtime = Runtime(settings.store, plugins=plugins, workspace=settings.workspace, resume=False)
    return ignored_by_git(runtime)


def running(settings: Settings, *, incognito: bool = False) -> Opening:
    """Open with agents and plugins. Only the sessions that the command uses are resumed."""
    if settings.url:
        if others := settings.flags.keys() - {"url", "config", "json", "model", "small_model"}:
            flag = min(others).replace("_", "-")
            raise CommandError(f"--{flag} is for the server to set; it cannot go with --url")
        return _connect(settings, settings.url)
    # A store that exists is opened even so, because tools are kept out of the runtime's store.
    store = ":memory:" if incognito and settings.store_is_missing else settings.store
    parts = loading.assemble(settings)
    return ignored_by_git(Runtime(store, resume=False, idle_seconds=_NEVER_IDLE, **parts))


@asynccontextmanager
async def ignored_by_git(runtime: Runtime) -> AsyncIterator[Runtime]:
    """Run `runtime`, and give a default store a .gitignore so that `git add` skips it."""
    async with runtime:
        if (folder := runtime.store_path) and folder.name == Settings().store:
            with suppress(OSError), open(folder / ".gitignore", "x") as file:
                file.write("*\n")
        yield runtime


def require_store(settings: Settings) -> None:
    if not settings.url and settings.store_is_missing:
        raise CommandError(f"there is no store at {settings.store}; name one with --store")


def require_local(settings: Settings, command: str) -> None:
    if settings.url:
        raise CommandError(f"`{command}` works on a store, not through a server; give --store")


def _connect(settings: Settings, url: str) -> Opening:
    return cast(Opening, greenroom.connect(url, token=settings.token))

"""Reaches the sessions: through a server, or through a runtime that does as little as will do.

Only `serve` resumes every session. Any other command wakes just the session that it names, since
its model, workspace and allowances were not meant for the rest.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Protocol, cast

import greenroom
from greenroom import Plugin, Runtime
from greenroom.actors import Sessions
from greenroom.bus import Bus

from ..config.settings import Settings
from ..exits import Mistake
from . import loading

_NEVER_IDLE = 10 * 365 * 86400.0  # a session that slept would miss its timers


class Host(Protocol):
    """What a `Runtime` and a server's client have in common."""

    sessions: Sessions
    bus: Bus


Opening = AbstractAsyncContextManager[Host]


def reading(settings: Settings, *, with_agents: bool = False) -> Opening:
    """Works beside a writer."""
    if settings.url:
        return _connect(settings, settings.url)
    parts = loading.assemble(settings) if with_agents else {}
    return Runtime(settings.store, read_only=True, **parts)


def editing(settings: Settings, *, plugins: Sequence[Plugin] = (), create: bool = False) -> Opening:
    """Has no agents, so no turn can run."""
    if settings.url:
        return _connect(settings, settings.url)
    if not create:
        require_store(settings)
    runtime = Runtime(settings.store, plugins=plugins, workspace=settings.workspace, resume=False)
    return ignored_by_git(runtime)


def running(settings: Settings, *, incognito: bool = False) -> Opening:
    """Runs the turns of the sessions that it is asked about."""
    if settings.url:
        if others := settings.flags.keys() - {"url", "config", "json", "model", "small_model"}:
            flag = min(others).replace("_", "-")
            raise Mistake(f"--{flag} is for the server to set; it cannot go with --url")
        return _connect(settings, settings.url)
    # A store that exists is opened even so, because tools are kept out of the runtime's store.
    store = ":memory:" if incognito and settings.store_is_missing else settings.store
    parts = loading.assemble(settings)
    return ignored_by_git(Runtime(store, resume=False, idle_seconds=_NEVER_IDLE, **parts))


@asynccontextmanager
async def ignored_by_git(runtime: Runtime) -> AsyncIterator[Runtime]:
    """The default store lies among the user's files, where `git add` would publish it."""
    async with runtime:
        if (folder := runtime.store_path) and folder.name == Settings().store:
            with suppress(OSError), open(folder / ".gitignore", "x") as file:
                file.write("*\n")
        yield runtime


def require_store(settings: Settings) -> None:
    if not settings.url and settings.store_is_missing:
        raise Mistake(f"there is no store at {settings.store}; name one with --store")


def require_local(settings: Settings, command: str) -> None:
    if settings.url:
        raise Mistake(f"`{command}` works on a store, not through a server; give --store")


def _connect(settings: Settings, url: str) -> Opening:
    return cast(Opening, greenroom.connect(url, token=settings.token))

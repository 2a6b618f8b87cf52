"""Opens a client for `--url`, or else a local runtime with only what the command needs.

Only `serve` resumes every session. Any other command wakes just the session that it names, since
its model, workspace and `--allow` were not meant for the rest. If another process holds the store,
it is a guest of that one.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

import greenroom
from greenroom import Approval, Plugin, Question, Runtime, Session, StoreLocked, Tenant, Tool
from greenroom.actors import Sessions
from greenroom.bus import Bus
from greenroom.bus.tenancy import tenant_of
from greenroom.client.calls import Call, R

from ..config.settings import Settings
from ..exits import CommandError
from ..ui.display import Change
from . import loading, previews, profile
from .channel import HasDormantWork
from .guest import Guest, visiting
from .holder import Holder
from .replaying import GetProblem
from .standstill import Standstill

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


def amending(settings: Settings) -> Opening:
    """As `editing`, or through the store's holder. Call `require_no_waking` before a change."""
    if settings.url:
        return _connect(settings, settings.url)
    require_store(settings)
    runtime = Runtime(settings.store, workspace=settings.workspace, resume=False)
    return _unless_locked(runtime, partial(visiting, settings, runtime, profile.other_version))


async def require_no_waking(host: Host, session: Session, *, cancelling: bool = False) -> None:
    """A change wakes its session, whose turns must not then run with a holder's settings."""
    if isinstance(host, Guest) and await host.call(HasDormantWork(session.id, cancelling)):
        raise CommandError(
            f"session {(await session.info()).hash} has an unfinished turn or a timer, which this "
            "would start in the process that holds the store; end that process first"
        )


def running(settings: Settings, *, incognito: bool = False, turns: bool = True) -> Opening:
    """Open with agents and plugins. Only the sessions that the command uses are resumed.

    Without `turns`, a holder may have other tools. Call `require_no_waking` then.
    """
    if settings.url:
        if others := settings.flags.keys() - {"url", "config", "json", "model", "small_model"}:
            flag = min(others).replace("_", "-")
            what = "a second --model" if flag == "fallbacks" else f"--{flag}"
            raise CommandError(f"{what} is for the server to set; it cannot go with --url")
        return _connect(settings, settings.url)
    # A store that exists is opened even so, because tools are kept out of the runtime's store.
    store = ":memory:" if incognito and settings.store_is_missing else settings.store
    parts = loading.assemble(settings)
    parts.update(resume=False, idle_seconds=_NEVER_IDLE)
    if store == ":memory:":
        return Runtime(store, **parts)
    holder = Holder(settings)
    shared: dict[str, Any] = {**parts, "plugins": [holder, *parts["plugins"]]}
    runtime = Runtime(store, **shared)
    compare = partial(profile.differences, settings, holder.profile, turns=turns)
    apart = partial(_apart, parts, runtime.store_path)
    beside = partial(visiting, settings, runtime, compare)
    return _lingering(_unless_locked(runtime, apart if incognito else beside), holder)


@asynccontextmanager
async def _lingering(opening: Opening, holder: Holder) -> AsyncIterator[Host]:
    async with opening as host:
        try:
            yield host
        finally:
            if not cast(asyncio.Task[Any], asyncio.current_task()).cancelling():  # by a signal
                await holder.linger(partial(tool_cut_off, host))


@asynccontextmanager
async def _unless_locked(
    runtime: Runtime, otherwise: Callable[[], AbstractAsyncContextManager[object]]
) -> AsyncIterator[Host]:
    try:
        await runtime.journal.open()
        opening: AbstractAsyncContextManager[object] = ignored_by_git(runtime)
    except StoreLocked:
        opening = otherwise()
    async with opening as host:
        yield cast(Host, host)


def _apart(parts: dict[str, Any], store: Path | None) -> Runtime:
    """For an incognito session, which in another process's memory would end with that process."""
    runtime = Runtime(":memory:", **parts)
    runtime.store_path = store  # which the tools keep out of
    return runtime


def loaded(host: Host) -> Runtime | None:
    """The runtime that has this command's agents and plugins. A server's client has none."""
    found: object = host.runtime if isinstance(host, Guest) else host
    return found if isinstance(found, Runtime) else None


async def inquire(host: Host, call: Call[R]) -> R:
    """Make a call of the runtime that holds the store. It is not for a server's client."""
    return await (host.call(call) if isinstance(host, Guest) else call.run(cast(Runtime, host)))


async def problem_of(host: Host, session: Session) -> str | None:
    """Why a session's turn cannot go on here."""
    if loaded(host):
        return await inquire(host, GetProblem(session.id))
    return (await session.status()).problem


async def require_providers(host: Host, models: Iterable[str]) -> None:
    """Refuse models that the store's holder would reach at another address, or with another key."""
    if isinstance(host, Guest):
        await host.check(*models)


async def preview_for(
    host: Host, settings: Settings, request: Approval | Question
) -> Callable[[Approval], Change | None] | None:
    """What tells the effect of a call, if that is of a built-in file tool and its file is here."""
    runtime = loaded(host)
    if not (runtime and isinstance(request, Approval) and request.name in previews.TOOLS):
        return None
    tool = await _tool(host, runtime, request.session_id, request.name)
    is_ours = tool in runtime.plugins["files"] and not tenant_of(request.session_id)
    return partial(previews.change, settings) if is_ours else None


async def tool_cut_off(host: Host, question: Question) -> str | None:
    """The tool that asks, if its call ends with this command and will not be made again."""
    runtime = loaded(host)
    if not (runtime and runtime.ready):  # it runs in another process
        return None
    if (name := await Standstill(host.sessions).running_asker(question)) is None:
        return None
    tool = await _tool(host, runtime, question.session_id, name)
    return None if tool and tool.idempotent else name


async def _tool(host: Host, runtime: Runtime, session_id: str, name: str) -> Tool | None:
    info = await (await host.sessions.get(session_id)).info()
    agent = runtime._ports.agents.find(info.agent)
    return agent.tools().get(name) if agent else None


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

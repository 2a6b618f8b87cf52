"""Finds or makes the session of a command that runs turns, and checks that they can run here."""

from collections.abc import Mapping
from contextlib import aclosing, suppress
from typing import Any

from greenroom import (
    AgentNotFound,
    InvalidArgument,
    Runtime,
    Session,
    SessionExists,
    SessionInfo,
    SessionNotFound,
    Turn,
)
from greenroom.kernel import well_formed

from ..config.settings import Settings
from ..config.turn_flags import TurnFlags
from ..exits import CommandError
from ..ui.terminal import one_line
from . import hosts, loading
from .guest import Guest
from .hosts import Host

UNFINISHED = ("streaming", "tool_exec", "awaiting_approval")

_TITLE_LENGTH = 60


def open_host(settings: Settings, choices: TurnFlags) -> hosts.Opening:
    """Check the flags first, so that a command with a mistake creates no store."""
    if choices.last or choices.session is not None:
        hosts.require_store(settings)
    elif choices.id is None or settings.store_is_missing:
        require_model(settings)
    root = settings.working_folder
    for path in () if settings.url else choices.paths:
        if not (root / path).resolve().is_relative_to(root):
            raise CommandError(f"--path {path} is outside the workspace {root}; see --workspace")
    return hosts.running(settings, incognito=choices.incognito)


def require_model(settings: Settings, info: SessionInfo | None = None) -> None:
    if not (settings.url or settings.app or settings.model or (info and "large" in info.models)):
        raise CommandError(loading.NO_MODEL)


def require_agent(host: Host, name: str | None) -> None:
    if name is not None and (runtime := hosts.loaded(host)):
        names = [agent.name for agent in runtime.agents]
        if name not in names:
            raise AgentNotFound(f"the agent {name!r} is not among those here ({', '.join(names)})")


async def require_model_use(host: Host, session: Session) -> None:
    """Refuse to choose a model for an agent that asks none, as a workflow does."""
    name = (await session.info()).agent
    if runtime := hosts.loaded(host):  # asking for the status would resume its turn
        asks_none = any(agent.name == name and not agent.model for agent in runtime.agents)
    else:
        asks_none = (await session.status()).model is None
    if asks_none:
        raise CommandError(f"the agent {name!r} asks no model of ours, so takes no other")


async def existing(host: Host, choices: TurnFlags) -> Session | None:
    """The session that the flags name, not yet activated, or None if they ask for a new one."""
    if choices.last:
        if (session := await _last(host)) is None:
            raise CommandError("there is no session to continue; leave out --continue to start one")
        return session
    if choices.session is not None:
        try:
            return await host.sessions.find(choices.session)
        except SessionNotFound as error:
            raise CommandError(f"{error}; to make one under that id, use --id") from None
    with suppress(SessionNotFound):
        return None if choices.id is None else await host.sessions.get(choices.id)
    return None


async def _last(host: Host) -> Session | None:
    if not isinstance(host, Guest):
        return await host.sessions.last()
    stored = [info for info in await host.sessions.list() if not info.incognito]
    return await host.sessions.get(stored[0].id) if stored else None


async def create(host: Host, settings: Settings, choices: TurnFlags, opening: str) -> Session:
    """Create a session that stores its models and workspace. `opening` is the default title."""
    require_model(settings)
    title = "" if settings.auto_title else title_from(opening)
    try:
        session = await host.sessions.create(
            choices.id,
            agent=choices.agent,
            title=choices.title or title,
            metadata=_workspace_metadata(settings) | choices.metadata,
            incognito=choices.incognito,
        )
    except SessionExists:  # another command has just made it, or the last holder of the store has
        session = await host.sessions.get(choices.id or "")
        await wake(host, settings, session, choices)
        return session
    if models := _differing(_models(settings, defaults=True), {}):
        try:
            await require_model_use(host, session)
            await session.update(models=models)
        except Exception:
            await host.sessions.delete(session.id)
            raise
    return session


async def fork(
    session: Session, through: str | None = None, id: str | None = None, title: str | None = None
) -> Session:
    """Fork a session, and keep its models."""
    copy = await session.fork(through, id=id, title=title)
    if models := _differing((await session.info()).models, (await copy.info()).models):
        with suppress(InvalidArgument):  # their provider is not loaded here
            await copy.update(models=models)
    return copy


def title_from(opening: str) -> str:
    return one_line(well_formed(opening), _TITLE_LENGTH)


async def wake(
    host: Host, settings: Settings, session: Session, choices: TurnFlags | None = None
) -> tuple[Turn | None, int]:
    """Apply the flags and activate a session. Returns its unfinished turn and its last `seq`."""
    info = await session.info()
    if (
        choices
        and choices.agent not in (None, info.agent)
        and not await _began_with(session, choices.agent)
    ):
        raise CommandError(
            f"session {info.hash} belongs to the agent {info.agent!r}; leave out --agent"
        )
    if runtime := hosts.loaded(host):
        await _require_resumable(host, runtime, settings, session, info)
    require_model(settings, info)
    # Where a session has no model, a holder would fill in its own default and not ours.
    defaults = _models(settings, defaults=isinstance(host, Guest))
    models = defaults | info.models | _models(settings, defaults=False)
    await hosts.require_providers(host, filter(None, models.values()))
    metadata = _workspace_metadata(settings) | (choices.metadata if choices else {})
    changes: dict[str, Any] = {
        "title": choices.title if choices else None,
        "models": _differing(models, info.models),
        "metadata": _differing(metadata, info.metadata),
    }
    if changes["models"]:
        await require_model_use(host, session)
    if any(changes.values()):  # before anything else wakes it, so that a resumed turn obeys them
        await session.update(**changes)
    status = await session.status()
    if status.turn_id and (problem := await hosts.problem_of(host, session)):
        hint = "" if settings.url else "; give the --app or --config that it began with"
        raise CommandError(f"session {info.hash} cannot go on: {problem}{hint}")
    return await session.turn(status.turn_id) if status.turn_id else None, info.seq


async def _began_with(session: Session, agent: str | None) -> bool:
    """A script that repeats its `--agent` must go on working after a handoff."""
    async with aclosing(session.events()) as events:
        return bool((await anext(events)).data.agent == agent)


async def _require_resumable(
    host: Host, runtime: Runtime, settings: Settings, session: Session, info: SessionInfo
) -> None:
    """Raise if a turn would resume in another workspace, or awaits a tool that is not loaded."""
    require_agent(host, info.agent)
    began_in = info.metadata.get("workspace", str(runtime.workspace))
    if (
        info.state in UNFINISHED
        and began_in != str(runtime.workspace)
        and settings.workspace is None
    ):
        raise CommandError(
            f"session {info.hash} has a turn that began in {began_in}; "
            "say with --workspace where it is to go on"
        )
    if not settings.app:
        tools = await hosts.inquire(host, loading.GetTools())
        for approval in await session.approvals():
            if approval.name not in tools:
                raise CommandError(
                    f"session {info.hash} waits to call {approval.name}, which is no tool here; "
                    "give the --app, --mcp or --config that it began with"
                )


def _workspace_metadata(settings: Settings) -> dict[str, Any]:
    return {} if settings.url else {"workspace": str(settings.working_folder)}


def _models(settings: Settings, *, defaults: bool) -> dict[str, Any]:
    """The models for a session to keep: those of flags, and with `defaults` those of elsewhere.

    A fallback is the agent's, so the session's own model is cleared to let it count.
    """
    chosen = settings.flags
    if defaults and not (settings.url or settings.app):
        chosen = {"model": settings.model, "small_model": settings.small_model}
    roles = {"large": chosen.get("model"), "small": chosen.get("small_model")}
    cleared = {"large": None} if settings.fallbacks else {}
    return {role: model for role, model in roles.items() if model} | cleared


def _differing(wanted: Mapping[str, Any], present: Mapping[str, Any]) -> dict[str, Any] | None:
    return {key: value for key, value in wanted.items() if present.get(key) != value} or None

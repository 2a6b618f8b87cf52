"""Makes the agents and plugins that the settings call for."""

import importlib
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from greenroom import (
    Agent,
    Model,
    ModelError,
    Plugin,
    PluginError,
    Runtime,
    Tool,
    Toolset,
    ask_user,
)
from greenroom.actors import ModelReply, ModelRequest, ModelStream
from greenroom.client.calls import Call, Route
from greenroom.plugins.frameworks import framework_of, hosted
from greenroom.plugins.models import Anthropic, Ollama, OpenAI

from ..config.settings import AGENT_SETTINGS, Settings
from ..exits import CommandError
from . import agents_md

NO_MODEL = (
    "no model is chosen; give --model, set GREENROOM_MODEL, or put model in greenroom.toml: "
    "openai:NAME, anthropic:NAME, ollama:NAME, or offline to try it out"
)

_INSTRUCTIONS = (
    "You are an assistant at a command line. Your tools work in the user's workspace folder, and "
    "paths are relative to it. Use them when they help, and keep your answers short."
)
PROVIDERS: dict[str, Callable[..., Plugin]] = {
    "openai": OpenAI,
    "anthropic": Anthropic,
    "ollama": Ollama,
}
_BUILT_IN = ("files", "shell", "todos", "memory", "skills", "ask_user")
_ALLOWABLE = ("all", "files", "write_file", "edit_file", "shell", "mcp")


class _NoModel(Model):
    """The default agent's model when none is set. Sessions that remember their own still run."""

    name = ""

    async def generate(self, request: ModelRequest, stream: ModelStream) -> ModelReply:
        raise ModelError(NO_MODEL)


class _AskUser(Plugin):
    """Off unless enabled, since a question stops a script that expects an answer."""

    name = "ask_user"

    def provides(self) -> Iterable[object]:
        return [ask_user]


def assemble(settings: Settings) -> dict[str, Any]:
    """Keyword arguments for a `Runtime`."""
    if not settings.working_folder.is_dir():
        raise CommandError(f"the workspace {settings.workspace} is not a folder")
    if settings.in_folder and settings.working_folder.is_relative_to(
        Path(settings.store).resolve()
    ):
        raise CommandError(
            f"the store {settings.store} would hold the workspace; "
            "give it a folder of its own, such as .greenroom"
        )
    return {
        # The plugins come first: loading an app puts its folder on the import path.
        "plugins": [*_built_in(settings), *providers(settings), *enabled(settings)],
        "agents": _agents(settings),
        "prices": settings.prices,
        "reveal_errors": settings.reveal_errors,
        "workspace": settings.working_folder,
    }


def tools(provided: Iterable[object]) -> list[Tool]:
    found: list[Tool] = []
    for thing in provided:
        if isinstance(thing, Toolset):
            found += thing.tools()
        elif isinstance(thing, Tool):
            found.append(thing)
    return found


class GetTools(Call[list[str]], frozen=True):
    """The names of the plugins' tools. Only a runtime that has started knows an MCP server's."""

    route = Route("GET", "", 200, list[str], repeatable=True)

    async def run(self, runtime: Runtime) -> list[str]:
        return [tool.name for each in runtime.plugins.values() for tool in tools(each)]


# Plugins


def installed() -> dict[str, EntryPoint]:
    """The plugin entry points of installed packages, by name. None is imported."""
    return {point.name: point for point in entry_points(group="greenroom.plugins")}


def enabled(settings: Settings) -> list[Plugin]:
    """The installed plugins that greenroom.toml names."""
    wanted = {name: options for name, options in settings.plugins.items() if name not in _BUILT_IN}
    offered = installed() if wanted else {}
    plugins = []
    for name, options in wanted.items():
        if name not in offered:
            known = ", ".join(sorted({*offered, *_BUILT_IN}))
            raise PluginError(f"plugin {name!r} is not installed; there are: {known}")
        plugins.append(_make(f"plugin {name!r}", offered[name], options))
    return plugins


def providers(settings: Settings) -> list[Plugin]:
    made = []
    for name, table in settings.providers.items():
        options = {**table, "name": name}
        kind = options.pop("kind", name if name in PROVIDERS else "openai")
        if str(kind) not in PROVIDERS:
            raise CommandError(
                f"provider {name!r}: kind is one of {', '.join(PROVIDERS)}, not {kind!r}"
            )
        if name not in PROVIDERS and "base_url" not in options:
            raise CommandError(f"provider {name!r} needs a base_url")
        made.append(_make(f"provider {name!r}", PROVIDERS[kind], options))
    return made


def _built_in(settings: Settings) -> list[Plugin]:
    from greenroom.plugins.skills import Skills
    from greenroom.plugins.tools import Files, Memory, Shell, Todos

    allow = allowed(settings)
    recipes: dict[str, tuple[Callable[..., Plugin], dict[str, Any]]] = {
        "files": (Files, {"allow": allow}),
        "shell": (Shell, {"allow": allow, "sandbox": settings.sandbox}),
        "todos": (Todos, {}),
        "memory": (Memory, {}),
        "skills": (Skills, {"folders": settings.skills}),
    }
    if _AskUser.name in settings.plugins:
        recipes[_AskUser.name] = (_AskUser, {})
    plugins = []
    for name, (factory, fixed) in recipes.items():
        options = settings.plugins.get(name, {})
        if doubled := options.keys() & fixed.keys():
            key = min(doubled).replace("folders", "skills")
            raise CommandError(
                f"plugin {name!r}: set {key} at the top of the file, not in its table"
            )
        plugins.append(_make(f"plugin {name!r}", factory, options | fixed))
    if settings.mcp:
        from greenroom.plugins.mcp import Mcp

        plugins.append(Mcp.from_file(*settings.mcp, allow=["*"] if "mcp" in allow else allow))
    return plugins


def allowed(settings: Settings) -> list[str]:
    names = [name.strip() for each in settings.allow for name in each.split(",") if name.strip()]
    for name in names:
        if name not in (*_ALLOWABLE, "*") and "__" not in name:
            raise CommandError(
                f"cannot allow {name!r}; write {', '.join(_ALLOWABLE)}, or an MCP SERVER__TOOL"
            )
    return ["*" if name == "all" else name for name in names]


def _make(
    what: str, factory: EntryPoint | Callable[..., object], options: Mapping[str, Any]
) -> Plugin:
    try:
        plugin = (factory.load() if isinstance(factory, EntryPoint) else factory)(**options)
    except (Exception, SystemExit) as error:
        raise PluginError(f"{what} failed to load: {type(error).__name__}: {error}") from error
    if not isinstance(plugin, Plugin):
        raise PluginError(f"{what} must make a Plugin, and made a {type(plugin).__name__}")
    return plugin


# Agents


def _agents(settings: Settings) -> list[Agent]:
    if settings.app:
        first, *others = _load_app(settings.app, Path(settings.app_folder))
    else:
        first, others = Agent(model=_NoModel(), instructions=_INSTRUCTIONS, tools=["*"]), []
    changes = {key: value for key in AGENT_SETTINGS if (value := getattr(settings, key))}
    if not first.model:  # a workflow or a hosted agent, which defaults from files leave alone
        if given := changes.keys() & settings.flags.keys():
            flag = min(given).replace("_", "-")
            raise CommandError(
                f"the agent {first.name!r} asks no model of ours, so takes no --{flag}"
            )
        changes = {}
    if settings.fallbacks:
        changes["model"] = settings.models
    if settings.app and settings.flags.get("agents_md"):
        raise CommandError(
            "--agents-md is for the default agent; an --app has its own instructions"
        )
    if settings.agents_md and not settings.app:
        base = settings.instructions or _INSTRUCTIONS
        changes["instructions"] = agents_md.Instructions(base, settings)
    return [replace(first, **changes) if changes else first, *others]


def _load_app(name: str, folder: Path) -> list[Agent]:
    module, _, attribute = name.rpartition(":")
    if not (module and attribute.isidentifier()):
        raise CommandError(f"--app is MODULE:ATTR, such as support:agent, not {name!r}")
    if module.endswith(".py"):
        path = folder / os.path.expanduser(module)
        if not path.is_file():
            raise CommandError(f"--app {name}: there is no file {path}")
        folder, module = path.parent, path.stem
    sys.path.insert(0, str(folder))
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.name == "<module>"]
        place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        raise CommandError(f"--app {name}: {type(error).__name__}: {error}{place}") from error
    finally:
        # A model may write in that folder, so its files must not shadow libraries loaded later.
        with suppress(ValueError):
            sys.path.remove(str(folder))
        sys.path.append(str(folder))
    given = found if isinstance(found, (list, tuple)) else [found]
    agents: list[Any] = [hosted(each) if framework_of(each) else each for each in given]
    if not (agents and all(isinstance(agent, Agent) for agent in agents)):
        raise CommandError(
            f"--app {name} must be an Agent or a list of them, not {found!r:.80}; an agent of "
            "Pydantic AI or the OpenAI Agents SDK, or a compiled LangGraph graph, will do too"
        )
    return agents

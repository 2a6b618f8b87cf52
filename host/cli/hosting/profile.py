"""What two commands must agree on, for one to run its turns in the other's process."""

import json
import os
import re
import secrets
import sys
from collections.abc import Collection
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from urllib.request import getproxies

import msgspec
from msgspec import Struct

from ..config.settings import Settings
from . import loading

_VERSION = "the version of greenroom"
_PROVIDER_VARIABLE = re.compile(
    r"(\w+)_(?:API_KEY|AUTH_TOKEN|BASE_URL|HOST|CONTEXT_LENGTH|WIRE_API)"
)
_VARIABLE_IN_MCP = re.compile(r"\$\{(?:env:)?([^{}:]+)")
_QUOTED_WORD = re.compile(r"""["'](\w\w+)(?=["'])""")
_ONLY_FOR_TURNS = (
    *("--workspace", "--allow", "--sandbox", "--skills", "--mcp"),
    *("--instructions", "--agents-md", "--auto-title", "--reveal-errors"),
)


class Value(Struct, frozen=True):
    digest: str
    shown: str = ""
    """Empty for one that is long, or may hold a secret."""


Profile = dict[str, Value]
"""By the name of the flag, table or variable that sets each."""


def of(settings: Settings) -> Profile:
    """The profile of settings that have been assembled, and so have had their app imported."""
    code = _code_of(settings.app) if settings.app else {}
    shown = {
        _VERSION: version("greenroom"),
        "the app's current folder": settings.app and os.getcwd(),
        "--workspace": str(settings.working_folder),
        "--allow": _allowances(settings),
        "--sandbox": settings.sandbox,
        "--skills": [os.path.realpath(folder) for folder in settings.skills],
        "--model": settings.models,
        "--small-model": settings.small_model,
        "--auto-title": settings.auto_title,
        "--agents-md": settings.agents_md and not settings.app,
        "--reveal-errors": settings.reveal_errors,
    }
    hidden = {
        "--instructions": settings.instructions,
        "--mcp": [_servers(file) for file in settings.mcp],
        "[plugins]": settings.plugins,
        "[providers]": settings.providers,
        "[prices]": settings.prices,
        "the proxy variables": getproxies(),
    }
    quoted = {word for text in code.values() for word in _QUOTED_WORD.findall(text)}
    known = {_prefix(name) for name in (*loading.PROVIDERS, *settings.providers)}
    for name, value in os.environ.items():
        found = _PROVIDER_VARIABLE.fullmatch(name)
        if name in quoted or (value and found and found[1] in known):
            hidden[name] = value
    return (
        {"--app": _app(settings.app, code)}
        | {name: Value(_digest(value), _words(value)) for name, value in shown.items()}
        | {name: Value(_digest(value)) for name, value in hidden.items()}
    )


def differences(
    settings: Settings, ours: Profile, theirs: Profile, models: Collection[str], *, turns: bool
) -> list[str]:
    """Name what would be otherwise for us over there. `models` are those that we use.

    Without `turns`, the command only asks a model for a summary.
    """
    ignored = _stored_with_the_session(settings).union(() if turns else _ONLY_FOR_TURNS)
    providers = {_prefix(model.partition(":")[0]) for model in models}
    found = []
    for name in ours | theirs:
        here, there = ours.get(name, Value("")), theirs.get(name, Value(""))
        variable = _PROVIDER_VARIABLE.fullmatch(name)
        is_unused = variable and not (settings.app or variable[1] in providers)
        if here.digest == there.digest or name in ignored or is_unused:
            continue
        if here.shown != there.shown:
            name += f" ({there.shown} there, {here.shown} here)"
        elif name == "--app":
            name += " (its code is not the same)"
        found.append(name)
    return found


def other_version(theirs: Profile, models: Collection[str]) -> list[str]:
    """The one difference that counts for a command that asks no model and runs no tool."""
    return [] if theirs[_VERSION].shown == version("greenroom") else [_VERSION]


def _stored_with_the_session(settings: Settings) -> set[str]:
    """A session keeps one model of each size, and those win over the agent's."""
    if settings.auto_title:  # a session of its own makes the title
        return set()
    chosen = {
        "--model": not settings.fallbacks and (not settings.app or "model" in settings.flags),
        "--small-model": "small_model" in settings.flags
        or (settings.small_model and not settings.app),
    }
    return {name for name, is_stored in chosen.items() if is_stored}


def _app(name: str | None, code: dict[str, str]) -> Value:
    shown = f"{_module_of(name)}:{name.rpartition(':')[2]}" if name else "none"
    return Value(_digest([shown, code]), shown)


def _module_of(app: str) -> str:
    module = app.rpartition(":")[0]
    return Path(module).stem if module.endswith(".py") else module


def _code_of(app: str) -> dict[str, str]:
    """By file: the app's package, and what has been imported from beside it but is no library."""
    package = _module_of(app).partition(".")[0]
    top = sys.modules[package]
    folder = Path(next(iter(getattr(top, "__path__", ())), top.__file__ or "")).resolve().parent
    others = {"greenroom", "__main__", "__mp_main__", *sys.stdlib_module_names}
    code = {}
    for name, module in list(sys.modules.items()):
        if not (file := getattr(module, "__dict__", {}).get("__file__")):
            continue
        owner, path = name.partition(".")[0], Path(file)
        is_library = owner in others or {"site-packages", "dist-packages"}.intersection(path.parts)
        if owner == package or (not is_library and path.parent.resolve().is_relative_to(folder)):
            code[str(path.resolve())] = _contents(file) if path.is_file() else ""
    return code


def _servers(file: str) -> object:
    """The text of an mcp.json, with the variables that it names."""
    text = _contents(file)
    return text, [os.environ.get(name) for name in _VARIABLE_IN_MCP.findall(text)]


def _allowances(settings: Settings) -> list[str]:
    names = set(loading.allowed(settings))
    if "files" in names:
        names = names - {"files"} | {"edit_file", "write_file"}
    return ["all"] if "*" in names else sorted(names)


def _contents(file: str) -> str:
    """A pipe cannot be read again, so it counts as unlike any other."""
    if not (path := Path(os.path.expanduser(file))).is_file():
        return secrets.token_hex()
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), "backslashreplace")


def _prefix(provider: str) -> str:
    return re.sub(r"\W", "_", provider).upper()


def _digest(value: object) -> str:
    return sha256(ascii(msgspec.to_builtins(value, order="sorted")).encode()).hexdigest()


def _words(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return (",".join(value) if isinstance(value, list) else str(value or "")) or "none"

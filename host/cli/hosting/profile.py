"""What two commands must agree on, for one to run its turns in the other's process."""

import os
import re
import secrets
import sys
from collections.abc import Collection
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

import msgspec
from msgspec import Struct

from ..config.settings import Settings
from . import loading

_PROVIDER_VARIABLE = re.compile(r"(\w+)_(?:API_KEY|AUTH_TOKEN|BASE_URL|HOST|CONTEXT_LENGTH)")


class Value(Struct, frozen=True):
    digest: str
    shown: str = ""
    """Empty for one that is long, or may hold a secret."""


Profile = dict[str, Value]
"""By the name of the flag, table or variable that sets each."""


def of(settings: Settings) -> Profile:
    """The profile of settings that have been assembled, and so have had their app imported."""
    shown = {
        "the version of greenroom": version("greenroom"),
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
        "--mcp": [os.path.expandvars(_contents(file)) for file in settings.mcp],
        "[plugins]": settings.plugins,
        "[providers]": settings.providers,
        "[prices]": settings.prices,
    }
    known = {_prefix(name) for name in (*loading.PROVIDERS, *settings.providers)}
    for name, value in os.environ.items():
        if value and (found := _PROVIDER_VARIABLE.fullmatch(name)) and found[1] in known:
            hidden[name] = value
    return (
        {"--app": _app(settings.app)}
        | {name: Value(_digest(value), _words(value)) for name, value in shown.items()}
        | {name: Value(_digest(value)) for name, value in hidden.items()}
    )


def differences(
    settings: Settings, ours: Profile, theirs: Profile, models: Collection[str]
) -> list[str]:
    """Name what would be otherwise for our turns over there. `models` are those that we use."""
    stored = _stored_with_the_session(settings)
    providers = {_prefix(model.partition(":")[0]) for model in models}
    found = []
    for name in ours | theirs:
        here, there = ours.get(name, Value("")), theirs.get(name, Value(""))
        variable = _PROVIDER_VARIABLE.fullmatch(name)
        is_unused = variable and not (settings.app or variable[1] in providers)
        if here.digest == there.digest or name in stored or is_unused:
            continue
        if here.shown != there.shown:
            name += f" ({there.shown} there, {here.shown} here)"
        elif name == "--app":
            name += " (its code is not the same)"
        found.append(name)
    return found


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


def _app(name: str | None) -> Value:
    if not name:
        return Value(_digest(None), "none")
    module, _, attribute = name.rpartition(":")
    module = Path(module).stem if module.endswith(".py") else module
    file = os.path.realpath(getattr(sys.modules[module], "__file__", None) or module)
    code = _contents(file) if os.path.isfile(file) else ""
    return Value(_digest([file, attribute, code]), f"{module}:{attribute}")


def _allowances(settings: Settings) -> list[str]:
    names = set(loading.allowed(settings))
    if "files" in names:
        names = names - {"files"} | {"edit_file", "write_file"}
    return ["all"] if "*" in names else sorted(names)


def _contents(file: str) -> str:
    """A pipe cannot be read again, so it counts as unlike any other."""
    if not (path := Path(os.path.expanduser(file))).is_file():
        return secrets.token_hex()
    return path.read_bytes().decode(errors="backslashreplace")


def _prefix(provider: str) -> str:
    return re.sub(r"\W", "_", provider).upper()


def _digest(value: object) -> str:
    return sha256(ascii(msgspec.to_builtins(value, order="sorted")).encode()).hexdigest()


def _words(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return (",".join(value) if isinstance(value, list) else str(value or "")) or "none"

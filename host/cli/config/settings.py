"""Merges a command's settings from flags, `GREENROOM_*` variables and greenroom.toml."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from greenroom import Price

from ..exits import CommandError
from . import config_file

AGENT_SETTINGS = ("model", "small_model", "instructions", "auto_title")
"""They override an app's agent only from a source of at least the precedence of `app`."""

_LISTS = {
    "allow": ",",
    "allow_hosts": ",",
    "allow_origins": ",",
    "signing_keys": ",",
    "webhook_topics": ",",
    "mcp": os.pathsep,
    "skills": os.pathsep,
}
_TABLES = ("plugins", "providers", "prices")
_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


class FileSettings(Struct, frozen=True, kw_only=True):
    """The keys of greenroom.toml. docs/cli.md describes them."""

    store: str = ".greenroom"
    url: str | None = None
    token: str | None = None
    model: str | None = None
    small_model: str | None = None
    instructions: str | None = None
    auto_title: bool = False
    agents_md: bool = True
    workspace: str | None = None
    app: str | None = None
    allow: tuple[str, ...] = ()
    sandbox: bool = True
    reveal_errors: bool = True
    mcp: tuple[str, ...] = ()
    skills: tuple[str, ...] = ()
    host: str = "127.0.0.1"
    port: int = 8321
    allow_hosts: tuple[str, ...] = ()
    allow_origins: tuple[str, ...] = ()
    signing_keys: tuple[str, ...] = ()
    webhook: str | None = None
    webhook_secret: str | None = None
    webhook_topics: tuple[str, ...] = ()
    webhook_concurrency: int | None = None
    webhook_max_attempts: int | None = None
    trace: bool = False
    trace_content: bool = False
    archive_after: str | None = None
    delete_after: str | None = None
    plugins: dict[str, dict[str, Any]] = {}
    providers: dict[str, dict[str, Any]] = {}
    prices: dict[str, Price] = {}


class Settings(FileSettings, frozen=True, kw_only=True):
    json: bool = False
    flags: dict[str, Any] = {}
    """What was given on the command line."""
    fallbacks: tuple[str, ...] = ()
    """The models that are asked if `model` fails: those of a repeated `--model`."""
    app_folder: str = "."
    """Where the module of `app` is looked for first."""

    @property
    def models(self) -> list[str]:
        return [self.model, *self.fallbacks] if self.model else []

    @property
    def in_folder(self) -> bool:
        return self.store != ":memory:" and "://" not in self.store

    @property
    def store_is_missing(self) -> bool:
        return self.in_folder and not os.path.lexists(self.store)

    @property
    def working_folder(self) -> Path:
        return Path(self.workspace or ".").resolve()


def resolve(flags: Mapping[str, Any]) -> Settings:
    """Flags override variables, which override the file. Raises `CommandError` for a bad value."""
    if "store" in flags and "url" in flags:
        raise CommandError("give --store or --url, not both")
    if isinstance(models := flags.get("model"), tuple):
        first, *others = dict.fromkeys(models)
        flags = {**flags, "model": first, **({"fallbacks": tuple(others)} if others else {})}
    named = flags.get("config") or os.environ.get("GREENROOM_CONFIG")
    path = Path(os.path.expanduser(named or config_file.NAME))
    written = config_file.read(path, FileSettings, trusted=bool(named))
    chosen: dict[str, Any] = {}
    for layer in (written, _variables(), flags):
        if "store" in layer:
            chosen.pop("url", None)  # both say where the sessions are
        if "app" in layer:
            chosen = {key: value for key, value in chosen.items() if key not in AGENT_SETTINGS}
            chosen["app_folder"] = os.path.abspath(path.parent if layer is written else ".")
        chosen |= layer
    chosen.pop("config", None)
    for key in ("store", "workspace"):
        if key in chosen:
            chosen[key] = os.path.expanduser(chosen[key])
    return Settings(**chosen, flags=dict(flags))


def _variables() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for field in msgspec.structs.fields(FileSettings):
        key, name = field.name, f"GREENROOM_{field.name.upper()}"
        if key in _TABLES or not (text := os.environ.get(name, "").strip()):
            continue
        if key in _LISTS:
            found[key] = tuple(filter(None, map(str.strip, text.split(_LISTS[key]))))
            continue
        try:
            value = _BOOLEANS.get(text.lower(), text) if field.type is bool else text
            found[key] = msgspec.convert(value, field.type, strict=False)
        except msgspec.ValidationError:
            wanted = "true or false" if field.type is bool else "a whole number"
            raise CommandError(f"{name} must be {wanted}, not {text!r}") from None
    return found

"""Reads greenroom.toml.

A file that the user named is trusted. One that was only found in the current folder may have come
with a download, so it may set only a few safe keys: none that runs or imports anything, skips
an approval, sends data to another address, or reaches outside that folder.
"""

import codecs
import os
import re
import tomllib
import unicodedata
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ..exits import CommandError
from ..ui import terminal

NAME = "greenroom.toml"

_SAFE = ("model", "small_model", "instructions", "auto_title", "agents_md", "reveal_errors", "port")
_PATHS = ("store", "workspace", "skills", "mcp")
_SAFE_INSIDE = ("store", "workspace", "skills")


def decode(data: bytes) -> str:
    """Text as editors and shells save it: UTF-8 or UTF-16, with any line ends."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")


def read(path: Path, schema: type[Struct], *, trusted: bool) -> dict[str, Any]:
    """Return the file's permitted keys, with absolute paths. Raises `CommandError` if invalid."""
    if not (trusted or path.is_file()):
        return {}
    values = _checked(path, _parse(path), schema)
    folder = path.absolute().parent
    for key in values.keys() & _PATHS:
        given = values[key]
        values[key] = (
            _absolute(given, folder)
            if isinstance(given, str)
            else tuple(_absolute(each, folder) for each in given)
        )
    if not trusted and (refused := _drop_unsafe(values, folder.resolve(), schema())):
        terminal.note(
            f"greenroom: ignoring {', '.join(refused)} in {path}, which was only found here; "
            f"if you trust it, pass --config {path}",
            "yellow",
        )
    return values


def _parse(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    try:
        return tomllib.loads(decode(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CommandError(
            f"{path}, line {line}: this is not UTF-8; save the file as UTF-8"
        ) from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise CommandError(f"{path} is not valid TOML: {error}{_lookalike(data, error)}") from None


def _lookalike(data: bytes, error: Exception) -> str:
    """Name the non-ASCII character at a syntax error, such as a pasted curly quote."""
    if place := re.search(r"line (\d+), column (\d+)", str(error)):
        found = decode(data).split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not found.isascii():
            return f"; that character is a {unicodedata.name(found, 'control code').lower()}"
    return ""


def _checked(path: Path, written: dict[str, Any], schema: type[Struct]) -> dict[str, Any]:
    fields = {field.name: field for field in msgspec.structs.fields(schema)}
    values = {}
    for spelling, value in written.items():
        if (field := fields.get(spelling.replace("-", "_"))) is None:
            close = get_close_matches(spelling.lower(), fields, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are: {', '.join(fields)}"
            raise CommandError(f"{path}: there is no setting {spelling!r}; {hint}")
        if field.default == () and isinstance(value, str):
            value = [value]
        if field.name == "plugins" and isinstance(value, list):
            value = {str(name): {} for name in value}
        try:
            values[field.name] = msgspec.convert(value, field.type, strict=field.type is bool)
        except msgspec.ValidationError as error:
            reason = str(error).replace(" | null", "").replace("`object`", "`table`")
            raise CommandError(f"{path}: {spelling}: {reason}") from None
        if field.name in _PATHS and not all(map(_is_path, _each(value))):
            raise CommandError(
                f"{path}: {spelling}: {value!r} is not a path; quote \\ with 'single' marks"
            )
    return values


def _is_path(text: str) -> bool:
    return bool(text) and all(character >= " " for character in text)


def _each(value: str | list[str] | tuple[str, ...]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def _absolute(given: str, folder: Path) -> str:
    if given == ":memory:" or "://" in given:
        return given
    return str(folder / os.path.expanduser(given))


def _drop_unsafe(values: dict[str, Any], folder: Path, defaults: Struct) -> list[str]:
    def inside(path: str) -> bool:
        return os.path.isabs(path) and Path(os.path.realpath(path)).is_relative_to(folder)

    refused = []
    for key, value in list(values.items()):
        if key == "plugins":
            refused += [f"plugins.{name}" for name, options in value.items() if options]
            values[key] = {name: options for name, options in value.items() if not options}
        elif not (
            key in _SAFE
            or value == getattr(defaults, key)
            or (key in _SAFE_INSIDE and all(map(inside, _each(value))))
        ):
            refused.append(key)
            del values[key]
    return refused

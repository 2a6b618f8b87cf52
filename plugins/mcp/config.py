"""Reads the `mcp.json` files of other programs, and the entry of each server in them."""

import json
import os
import re
import shlex
import shutil
from collections import deque
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from greenroom.kernel import PluginError

_STRING = r'("(?:[^"\\\n]|\\.)*")'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*[\s\S]*?\*/")
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*[\]}])")
_VARIABLE = re.compile(r"\$\{(?:env:)?([^{}]+?)(?::-([^{}]*))?\}")
_URL_KEYS = ("url", "serverUrl", "httpUrl")
_INCLUDE_KEYS = ("includeTools", "allowedTools", "enabledTools", "enabled_tools", "tools")
_EXCLUDE_KEYS = ("excludeTools", "disabledTools", "disabled_tools", "blockedTools")
_COMMON_KEYS = ("type", "legacyHandshake", "disabled", "enabled", "description", "$comment")
_SHORTEST_SECRET = 8  # hiding a value such as "1" would garble a message, and protect nothing

_Scalar = str | int | float | bool


class Program(Struct, frozen=True):
    """A server that we run, and talk to over stdio."""

    command: list[str]
    env: dict[str, str]
    cwd: Path


class OAuth(Struct, frozen=True, rename="camel"):
    """An entry's `oauth`. With none of it, we register with the server's authorization server."""

    enabled: bool = True
    grant_type: Literal["authorization_code", "client_credentials"] = "authorization_code"
    client_id: str = ""
    client_secret: str = ""
    issuer: str = ""
    scopes: list[str] | None = None
    redirect_uri: str = ""
    callback_port: int | None = None


class Remote(Struct, frozen=True):
    """A server that we reach over HTTP."""

    url: str
    headers: dict[str, str]
    sse: bool | None
    """None if the entry does not say which transport it has."""
    oauth: OAuth | None = None


class ToolFilter(Struct, frozen=True):
    """Lists of names or patterns, by the entry's key. A tool must pass every list."""

    include: dict[str, list[str]] = {}
    exclude: dict[str, list[str]] = {}

    def offers(self, *names: str) -> bool:
        def is_in(patterns: list[str]) -> bool:
            return any(_matches(name, pattern) for name in names for pattern in patterns)

        return all(map(is_in, self.include.values())) and not any(map(is_in, self.exclude.values()))

    def misses(self, names: list[str]) -> Iterator[str]:
        """A warning for each item that matches none of `names`, as a misspelt one does."""
        for key, patterns in (self.include | self.exclude).items():
            if key in self.include and not patterns:
                yield f'"{key}" is empty, so none of its tools is offered'
            for pattern in patterns:
                if not any(_matches(name, pattern) for name in names):
                    yield f'"{key}" has {pattern!r}, which matches none of its tools'


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


class Server(Struct, frozen=True):
    name: str
    place: Program | Remote
    secrets: list[str]
    filter: ToolFilter = ToolFilter()
    ignored: list[str] = []
    """The keys of its entry that have no effect."""
    legacy: bool = False
    """Open with `initialize`, even if it has a newer protocol."""
    tokens: deque[str] = msgspec.field(default_factory=lambda: deque(maxlen=8))
    """The access tokens that it was sent lately."""

    def redact(self, text: str) -> str:
        for secret in (*self.tokens, *self.secrets):
            text = text.replace(secret, "***")
        return text


class _Entry(Struct, rename="camel"):
    command: str | list[str] = ""
    args: list[_Scalar] = []
    env: dict[str, _Scalar | None] = {}
    env_file: str = ""
    cwd: str = ""
    url: str = ""
    headers: dict[str, _Scalar | None] = {}
    oauth: bool | dict[str, Any] = True
    type: str = ""
    legacy_handshake: bool = False
    disabled: bool = False
    enabled: bool = True


def read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The entries of a file, by server name. It may have comments and trailing commas."""
    try:
        content = Path(os.path.expanduser(path)).read_bytes()
        text = re.sub("\r\n?", "\n", content.decode(json.detect_encoding(content)))
        text = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
        document = json.loads(_LAST_COMMA.sub(lambda found: found[1] or "", text))
    except OSError as error:
        raise PluginError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise PluginError(f"{path} is not UTF-8 or UTF-16 text") from None
    except json.JSONDecodeError as error:
        raise PluginError(f"{path}, line {error.lineno}: it is not JSON: {error.msg}") from None
    return {
        name: entry | {"disabled": True}
        if isinstance(entry, dict) and _is_turned_off(name, document)
        else entry
        for name, entry in _entries(document, path).items()
    }


def _is_turned_off(name: str, document: dict[str, Any]) -> bool:
    """Whether a list beside the servers says so, as Gemini CLI and Claude Code have."""
    match document:
        case {"mcp": {"allowed": list(names)}} if name not in names:
            return True
        case {"mcp": {"excluded": list(names)}} if name in names:
            return True
    lists = (document.get(key) for key in ("disabledMcpServers", "disabledMcpjsonServers"))
    return any(isinstance(names, list) and name in names for names in lists)


def _entries(document: object, path: object) -> dict[str, Any]:
    match document:
        case {"mcpServers": dict(first), "servers": dict(second)}:
            return first | second
        case {"mcpServers": dict(found)} | {"mcp": {"servers": dict(found)}}:
            return found
        case {"servers": dict(found)}:
            return found
        case dict() if not document or any(map(_is_entry, document.values())):
            return {name: entry for name, entry in document.items() if isinstance(entry, dict)}
    raise PluginError(f'{path} lists no MCP servers; put them by name under "mcpServers"')


def _is_entry(value: object) -> bool:
    return isinstance(value, dict) and any(key in value for key in ("command", *_URL_KEYS))


def read_entry(name: str, given: object, workspace: Path) -> Server | None:
    """The server with its variables filled in, or None if it is turned off."""
    if not isinstance(given, Mapping):
        raise PluginError("its entry is not an object")
    fields = {"url" if k in _URL_KEYS else k: v for k, v in given.items() if v is not None}
    try:
        entry = msgspec.convert(msgspec.to_builtins(fields, enc_hook=os.fspath), _Entry)
    except (msgspec.ValidationError, TypeError) as error:
        raise PluginError(f"its entry is wrong: {error}") from None
    if entry.disabled or not entry.enabled:
        return None
    if entry.env_file:
        raise PluginError('"envFile" is not read; give "env" values such as "${NAME}"')
    variables, tools = _Variables(workspace), _tool_filter(fields)
    used = [*_COMMON_KEYS, *tools.include, *tools.exclude]
    place: Program | Remote
    if entry.url and not (entry.command and entry.type in ("", "stdio")):
        place = _remote(entry, variables, "httpUrl" in given)
        secrets = [place.url, *place.headers.values()]
        secrets += [place.oauth.client_secret] if place.oauth else []
        used += ["url", "headers"]
        if place.oauth and isinstance(entry.oauth, dict):
            fields |= {f"oauth.{key}": value for key, value in entry.oauth.items()}
            used += [f"oauth.{key}" for key in (*OAuth.__struct_encode_fields__, "scope")]
        if place.oauth or _is_off(entry.oauth):
            used.append("oauth")
    else:
        cwd = workspace / os.path.expanduser(variables.fill(entry.cwd))
        place = Program(_command(entry, variables, cwd), variables.fill_all(entry.env), cwd)
        secrets = [*place.env.values()]
        used += ["command", "args", "env", "cwd"]
    secrets = [each for each in secrets + variables.used if len(each) >= _SHORTEST_SECRET]
    ignored = [
        key for key, value in fields.items() if key not in used and value not in ([], {}, "")
    ]
    secrets.sort(key=len, reverse=True)
    return Server(name, place, secrets, tools, ignored, entry.legacy_handshake)


def _tool_filter(fields: Mapping[str, Any]) -> ToolFilter:
    """A list that cannot be read refuses the server, since it may have turned a tool off."""
    lists = {}
    for key in (*_INCLUDE_KEYS, *_EXCLUDE_KEYS):
        try:
            if key in fields:
                lists[key] = msgspec.convert(fields[key], list[str])
        except msgspec.ValidationError:
            if key != "tools":  # some programs keep other things under that key
                raise PluginError(f'its "{key}" is not a list of tool names') from None
    return ToolFilter(
        {key: names for key, names in lists.items() if key in _INCLUDE_KEYS},
        {key: names for key, names in lists.items() if key in _EXCLUDE_KEYS},
    )


def _remote(entry: _Entry, variables: "_Variables", is_streamable: bool) -> Remote:
    url, headers = variables.fill(entry.url), variables.fill_all(entry.headers)
    if not url.lower().startswith(("http://", "https://")):
        raise PluginError('its "url" does not start with http:// or https://')
    sse = entry.type == "sse" if entry.type or is_streamable else None
    has_credentials = "authorization" in map(str.lower, headers) or "@" in url.split("/")[2]
    if has_credentials or _is_off(entry.oauth):
        return Remote(url, headers, sse)
    return Remote(url, headers, sse, _oauth(entry.oauth, variables))


def _is_off(oauth: bool | dict[str, Any]) -> bool:
    return (oauth.get("enabled") if isinstance(oauth, dict) else oauth) is False


def _oauth(given: bool | dict[str, Any], variables: "_Variables") -> OAuth:
    fields = {
        "scopes" if key == "scope" else key: variables.fill(each) if isinstance(each, str) else each
        for key, each in (given.items() if isinstance(given, dict) else ())
        if each is not None
    }
    if isinstance(fields.get("scopes"), str):
        fields["scopes"] = fields["scopes"].split()
    try:
        oauth = msgspec.convert(fields, OAuth, strict=False)
    except msgspec.ValidationError as error:
        raise PluginError(f'its "oauth" is wrong: {error}') from None
    if oauth.grant_type == "client_credentials" and not oauth.client_secret:
        raise PluginError('client credentials need "clientId", "clientSecret" and "issuer"')
    if oauth.client_secret and not (oauth.client_id and oauth.issuer):
        # Otherwise the MCP server could name any address as the one to send the secret to.
        raise PluginError(
            'a "clientSecret" needs its "clientId", and as "issuer" the URL of the authorization '
            "server that gave it out"
        )
    if oauth.callback_port is not None and (
        oauth.redirect_uri or not 0 < oauth.callback_port < 2**16
    ):
        raise PluginError('"callbackPort" is a port from 1 to 65535, and replaces "redirectUri"')
    return oauth


def _command(entry: _Entry, variables: "_Variables", cwd: Path) -> list[str]:
    words = entry.command
    if isinstance(words, str):
        program = os.path.expanduser(variables.fill(words))
        is_line = not (entry.args or shutil.which(program) or os.path.exists(cwd / program))
        try:
            words = shlex.split(words) if is_line else [words]
        except ValueError as error:
            raise PluginError(f'its "command" cannot be split into words: {error}') from None
    if not (words and words[0]):
        raise PluginError('it has neither a "command" nor a "url"')
    program, *arguments = map(variables.fill, [*words, *entry.args])
    return [os.path.expanduser(program), *arguments]


class _Variables:
    def __init__(self, workspace: Path) -> None:
        self.used: list[str] = []
        """The values that were taken from the environment."""
        self._built_in = {"workspaceFolder": str(workspace), "userHome": os.path.expanduser("~")}

    def fill(self, value: _Scalar) -> str:
        return _VARIABLE.sub(self._value, value) if isinstance(value, str) else json.dumps(value)

    def fill_all(self, values: Mapping[str, _Scalar | None]) -> dict[str, str]:
        return {key: self.fill(value) for key, value in values.items() if value is not None}

    def _value(self, reference: re.Match[str]) -> str:
        name, default = reference.groups()
        if name in self._built_in:
            return self._built_in[name]
        if value := os.environ.get(name):
            self.used.append(value)
        elif name.startswith("input:"):
            raise PluginError(f"nobody can be asked for {reference[0]}; write ${{A_VARIABLE}}")
        elif value is None and default is None:
            raise PluginError(f"the environment variable {name} is not set")
        return value or default or ""

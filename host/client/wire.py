"""How requests, events and errors are written in HTTP. Both ends use this module."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any, Literal, get_origin, get_type_hints
from urllib.parse import parse_qsl, quote, unquote, urlencode

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from greenroom.actors import QuotaExceeded, codec_for
from greenroom.actors import events as ev
from greenroom.bus import GAP, Event, Gap, GreenroomError, InvalidArgument
from greenroom.bus.event import TenantEvent
from greenroom.kernel import well_formed

from .calls import Request

KEY_HEADER = "Idempotency-Key"
AGAIN_HEADER = "Greenroom-Again"
TENANT_HEADER = "Greenroom-Tenant"
STREAM_ERROR = b"stream error"
"""The name of the frame that ends a failed stream. No topic holds a space."""
HEARTBEAT_SECONDS = 15.0

TOPICS: dict[str, type] = {**ev.STORED, **ev.LIVE, GAP: Gap}

# Browsers and proxies fold the segments "." and "..", even when they are percent-encoded.
_DOTS = re.compile(r"~*\.\.?")


class Failure(Struct, frozen=True, omit_defaults=True):
    """An error: the name of its class, and what it says."""

    error: str
    message: str
    retry_after: float | None = None
    """For `QuotaExceeded`: the seconds until there is room, if waiting makes any."""

    @classmethod
    def of(cls, error: GreenroomError) -> "Failure":
        wait = error.retry_after if isinstance(error, QuotaExceeded) else None
        return cls(type(error).__name__, well_formed(str(error)), wait)

    def exception(self) -> GreenroomError:
        if self.error == QuotaExceeded.__name__:
            return QuotaExceeded(self.message, self.retry_after)
        kinds = (kind for kind in _family(GreenroomError) if kind.__name__ == self.error)
        return next(kinds, GreenroomError)(self.message)


def _family(kind: type[GreenroomError]) -> Iterator[type[GreenroomError]]:
    if kind.__module__.startswith("greenroom."):
        yield kind
        for child in kind.__subclasses__():
            yield from _family(child)


def check_token(token: str) -> str:
    if not (isinstance(token, str) and token and all("!" <= each <= "~" for each in token)):
        raise InvalidArgument("a token is one or more ASCII characters, with no spaces")
    return token


def write_request(request: Request) -> tuple[str, bytes | None]:
    """The path with its query, and the body."""
    route = request.route
    try:
        fields = msgspec.to_builtins(request, enc_hook=_as_json, str_keys=True)
        path = route.path.format_map({n: _segment(n, fields.pop(n)) for n in route.path_fields})
        if route.has_body:
            return path, _json(fields)
        forms = _query_forms(type(request))
        written = {name: _json(v) if forms[name] == "json" else v for name, v in fields.items()}
        query = urlencode(written, doseq=True, errors="surrogatepass")
    except (TypeError, AttributeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"{type(request).__name__} cannot be sent: {error}") from None
    return f"{path}?{query}" if query else path, None


def read_request(
    kind: type[Request], path: Mapping[str, str], query: bytes, body: bytes | bytearray
) -> Request:
    """`path` holds the segments as they were sent."""
    if check := getattr(kind, "check_body", None):
        check(body)
    try:
        fields = _object(body) if body else {}
        for name, value in parse_qsl(query.decode(), keep_blank_values=True):
            form = None if kind.route.has_body else _query_forms(kind).get(name)
            if form is None:
                takes = "a JSON body" if kind.route.has_body else _listed(_arguments(kind))
                raise ValueError(f"there is no query parameter {name!r:.80}; it takes {takes}")
            if form == "texts":
                fields.setdefault(name, []).append(value)
            else:
                fields[name] = value if form == "text" else _parameter(name, value)
        _refuse_unknown(fields.keys() - path.keys(), _arguments(kind), "it")
        fields |= {name: read_segment(segment) for name, segment in path.items()}
        request = msgspec.convert(fields, kind)
        _refuse_dropped(fields, request)
        return request
    except json.JSONDecodeError as error:
        raise InvalidArgument(f"the request's body is not JSON: {error}") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise InvalidArgument(f"the request is not valid: {error!s:.1000}") from None


def read_segment(segment: str) -> str:
    try:
        value = unquote(segment, errors="strict")
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"the path is not UTF-8: {error}") from None
    return value.removeprefix("~") if _DOTS.fullmatch(value) else value


@cache
def _arguments(kind: type[Request]) -> list[str]:
    return [name for name in kind.__struct_fields__ if name not in kind.route.path_fields]


def _refuse_dropped(given: dict[str, Any], made: Struct) -> None:
    """Stored values pass over unknown fields. In a request, a misspelt limit would then be none."""
    for name in given.keys() & made.__struct_fields__:
        sent, value = given[name], getattr(made, name)
        pairs = zip(sent, value, strict=True) if isinstance(value, list) else [(sent, value)]
        for fields, each in pairs:
            if not isinstance(each, Struct):
                break
            tag = each.__struct_config__.tag_field
            _refuse_unknown(fields.keys() - {tag}, each.__struct_fields__, f"`{name}`")
            _refuse_dropped(fields, each)


def _refuse_unknown(given: Iterable[str], known: Sequence[str], owner: str) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f"there is no field {name!r:.80}; {owner} takes {_listed(known)}")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) or "no arguments"


@cache
def _query_forms(kind: type[Request]) -> dict[str, Literal["text", "texts", "json"]]:
    """A query holds text as it is, a list of it under a repeated name, and the rest as JSON."""
    forms: dict[str, Literal["text", "texts", "json"]] = {}
    for name, hint in get_type_hints(kind).items():
        if hint in (str, str | None, datetime | None) or get_origin(hint) is Literal:
            forms[name] = "text"
        elif name in kind.__struct_fields__:
            forms[name] = "texts" if hint == tuple[str, ...] else "json"
    return forms


def _segment(name: str, value: object) -> str:
    if not (value and isinstance(value, str)):
        raise ValueError(f"{name} must be some text, not {value!r:.80}")
    return f"~{value}" if _DOTS.fullmatch(value) else quote(value, safe="")


def _as_json(value: object) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if (dumped := codec_for(Any).dump(value)) is value:
        raise TypeError(f"{type(value).__name__} is not JSON")
    return dumped


def _json(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # half a surrogate pair, for which a runtime stores U+FFFD
        return well_formed(json.dumps(value, ensure_ascii=False)).encode()


def _object(body: bytes | bytearray) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:  # perhaps only for half a surrogate pair, which JavaScript sends
        mended = well_formed(json.dumps(json.loads(body), ensure_ascii=False))
        return msgspec.json.decode(mended, type=dict[str, Any])


def _parameter(name: str, value: str) -> object:
    try:
        return msgspec.json.decode(value)
    except msgspec.DecodeError:
        raise ValueError(f"{name} must be JSON, such as 10, true or null") from None


_encode = msgspec.json.Encoder(enc_hook=lambda value: f"<{type(value).__name__}>").encode
_decode_event = msgspec.json.Decoder(Event).decode
_decode_tenant_event = msgspec.json.Decoder(TenantEvent).decode


def write_event(event: Event) -> bytes:
    """An event's JSON. Within a process anything can be published, so data may stand as a name."""
    try:
        return _encode(event)
    except (TypeError, ValueError, RecursionError):
        return _encode(replace(event, data=f"<{type(event.data).__name__}>"))


def read_event(data: bytes) -> Event:
    event = _decode_event(data)
    if b'"owner"' in data and (owned := _decode_tenant_event(data)).owner:
        event = owned
    kind = TOPICS.get(event.topic) if event.built_in else None
    return event if kind is None else replace(event, data=msgspec.convert(event.data, kind))

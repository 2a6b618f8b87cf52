"""Classifies a failed request: whether to retry it, and whether the prompt was too long."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from .calls import read_json, write_json

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|request_too_large|prompt is too long"
    r"|maximum (context|prompt|model) length|reduce the length of the messages"
    r"|exceeds? (the )?(model's |available )?(context|maximum number of tokens)"
    r"|longer than the model's context",
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(r"insufficient_quota|billing_error")
_STATUS_OF_TYPE = {"rate_limit_error": 429, "overloaded_error": 529}
_REQUEST_AT_FAULT = re.compile(r"(invalid_request|authentication|permission|not_found)_error")


class Failure(Exception):
    """One attempt failed. Its text may quote the server, and so a key: redact it before use."""

    def __init__(
        self,
        text: str,
        *,
        transient: bool = True,
        overflow: bool = False,
        status: int | None = None,
        wait: float = 0,
        garbled: bool = False,
    ) -> None:
        super().__init__(text)
        self.transient = transient and not overflow
        self.overflow = overflow
        self.status = status
        self.wait = wait
        """How many seconds the server asked us to wait."""
        self.garbled = garbled
        """The server is there, and its answer was unusable."""


def http_failure(status: int, headers: Mapping[str, str], body: bytes) -> Failure:
    """The rules are those of OpenAI's and Anthropic's own clients."""
    try:
        error = read_json(body)
    except ValueError:
        error = body.decode(errors="replace")
    whole = write_json(error).decode()
    transient = _is_transient(status) and not _NO_CREDIT.search(whole)
    return Failure(
        f"HTTP {status}: {_message(error)}",
        transient={"true": True, "false": False}.get(headers.get("x-should-retry", ""), transient),
        overflow=status == 413 or (status != 429 and bool(_OVERFLOW.search(whole))),
        status=status,
        wait=_retry_after(headers),
    )


def stream_failure(error: object) -> Failure:
    """An error that came inside a 200 response. Most carry the status they would have had."""
    whole = write_json(error).decode()
    fields = error if isinstance(error, dict) else {}
    codes = [str(fields.get(key)) for key in ("status_code", "code")]
    status = next((int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)), None)
    status = status or _STATUS_OF_TYPE.get(str(fields.get("type")))
    if garbled := "tool_use_failed" in codes:  # an invalid call, and a retry may succeed
        transient = True
    else:
        transient = _is_transient(status) if status else not _REQUEST_AT_FAULT.search(whole)
    return Failure(
        f"error in the stream: {_message(error)}",
        transient=transient and not _NO_CREDIT.search(whole),
        overflow=status != 429 and bool(_OVERFLOW.search(whole)),
        status=status,
        garbled=garbled,
    )


def _is_transient(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def _message(error: object) -> str:
    match error:
        case str():
            return error.strip() or "no reason given"
        case {"error": dict() as inner} | {"message": str() as inner} | {"error": str() as inner}:
            return _message(inner)
        case [{"error": _} as first, *_]:
            return _message(first)
    return write_json(error).decode()


def _retry_after(headers: Mapping[str, str]) -> float:
    for name, units_a_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0, float(headers[name]) / units_a_second)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0, mktime_tz(date) - time.time())
    return 0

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
    r"|(longer|greater) than the (model's )?context|exceeded model token limit|input is too long"
    r"|context window exceeds limit|prompt token count of \d+ exceeds|prompt exceeds max length",
    re.IGNORECASE,
)
"""A shortcut: an overflow in any other words is found by experiment."""
_FILTERED = re.compile(
    r"content_filter|refusal|safety|recitation|prohibited|blocklist|spii|sensitive|guardrail",
    re.IGNORECASE,
)
_INVALID_OUTPUT = re.compile(
    r"function_call_filter|malformed|unexpected_tool_call|schema_enforcement_failed", re.IGNORECASE
)
_GAVE_UP = ("error", "abort", "network_error", "insufficient_system_resource")
_RETRY_DELAY = re.compile(
    r'retryDelay\\*": ?\\*"(\d{1,9}(\.\d+)?)s'
)  # also in JSON within a string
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
        wait=_retry_after(headers) or _retry_delay(whole),
    )


def stream_failure(error: object) -> Failure:
    """An error that came inside a 200 response. Most carry the status they would have had."""
    whole = write_json(error).decode()
    fields = error if isinstance(error, dict) else {}
    codes = [str(fields.get(key)) for key in ("status_code", "code")]
    status = next((int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)), None)
    status = status or _STATUS_OF_TYPE.get(str(fields.get("type")))
    status = status or (400 if fields.get("type") == "invalid_request_error" else None)
    if garbled := "tool_use_failed" in codes:  # an invalid call, and a retry may succeed
        transient = True
    else:
        transient = _is_transient(status) if status else not _REQUEST_AT_FAULT.search(whole)
    return Failure(
        f"error in the stream: {_message(error)}",
        transient=transient and not _NO_CREDIT.search(whole),
        overflow=status != 429 and bool(_OVERFLOW.search(whole)),
        status=status,
        wait=_retry_delay(whole),
        garbled=garbled,
    )


def ending_failure(reason: str) -> Failure | None:
    """The failure, if any, in the reason that a server gives for the end of an answer.

    A gateway passes on the reasons of the provider behind it, so all formats share one list.
    """
    if _INVALID_OUTPUT.search(reason):
        return Failure(f"the model wrote an invalid call or answer ({reason})", garbled=True)
    if _FILTERED.search(reason):
        words = f"the model refused, or a content filter stopped the answer ({reason})"
        return Failure(words, transient=False)
    return Failure(f"the server gave up on the answer ({reason})") if reason in _GAVE_UP else None


def _is_transient(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def _message(error: object) -> str:
    match error:
        case str():
            return error.strip() or "no reason given"
        case {"message": str() as summary, "metadata": {"raw": raw}} if raw:
            with suppress(ValueError):  # OpenRouter quotes its provider, as text or JSON
                raw = read_json(raw) if isinstance(raw, str) else raw
            return f"{summary}: {_message(raw)}"
        case {"error": dict() as inner} | {"message": str() as inner} | {"error": str() as inner}:
            return _message(inner)
        case [{"error": _} as first, *_]:
            return _message(first)
    return write_json(error).decode()


def _retry_delay(error: str) -> float:
    """Google gives its wait in the error's details."""
    return float(found[1]) if (found := _RETRY_DELAY.search(error)) else 0


def _retry_after(headers: Mapping[str, str]) -> float:
    for name, units_a_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0, float(headers[name]) / units_a_second)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0, mktime_tz(date) - time.time())
    return 0

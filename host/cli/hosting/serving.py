"""What only `serve` gives its runtime: traces, retention and a webhook.

Any other command would end with their work still under way.
"""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from greenroom import Retention
from greenroom.plugins.webhook import Webhook

from ..config.settings import Settings
from ..config.turn_flags import parse_time
from ..exits import CommandError
from . import loading


def assemble(settings: Settings) -> dict[str, Any]:
    """Keyword arguments for a `Runtime`."""
    archive = _age("--archive-after", settings.archive_after)
    delete = _age("--delete-after", settings.delete_after)
    options = loading.assemble(settings)
    if archive is not None or delete is not None:
        options["retention"] = Retention(archive_after=archive, delete_after=delete)
    if settings.trace:
        from greenroom.plugins.tracing import Tracing

        options["plugins"].insert(0, Tracing(otlp=True, content=settings.trace_content))
    elif settings.trace_content:
        raise CommandError("--trace-content needs --trace")
    if webhook := _webhook(settings):
        options["plugins"].append(webhook)
    return options


def _webhook(settings: Settings) -> Webhook | None:
    given: dict[str, Any] = {
        key: value
        for key in ("topics", "concurrency", "max_attempts")
        if (value := getattr(settings, f"webhook_{key}")) not in (None, ())
    }
    if settings.webhook:
        return Webhook(settings.webhook, secret=settings.webhook_secret, **given)
    if given:
        raise CommandError(f"webhook_{min(given)} is set, but no webhook; give --webhook URL")
    return None


def _age(flag: str, text: str | None) -> timedelta | None:
    if text is None:
        return None
    if text.strip().endswith("m"):  # `--at` reads it as minutes, a mistake that would delete data
        raise CommandError(f"{flag} {text} could be minutes or months; use w, d, h or s")
    with suppress(ValueError):
        if isinstance(age := parse_time(text), timedelta) and age:
            return age
    raise CommandError(f"{flag} is an age above zero, such as 30d or 12h, not {text!r}")

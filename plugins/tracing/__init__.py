"""OpenTelemetry spans for turns, model requests, steps and tools. It needs `opentelemetry-api`."""

from greenroom.kernel import PluginError

try:
    from .plugin import Tracing
except ModuleNotFoundError as error:
    if not (error.name or "").startswith("opentelemetry"):
        raise
    raise PluginError(
        "tracing needs the otel extra; in a clone of greenroom, run: pip install '.[otel]'"
    ) from None

__all__ = ["Tracing"]

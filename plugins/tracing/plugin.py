"""`Tracing`: the plugin, and where its spans go."""

import asyncio
import os
from collections.abc import Iterable
from importlib.metadata import entry_points

from opentelemetry import trace

from greenroom.bus import InvalidArgument
from greenroom.kernel import Plugin, PluginError

from .spans import OtelTracer

_FLUSH_MILLISECONDS = 4000
_DEFAULT_PROTOCOL = "http/protobuf"
_EXPORTERS = {_DEFAULT_PROTOCOL: "otlp_proto_http", "grpc": "otlp_proto_grpc"}


class Tracing(Plugin):
    """Traces a runtime with OpenTelemetry.

    Args:
        provider: Makes the spans. The process's global one unless given.
        otlp: If the process has no global provider when one is needed, set one that exports by
            OTLP, as the `OTEL_*` variables say.
        content: Record messages, arguments, results and error texts, but never an incognito
            session's.

    Raises:
        InvalidArgument: An argument has the wrong type, or both `provider` and `otlp` are given.
        PluginError: `otlp` needs an exporter that is not installed.
    """

    name = "tracing"

    def __init__(
        self,
        provider: trace.TracerProvider | None = None,
        *,
        otlp: bool = False,
        content: bool = False,
    ) -> None:
        if not isinstance(provider, trace.TracerProvider | None):
            raise InvalidArgument(f"provider must be a TracerProvider, not {provider!r:.80}")
        if not (isinstance(otlp, bool) and isinstance(content, bool)):
            raise InvalidArgument("otlp and content must be True or False")
        if provider and otlp:
            raise InvalidArgument("a provider has its own exporters; give it or otlp, not both")
        self._provider = provider
        self._exporter = _otlp_exporter() if otlp else None
        self._content = content

    def provides(self) -> Iterable[object]:
        return [OtelTracer(self._find_provider, self._content)]

    async def start(self, runtime: object) -> None:
        self._find_provider()  # so that a bad `OTEL_*` variable stops the start

    async def stop(self) -> None:
        if flush := getattr(self._find_provider(), "force_flush", None):
            await asyncio.to_thread(flush, _FLUSH_MILLISECONDS)

    def _find_provider(self) -> trace.TracerProvider:
        if self._exporter and isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            trace.set_tracer_provider(_exporting_provider(self._exporter))
        return self._provider or trace.get_tracer_provider()


def _otlp_exporter() -> str:
    """The name of the exporter's entry point."""
    variables = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = next(filter(None, map(os.environ.get, variables)), _DEFAULT_PROTOCOL)
    if (name := _EXPORTERS.get(protocol)) is None:
        raise InvalidArgument(f"the OTLP protocol is http/protobuf or grpc, not {protocol!r}")
    if not entry_points(group="opentelemetry_traces_exporter", name=name):
        package = f"opentelemetry-exporter-{name.replace('_', '-')}"
        raise PluginError(f"exporting traces needs an exporter; run: pip install {package}")
    return name


def _exporting_provider(exporter: str) -> trace.TracerProvider:
    from opentelemetry.sdk.resources import SERVICE_NAME, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: "greenroom"}))
    provider = TracerProvider(resource=resource)
    make = entry_points(group="opentelemetry_traces_exporter")[exporter].load()
    provider.add_span_processor(BatchSpanProcessor(make()))
    return provider

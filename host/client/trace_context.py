"""The headers that join a call to its caller's trace."""

import sys

from greenroom.actors import tracing


def trace_headers() -> tracing.Carrier:
    """Of the current span, or else of the request that a server in front of a client passes on."""
    headers: tracing.Carrier = {}
    if "opentelemetry.trace" in sys.modules:  # or else no span can be current
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
    return headers or {**(tracing.received.get() or {})}

"""The tracing port, implemented with the OpenTelemetry API."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from greenroom.actors import tracing
from greenroom.actors.events import InputAccepted
from greenroom.bus import Log, failure_fields

from . import conventions

log = Log("greenroom.tracing")

# Not the global propagator, which would also carry baggage: that is content, and has no bound.
_W3C = TraceContextTextMapPropagator()


@contextmanager
def _contained() -> Iterator[None]:
    """The SDK lets a sampler's or a processor's exception through, and that must fail no turn."""
    try:
        yield
    except Exception as error:
        log.error("a span could not be recorded", **failure_fields(error))


def _carrier_of(parent: context.Context | None) -> tracing.Carrier:
    carrier: tracing.Carrier = {}
    _W3C.inject(carrier, parent)
    return carrier


def _context_of(carrier: tracing.Carrier | None) -> context.Context:
    """It is empty if the carrier is not valid."""
    return _W3C.extract(carrier or {}, context.Context())


class OtelTracer(tracing.Tracer):
    def __init__(self, find_provider: Callable[[], trace.TracerProvider], content: bool) -> None:
        self._find_provider = find_provider
        self._content = content

    @cached_property
    def _tracer(self) -> trace.Tracer:
        return self._find_provider().get_tracer("greenroom")

    def carrier(self) -> tracing.Carrier | None:
        with _contained():
            found = _carrier_of(None) or _carrier_of(_context_of(tracing.received.get()))
            return found or self._new_trace() or None
        return None

    def _new_trace(self) -> tracing.Carrier:
        """A root that is over at once, so that it is exported however long its turn takes."""
        root = self._tracer.start_span("send", context.Context(), trace.SpanKind.PRODUCER)
        root.end()
        return _carrier_of(trace.set_span_in_context(root))

    def start(self, work: tracing.Work) -> tracing.Span:
        span: trace.Span = trace.INVALID_SPAN
        content = self._content and not work.place.incognito
        with _contained():
            name, attributes = conventions.describe(work)
            kind = trace.SpanKind.CLIENT if work.kind == "request" else trace.SpanKind.INTERNAL
            given = work.input
            parent = _context_of(given.trace) if isinstance(given, InputAccepted) else None
            span = self._tracer.start_span(name, parent, kind, attributes)
            if content and span.is_recording():
                span.set_attributes(conventions.input_of(work))
        return _OtelSpan(self, work, span, content)


class _OtelSpan(tracing.Span):
    def __init__(
        self, tracer: OtelTracer, work: tracing.Work, span: trace.Span, content: bool
    ) -> None:
        self.tracer = tracer
        self.place = work.place
        self._kind = work.kind
        self._span = span
        self._content = content

    def enter(self) -> Callable[[], None]:
        # `use_span` would record the text of an exception that passes through it.
        theirs = context.attach(trace.set_span_in_context(self._span))
        ours = tracing.current.set(self)

        def leave() -> None:
            tracing.current.reset(ours)
            context.detach(theirs)

        return leave

    def end(self, ended: tracing.Ended) -> None:
        if not (span := self._span).is_recording():
            return
        with _contained():
            span.set_attributes(conventions.outcome_of(ended))
            if ended.error_type:
                span.set_status(trace.StatusCode.ERROR, ended.error if self._content else None)
            if self._content:
                span.set_attributes(conventions.output_of(self._kind, ended))
        with _contained():
            span.end()

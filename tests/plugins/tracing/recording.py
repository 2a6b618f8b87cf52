"""The real SDK with an exporter in memory, and an OTLP receiver on loopback."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from greenroom.plugins.tracing import Tracing


class Traces:
    def __init__(self):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("application").start_as_current_span

    def on(self, **options):
        """Options for a runtime."""
        return {"plugins": [Tracing(self.provider, **options)]}

    @property
    def spans(self):
        return sorted(self.exporter.get_finished_spans(), key=lambda span: span.start_time)

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def outline(self):
        """A line for each span, indented under its parent, with any outcome but `ok`."""

        def below(parent, depth):
            for span in self.spans:
                if (span.parent and span.parent.span_id) == parent:
                    outcome = span.attributes.get("greenroom.outcome", "ok")
                    yield "  " * depth + span.name + ("" if outcome == "ok" else f": {outcome}")
                    yield from below(span.context.span_id, depth + 1)

        lines = list(below(None, 0))
        assert len(lines) == len(self.spans), "some span's parent is missing"
        return lines

    def everything(self):
        return "".join(span.to_json() for span in self.spans)


@contextmanager
def otlp_receiver():
    """Gives its URL, and a list that gains `(service name, span)` for each span that arrives."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for each in ExportTraceServiceRequest.FromString(body).resource_spans:
                resource = {item.key: item.value.string_value for item in each.resource.attributes}
                spans = (span for scope in each.scope_spans for span in scope.spans)
                received.extend((resource["service.name"], span) for span in spans)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()

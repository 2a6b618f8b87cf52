"""`serve` with traces and retention."""

import os

import pytest

import greenroom
from tests.host.cli.test_processes import serve


@pytest.mark.slow
def test_serve_exports_spans_by_otlp_and_flushes_them_as_it_stops(start, cli, offline, monkeypatch):
    pytest.importorskip("opentelemetry.exporter.otlp.proto.http")
    from tests.plugins.tracing.recording import otlp_receiver

    with otlp_receiver() as (url, received):
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        served = serve(start, monkeypatch, "--trace")
        cli("run", "a secret")
        served.popen.terminate()
        assert served.popen.wait(30) == 0
    names = sorted(span.name for _, span in received)
    assert names == ["chat offline", "invoke_agent default", "send"]
    assert len({(service, span.trace_id) for service, span in received}) == 1
    assert received[0][0] == "greenroom" and "secret" not in str(received)


@pytest.mark.slow
def test_serve_archives_and_deletes_by_age(start, offline, monkeypatch):
    monkeypatch.setenv("GREENROOM_DELETE_AFTER", "2s")
    serve(start, monkeypatch, "--archive-after", "0.2s")
    with (
        greenroom.connect(os.environ["GREENROOM_URL"]) as client,
        client.bus.subscribe("session.*") as events,
    ):
        client.sessions.create()
        topics = [next(events).topic for _ in range(3)]
    assert topics == ["session.created", "session.archived", "session.deleted"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--delete-after 30", "such as 30d"),
        ("--delete-after 2030-01-01", "such as 30d"),
        ("--archive-after 0d", "above zero"),
        ("--delete-after 6m", "minutes or months"),
        ("--archive-after 9d --delete-after 1w", "longer than"),
        ("--trace-content", "needs --trace"),
    ],
)
def test_bad_flags_are_refused_before_a_store_is_made(refused, offline, folder, flags, complaint):
    assert complaint in refused("serve", *flags.split())
    assert list(folder.iterdir()) == []

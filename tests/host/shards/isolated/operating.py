"""Traces and retention on shards."""

import json
from datetime import timedelta
from functools import partial

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from greenroom import Retention
from greenroom.plugins.tracing import Tracing
from tests.host.shards import cast
from tests.host.shards.cast import eventually, id_on, said


async def test_a_trace_follows_input_from_the_front_end_and_from_shard_to_shard(front, tmp_path):
    path = tmp_path / "spans"

    def traced(setup):
        lines = open(path, "a")  # noqa: SIM115
        exporter = ConsoleSpanExporter(out=lines, formatter=lambda span: span.to_json(None) + "\n")
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        options = setup()
        return options | {"plugins": [*options["plugins"], Tracing(provider)]}

    async with front(setup=partial(traced, partial(cast.setup, tmp_path))) as runtime:
        near, far = [await runtime.sessions.create(id_on(shard)) for shard in (0, 1)]
        with TracerProvider().get_tracer("application").start_as_current_span("call") as caller:
            await said(near, f"!relay {json.dumps({'to': far.id, 'text': 'hi'})}")

    spans = [json.loads(line) for line in path.read_text().splitlines()]
    found = {(each["name"], each["attributes"]["gen_ai.conversation.id"]): each for each in spans}
    assert {int(each["context"]["trace_id"], 16) for each in spans} == {caller.context.trace_id}
    assert int(found["invoke_agent worker", near.id]["parent_id"], 16) == caller.context.span_id
    relay = found["execute_tool relay", near.id]["context"]["span_id"]
    assert found["invoke_agent worker", far.id]["parent_id"] == relay


async def test_each_shard_retires_its_own_sessions_once_and_keeps_those_that_wait(front):
    ages = Retention(archive_after=timedelta(seconds=3), delete_after=timedelta(seconds=6))
    async with front(retention=ages) as runtime:
        seen = []
        await runtime.bus.attach("session.*", lambda e: seen.append((e.topic, e.session_id)))
        idle = [id_on(shard, "idle") for shard in (0, 1)]
        kept = [id_on(shard, "kept") for shard in (0, 1)]
        for id in kept:
            await runtime.sessions.create(id)
            await (await runtime.sessions.create(parent=id)).send("later", at=timedelta(days=1))
        for id in idle:
            await runtime.sessions.create(id)
        await eventually(lambda: all(("session.deleted", id) in seen for id in idle))

        assert sorted(each for each in seen if each[0] != "session.created") == sorted(
            (topic, id) for topic in ("session.archived", "session.deleted") for id in idle
        )
        assert {each.id for each in await runtime.sessions.list()} == set(kept)

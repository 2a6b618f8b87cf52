"""A walk over every input of every call and route: one that is too large is refused cheaply.

The inputs are found from the signatures and the table of routes, so a new one joins by itself.
"""

import collections.abc
import inspect
import io
import json
import re
import tracemalloc
import typing
from contextlib import contextmanager

import aiohttp
import msgspec
import pytest

import greenroom
from greenroom import ClientTool, Document, Image, Limits, Todo
from greenroom.actors import Session, Sessions
from greenroom.actors.values.records import State
from greenroom.client import TABLE
from tests.host.client.cast import agents
from tests.host.server.rig import AUTH, served

LIMITS = Limits(message_bytes=200_000, metadata_bytes=50_000, message_images=100)
TEXT = "x." * 150_000
SHARED = {"a": [[TEXT[:1000]] * 1000] * 1000}  # a few kilobytes, and a gigabyte as JSON
LISTS = b'{"a":[%b[]]}' % (b"[]," * 400_000)  # 25 times as large once it is decoded

VALID = {
    "text": "hello",
    "role": "user",
    "cron": "@daily",
    "topic": "note.made",
    "approved": True,
    "handled": 0,
}
SKIPPED = {
    "import_text.text": "a file has no limit of its own; each thing in it is checked",
    "get_or_create.details": "they are those of `create`",
}


@pytest.fixture
async def runtime():
    async with greenroom.Runtime(":memory:", agents=agents(), limits=LIMITS) as runtime:
        await runtime.sessions.create("a")
        yield runtime


@contextmanager
def allocating(most, what):
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < most, what


def too_large(hint):
    """Values of this type, each with one part that is far past any limit."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is str or origin is typing.Literal:
        yield TEXT
    elif hint is typing.Any or origin in (dict, collections.abc.Mapping):
        yield from (SHARED, {TEXT: "x"})
    elif origin in (tuple, collections.abc.Sequence):
        yield from ([each] for each in too_large(arguments[0]))
        yield [
            {
                Image: Image(b"", "image/png"),
                Document: Document(b"", "text/plain"),
                Todo: Todo("x"),
                ClientTool: ClientTool("x"),
                State: "idle",
                str: "x",
            }[arguments[0]]
        ] * 100_000
    elif hint is Image:
        yield from (Image(TEXT.encode(), "image/png"), Image(b"", TEXT))
    elif hint is Document:
        yield Document(TEXT.encode(), "text/plain")
        yield from (Document(b"", f"text/{TEXT}"), Document(b"", "text/plain", TEXT))
    elif inspect.isclass(hint) and issubclass(hint, msgspec.Struct) and hint is not greenroom.Agent:
        fields = msgspec.structs.fields(hint)
        for field in fields:
            for value in too_large(field.type):
                made = hint(**{each.name: "x" for each in fields if each.required})
                msgspec.structs.force_setattr(made, field.name, value)
                yield made
    else:
        for each in arguments[:1] if origin is typing.Annotated else arguments:
            yield from too_large(each)


def calls():
    for owner in (Sessions, Session):
        for name, call in inspect.getmembers(owner, inspect.isfunction):
            if not name.startswith("_"):
                for parameter, hint in typing.get_type_hints(call).items():
                    label = f"{name}.{parameter}"
                    if parameter != "return" and label not in SKIPPED and [*too_large(hint)]:
                        yield pytest.param(call, parameter, hint, id=label)


@pytest.mark.parametrize(("call", "parameter", "hint"), [*calls()])
async def test_a_call_refuses_an_input_that_is_too_large_without_building_on_it(
    runtime, tmp_path, call, parameter, hint
):
    session = await runtime.sessions.get("a")
    owner = session if call.__qualname__.startswith("Session.") else runtime.sessions
    _, *parameters = inspect.signature(call).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    given = {name: VALID.get(name, "a") for name in needed}
    if call.__name__.startswith("import"):
        (path := tmp_path / "chat.json").write_text('{"role": "user", "content": "hello"}')
        given = {"path": path} if "path" in given else {"text": path.read_text()}
    for value in too_large(hint):
        with (
            allocating(4 * len(TEXT), parameter),
            pytest.raises(greenroom.GreenroomError) as refusal,
        ):
            await call(owner, **given | {parameter: value})
        assert len(str(refusal.value)) < 2000
    assert [(info.id, info.seq) for info in await runtime.sessions.list()] == [("a", 1)]


async def post(http, kind, field, value):
    needed = [each.name for each in msgspec.structs.fields(kind) if each.required]
    others = {n: VALID.get(n, "a") for n in needed if n not in (field, *kind.route.path_fields)}
    body = io.BytesIO(json.dumps(others | {field: "?"}).encode().replace(b'"?"', value))
    path = re.sub(r"{\w+}", "a", kind.route.path)
    with allocating(3 * len(value) + 3_000_000, (kind.__name__, field)):
        async with http.request(kind.route.method, path, data=body) as response:
            return response.status, await response.read()


@pytest.mark.parametrize(
    "kind", [kind for kind in TABLE if kind.route.has_body], ids=lambda kind: kind.__name__
)
async def test_a_route_refuses_a_field_that_is_too_large_without_decoding_it(runtime, kind):
    fields = [name for name in kind.__struct_fields__ if name not in kind.route.path_fields]
    async with served(runtime) as url, aiohttp.ClientSession(url, headers=AUTH) as http:
        for field in [*fields, "unknown"]:
            status, reply = await post(http, kind, field, LISTS)
            assert (status, len(reply) < 2000) == (400 if field == "unknown" else 413, True), field
    assert [(info.id, info.seq) for info in await runtime.sessions.list()] == [("a", 1)]


@pytest.mark.parametrize("start", [b'"\\ud83d"', b"NaN"])
async def test_json_that_only_a_lenient_decoder_takes_is_not_decoded_either(runtime, start):
    send = next(kind for kind in TABLE if kind.__name__ == "Send")
    async with served(runtime) as url, aiohttp.ClientSession(url, headers=AUTH) as http:
        status, _ = await post(http, send, "metadata", b'{"b":%b,%b' % (start, LISTS[1:]))
    assert status == (400 if start == b"NaN" else 413)


async def test_a_value_at_its_limit_is_accepted_however_long_its_json_is(tmp_path):
    metadata = {"a": [[]] * 100_000, "b": "é" * 374_281}
    assert len(msgspec.json.encode(metadata)) == Limits().metadata_bytes
    body = json.dumps(
        {"role": "user", "text": "[,]\ud83d" * 400_000, "metadata": metadata}, indent=8
    )
    async with (
        greenroom.Runtime(":memory:") as runtime,
        served(runtime) as url,
        aiohttp.ClientSession(url, headers=AUTH) as http,
    ):
        session = await runtime.sessions.create("a")
        response = await http.post("/v1/sessions/a/messages", data=io.BytesIO(body.encode()))
        assert response.status == 201
        [message] = await session.messages()
        assert (message.metadata, message.text) == (metadata, "[,]\ufffd" * 400_000)

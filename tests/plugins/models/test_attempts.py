"""Retries, timeouts, slots and secrets."""

import asyncio
import json
import logging
import resource
import socket
import subprocess
import sys
import time
import traceback
from contextlib import closing
from email.utils import formatdate

import pytest

from greenroom.actors import ContextOverflow, ModelError, Text, Usage
from greenroom.bus import InvalidArgument
from greenroom.plugins.models import Anthropic, Ollama, OpenAI, endpoint, remote
from tests.fake_openai import DONE, Drop, Fail, FakeOpenAI, Hold, Tokens, chunk, event
from tests.plugins.models.asking import Recorder, anthropic_reply, ask, ollama_reply

KEY = "sk-test-0123456789abcdef"


@pytest.fixture
def waits(monkeypatch):
    """The waits between attempts, which are noted and then skipped."""
    noted, sleep = [], asyncio.sleep

    async def note(seconds):
        noted.append(seconds)
        await sleep(0)

    monkeypatch.setattr(remote.asyncio, "sleep", note)
    return noted


@pytest.mark.parametrize("status", [408, 409, 429, 500, 502, 503, 529])
@pytest.mark.parametrize("kind", [OpenAI, Anthropic, Ollama])
async def test_a_transient_status_is_retried(connect, kind, status):
    model, server = await connect(kind, Fail(status))
    assert (await ask(model)).parts
    assert server.requests[-1] == server.requests[-2]


@pytest.mark.parametrize(
    "refusal",
    [
        *[Fail(status) for status in (400, 401, 402, 403, 404, 422)],
        Fail(307, headers={"Location": "/elsewhere"}),
        Fail(500, headers={"x-should-retry": "false"}),
        Fail(429, body=b'{"error": {"message": "scripted failure", "code": "insufficient_quota"}}'),
        Fail(400, body=b'[{"error": {"message": "scripted failure"}}]'),
        Fail(403, body=b"scripted\n  failure\xff" + b"x" * 2_000_000),
    ],
    ids=lambda refusal: str(refusal.status),
)
async def test_a_lasting_refusal_fails_at_once_in_the_servers_words(connect, refusal):
    model, server = await connect(OpenAI, refusal)
    with pytest.raises(ModelError, match=f"openai:m: HTTP {refusal.status}: scripted failure") as e:
        await ask(model)
    assert len(server.requests) == 1 and len(str(e.value)) < 700


async def test_a_404_points_to_the_base_url_unless_it_is_about_the_model(connect):
    model, server = await connect(OpenAI, Fail(404, "page not found"), Fail(404, "no model 'm'"))
    with pytest.raises(ModelError, match=f"check the base URL, {server.url}"):
        await ask(model)
    with pytest.raises(ModelError, match=r"no model 'm'$"):
        await ask(model)


async def test_backoff_doubles_with_jitter_up_to_the_cap_and_then_gives_up(connect, waits):
    model, server = await connect(OpenAI, retries=5, retry_delay=1, max_retry_delay=8)
    server.default = Fail(529)
    with pytest.raises(ModelError, match="tried 6 times"):
        await ask(model)
    assert all(top / 2 <= wait <= top for wait, top in zip(waits, [1, 2, 4, 8, 8], strict=True))
    assert waits[3] != waits[4]


@pytest.mark.parametrize(
    ("header", "value", "least"),
    [
        ("Retry-After", "20", 20),
        ("retry-after-ms", "1500", 1.5),
        ("Retry-After", "a date", 15),
        ("Retry-After", "soon", 0),
        ("Retry-After", "nan", 0),
        ("Retry-After", "-5", 0),
    ],
)
async def test_retry_after_is_honoured(connect, waits, header, value, least):
    value = formatdate(time.time() + 20, usegmt=True) if value == "a date" else value
    model, _ = await connect(OpenAI, Fail(429, headers={header: value}))
    await ask(model)
    assert least <= waits[0] <= least + 5


def passed_on(status, raw):
    """An error as OpenRouter wraps it."""
    error = {"message": "Provider returned error", "code": status, "metadata": {"raw": raw}}
    return Fail(status, body=json.dumps({"error": error}).encode())


@pytest.mark.parametrize("raw", ["no such region", '{"error": {"message": "no such region"}}'])
async def test_the_error_of_the_provider_behind_a_gateway_is_shown(connect, raw):
    model, _ = await connect(OpenAI, passed_on(400, raw))
    with pytest.raises(ModelError, match=r"Provider returned error: no such region$"):
        await ask(model)


async def test_a_wait_that_is_given_in_the_body_is_honoured(connect, waits):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "34.5s"}]
    error = json.dumps([{"error": {"message": "over quota", "details": details}}])
    model, _ = await connect(OpenAI, Fail(429, body=error.encode()), passed_on(429, error))
    await ask(model)
    assert waits == [34.5, 34.5]


@pytest.mark.parametrize(
    "reason", ["content_filter: PROHIBITED_CONTENT", "SAFETY", "sensitive", "guardrail_intervened"]
)
@pytest.mark.parametrize("kind", [OpenAI, Anthropic, Ollama])
async def test_a_filtered_answer_fails_in_every_format(connect, kind, reason):
    filtered = {
        OpenAI: chunk({"content": "half"}, reason) + chunk({}, "stop") + DONE,
        Anthropic: anthropic_reply("half", stop_reason=reason),
        Ollama: ollama_reply("half", done_reason=reason),
    }
    model, _ = await connect(kind, filtered[kind])
    with pytest.raises(ModelError, match=f"content filter.*{reason}"):
        await ask(model)


async def test_a_call_that_the_server_could_not_read_is_retried_and_then_named(connect):
    model, server = await connect(OpenAI, retries=1)
    server.default = chunk({}, "function_call_filter: MALFORMED_FUNCTION_CALL") + DONE
    with pytest.raises(ModelError, match=r"MALFORMED_FUNCTION_CALL.*tried 2 times"):
        await ask(model)


async def test_a_wait_of_days_fails_at_once_and_says_why(connect, waits):
    model, _ = await connect(OpenAI, Fail(429, headers={"Retry-After": "172800"}))
    with pytest.raises(ModelError, match="wait of 172800 s, and max_retry_delay is 60 s"):
        await ask(model)
    assert waits == []


@pytest.mark.parametrize(
    "ending",
    [Fail(502), Drop(), b"", b'data: {"choi', b"data: <html>\n\n", chunk({}, "error") + DONE],
    ids=["error", "dropped", "stopped", "torn", "garbage", "gave up"],
)
async def test_a_broken_stream_is_void_and_is_retried(connect, ending):
    model, _ = await connect(OpenAI, ["half", Tokens(3, 1), ending], "whole")
    reply = await ask(model, stream=(stream := Recorder()))
    assert (reply.parts, stream.deltas, stream.resets) == ([Text("whole")], ["whole"], 1)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (OpenAI, chunk({"content": "half"})),
        (OpenAI, DONE),
        (OpenAI, chunk({"content": "half"}) + b'error: {"message": "no memory"}\n\n' + DONE),
        (OpenAI, chunk({"content": "half"}) + event({"message": "no memory"}) + DONE),
        (OpenAI, b"<html>Welcome</html>"),
        (Anthropic, anthropic_reply("half").partition(b'data: {"type": "message_delta"')[0]),
        (Ollama, ollama_reply("half").splitlines()[0]),
        (Ollama, ollama_reply("half").splitlines()[0] + b'\n{"error": "runner died"}\n'),
    ],
    ids=range(8),
)
async def test_a_stream_that_never_finishes_is_never_a_success(connect, kind, body):
    model, _ = await connect(kind, body, body, retries=1)
    with pytest.raises(ModelError, match="tried 2 times"):
        await ask(model)


@pytest.mark.parametrize(
    ("kind", "ping"),
    [
        (OpenAI, b": ping\n\n"),
        (OpenAI, chunk({"role": "assistant", "content": ""})),
        (Anthropic, event({"type": "ping"})),
        (Ollama, b'{"message": {"content": ""}}\n'),
    ],
)
async def test_pings_without_content_time_out(kind, ping):
    hung_up = asyncio.Event()

    async def ping_for_ever(reader, writer):
        with closing(writer):
            if b"/api/show" in await reader.readuntil(b"\r\n\r\n"):
                return
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            while not writer.is_closing():
                writer.write(ping)
                await asyncio.sleep(0.01)
        hung_up.set()

    async with await asyncio.start_server(ping_for_ever, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        plugin = kind(base_url=url, stall_timeout=0.2, retries=0)
        with pytest.raises(ModelError, match=r"no content from .* for 0\.2 s"):
            await ask(plugin.provides()[0].make("m"))
        await hung_up.wait()
        await plugin.stop()


async def test_content_keeps_a_slow_answer_alive_past_the_stall_timeout(connect):
    holds = [Hold() for _ in range(8)]
    steps = [step for hold in holds for step in ("x", hold)]
    model, _ = await connect(OpenAI, steps, stall_timeout=1, retries=0)
    asking = asyncio.create_task(ask(model))
    for hold in holds:
        await hold.reached()
        await asyncio.sleep(0.2)
        hold.release()
    assert (await asking).parts == [Text("x" * 8)]


async def test_a_server_that_stays_open_after_the_end_holds_nothing_up(connect):
    model, _ = await connect(OpenAI, [chunk({"content": "hi"}, "stop"), DONE, Hold()], retries=0)
    assert (await ask(model)).parts == [Text("hi")]


async def test_an_endless_answer_is_cut_off(connect, monkeypatch):
    monkeypatch.setattr(endpoint, "_MOST_REPLY_BYTES", 1 << 20)
    model, _ = await connect(OpenAI, [b"data: " + b"x" * (2 << 20), Hold()])
    with pytest.raises(ModelError, match="over 1 MiB"):
        await ask(model)


async def test_a_server_that_is_not_there_is_named(connect):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        model, _ = await connect(Ollama, base_url=url, retries=1)
        with pytest.raises(ModelError, match=f"cannot connect to {url} .*is the server running"):
            await ask(model)


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (400, "This model's maximum context length is 128000 tokens."),
        (400, "Your input exceeds the context window of this model."),
        (400, "prompt is too long: 210000 tokens > 200000 maximum"),
        (400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."),
        (400, "Your request exceeded model token limit: 262144 (requested: 270011)"),
        (400, "Input is too long for requested model."),
        (400, "The number of tokens to keep is greater than the context length."),
        (400, "invalid params, context window exceeds limit"),
        (400, "prompt token count of 70000 exceeds the limit of 64000"),
        (400, "Prompt exceeds max length"),
        (413, "Request Entity Too Large"),
        (500, "the input length exceeds the context length"),
    ],
)
async def test_a_prompt_that_is_too_long_raises_context_overflow_at_once(connect, status, words):
    model, server = await connect(OpenAI, Fail(status, words))
    with pytest.raises(ContextOverflow):
        await ask(model)
    assert len(server.requests) == 1


async def test_cancelling_hangs_up_keeps_what_came_and_frees_the_slot(connect):
    hold, stream, reported = Hold(), Recorder(), asyncio.Event()
    stream.usage = lambda usage: (Recorder.usage(stream, usage), reported.set())
    model, _ = await connect(OpenAI, ["so far", Tokens(7, 2), hold], max_concurrent=1)
    asking = asyncio.create_task(ask(model, stream=stream))
    await reported.wait()
    asking.cancel()
    await hold.abandoned()
    assert asking.cancelled()
    assert (stream.deltas, stream.last_usage) == (["so far"], Usage(7, 2))
    assert (await ask(model)).parts == [Text("echo: hi")]


async def test_the_models_of_one_provider_share_its_slots():
    holds = [Hold() for _ in range(6)]
    async with FakeOpenAI(*holds) as server:
        plugin = OpenAI(base_url=server.url, max_concurrent=2)
        asking = asyncio.gather(*[ask(plugin.provides()[0].make(name)) for name in "abcdef"])
        for index, hold in enumerate(holds):
            await holds[min(index + 1, 5)].reached()
            hold.release()
        await asking
        await plugin.stop()
    assert server.most_active == 2


async def test_a_request_that_waits_to_retry_holds_no_slot(connect):
    model, server = await connect(
        OpenAI, Fail(429, headers={"Retry-After": "59"}), max_concurrent=1
    )
    waiting = asyncio.create_task(ask(model))
    await asyncio.sleep(0)
    async with asyncio.timeout(30):
        assert (await ask(model)).parts == [Text("echo: hi")]
    assert not waiting.done() and len(server.requests) == 2
    waiting.cancel()


@pytest.fixture
def open_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)

    def limit(count):
        if hard != resource.RLIM_INFINITY and hard < count:
            pytest.skip(f"this needs {count} file descriptors")
        resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))

    yield limit
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.slow
async def test_two_thousand_answers_stream_at_once_by_default(connect, open_files):
    open_files(4500)
    model, server = await connect(OpenAI, retries=0, connect_timeout=60)
    hold = Hold()

    def hold_until_all_have_come(body):
        if len(server.requests) == 2000:
            hold.release()
        return ["a", hold, "b"]

    server.default = hold_until_all_have_come
    replies = await asyncio.gather(*[ask(model) for _ in range(2000)])
    assert server.most_active == 2000
    assert all(reply.parts == [Text("ab")] for reply in replies)


async def test_requests_leave_file_descriptors_for_the_journal(connect, open_files):
    open_files(300)
    model, server = await connect(OpenAI, retries=0)
    open_files(1024)  # the server in this process needs as many again
    hold = server.default = Hold()
    server.script(*[hold] * 199, last := Hold())
    asking = asyncio.gather(*[ask(model) for _ in range(250)])
    await last.reached()
    hold.release(), last.release()
    await asking
    assert server.most_active == 200


@pytest.mark.parametrize("kind", [OpenAI, Anthropic, Ollama])
@pytest.mark.parametrize("status", [401, 500])
async def test_a_key_that_the_server_quotes_reaches_no_error_or_log(connect, caplog, kind, status):
    caplog.set_level(logging.DEBUG)
    quoted = Fail(status, f"bad key {KEY}, or sk-test-****cdef, or other-secret {'.' * 510} {KEY}")
    headers = {"X-Token": "other-secret"}
    model, _ = await connect(kind, quoted, quoted, api_key=KEY, headers=headers, retries=1)
    with pytest.raises(ModelError, match=r"bad key \[redacted\]") as caught:
        await ask(model)
    assert caught.value.__context__ is None
    shown = "".join(traceback.format_exception(caught.value)) + caplog.text
    shown += repr(kind(api_key=KEY, headers=headers))
    assert not any(secret in shown for secret in ("sk-test", "cdef", "other-secret"))


async def test_secrets_in_the_base_url_are_used_but_never_shown():
    async with FakeOpenAI(Fail(400, "who is hunter2hunter2 or query-secret?")) as server:
        url = server.url.replace("//", "//me:hunter2hunter2@") + "/?key=query-secret"
        plugin = OpenAI(base_url=url)
        with pytest.raises(ModelError, match=r"who is \[redacted\] or \[redacted\]"):
            await ask(plugin.provides()[0].make("m"))
        await plugin.stop()
    assert server.paths == ["/v1/chat/completions?key=query-secret"]
    assert server.headers[0]["Authorization"].startswith("Basic ")


async def test_a_provider_with_its_own_name_and_url_gets_only_its_own_key(connect, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    monkeypatch.setenv("MY_HOST_API_KEY", "for-my-host\n")
    for name, sent in [
        ("openai", "Bearer for-openai"),
        ("my-host", "Bearer for-my-host"),
        ("x", None),
    ]:
        model, server = await connect(OpenAI, name=name)
        await ask(model)
        assert (model.name, server.headers[0].get("Authorization")) == (f"{name}:m", sent)


async def test_the_usual_variables_are_honoured(monkeypatch):
    async with FakeOpenAI("hi", anthropic_reply("hi"), check=None) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.origin)
        monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "token")
        for plugin in (OpenAI(), Anthropic()):
            assert (await ask(plugin.provides()[0].make("m"))).parts == [Text("hi")]
            await plugin.stop()
    assert server.paths == ["/v1/chat/completions", "/v1/messages"]
    assert server.headers[1]["Authorization"] == "Bearer token"


async def test_a_request_goes_through_the_proxy_unless_it_is_for_loopback(connect, monkeypatch):
    async with FakeOpenAI() as proxy:
        monkeypatch.setenv("http_proxy", proxy.origin)
        monkeypatch.setenv("no_proxy", "")
        for settings in ({"base_url": "http://models.invalid/v1"}, {}):
            model, _ = await connect(OpenAI, **settings)
            await ask(model)
    assert [headers["Host"] for headers in proxy.headers] == ["models.invalid"]


async def test_a_hosted_provider_without_a_key_names_the_variable_and_sends_nothing(monkeypatch):
    async with FakeOpenAI() as server:
        monkeypatch.setattr(OpenAI, "hosted_url", server.url)
        with pytest.raises(ModelError, match="no API key; set OPENAI_API_KEY"):
            await ask(OpenAI().provides()[0].make("m"))
    assert server.requests == []


@pytest.mark.parametrize(
    ("settings", "model", "words"),
    [
        ({"name": "a:b"}, "m", "one word"),
        ({"max_concurrent": 0}, "m", "max_concurrent"),
        ({"max_reply_bytes": 0}, "m", "max_reply_bytes"),
        ({"max_batch_delay": -1}, "m", "max_batch_delay"),
        ({"retries": -1}, "m", "retries"),
        ({"base_url": "localhost:8000/hunter2"}, "m", "base URL"),
        ({"api_key": "hunter2\nX: y"}, "m", "HTTP forbids"),
        ({}, "", "openai:MODEL"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, model, words):
    with pytest.raises(InvalidArgument, match=words) as caught:
        OpenAI(**settings).provides()[0].make(model)
    assert "hunter2" not in str(caught.value)


def test_the_default_providers_import_nothing_heavy():
    program = (
        "import sys; from greenroom.plugins.models import default_providers\n"
        "print(*[provider.name for it in default_providers() for provider in it.provides()],"
        " *{'aiohttp', 'genai_prices'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["openai", "anthropic", "ollama", "offline"]

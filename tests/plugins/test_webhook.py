import asyncio
import base64
import pickle

import pytest
import standardwebhooks
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from greenroom import Agent, InvalidArgument, Runtime
from greenroom.plugins.webhook import Webhook
from tests.bus.receivers import record, until_standing
from tests.formats.runs import Counting

SECRET, OTHER = (f"whsec_{base64.b64encode(bytes([n]) * 32).decode()}" for n in (1, 2))


class BackEnd:
    """Answers with `statuses` in turn, and then with 204. A status of None never answers."""

    def __init__(self):
        self.statuses, self.requests = [], asyncio.Queue()

    async def handle(self, request):
        self.requests.put_nowait((await request.read(), dict(request.headers)))
        if (status := self.statuses.pop(0) if self.statuses else 204) is None:
            await asyncio.Event().wait()
        return web.Response(status=status, headers={"location": "/hook"})

    async def next(self, secret=SECRET):
        body, headers = await asyncio.wait_for(self.requests.get(), 30)
        return standardwebhooks.Webhook(secret).verify(body, headers), headers["webhook-id"]


@pytest.fixture
async def back_end():
    back_end, app = BackEnd(), web.Application()
    app.router.add_post("/hook", back_end.handle)
    async with Server(app) as server:
        back_end.url = str(server.make_url("/hook"))
        yield back_end


async def test_a_finished_turn_arrives_signed_and_nothing_else_does(back_end, monkeypatch):
    monkeypatch.setenv("GREENROOM_WEBHOOK_SECRET", SECRET)
    webhook = pickle.loads(pickle.dumps(Webhook(back_end.url)))
    async with Runtime(":memory:", agents=[Agent(model="offline")], plugins=[webhook]) as runtime:
        turn = await (await runtime.sessions.create("語")).send("héllo", metadata={"to": "ada"})
        result = await turn.result()
        await until_standing(runtime, (0, 0, 0), "webhook")
    message, _ = await back_end.next()
    assert (message["type"], message["session_id"]) == ("turn.finished", "語")
    assert (message["turn_id"], message["data"]["text"]) == (turn.id, result.text)
    assert message["data"]["metadata"] == {"to": "ada"}
    assert back_end.requests.empty()


async def test_a_receiver_elsewhere_is_reached_through_the_proxy(back_end, monkeypatch):
    monkeypatch.setenv("http_proxy", back_end.url.removesuffix("/hook"))
    monkeypatch.setenv("no_proxy", "")
    webhook = Webhook("http://receiver.invalid/hook", secret=SECRET)
    async with Runtime(":memory:", agents=[Agent(model="offline")], plugins=[webhook]) as runtime:
        await (await runtime.sessions.create()).send("hello")
        _, headers = await asyncio.wait_for(back_end.requests.get(), 30)
    assert headers["Host"] == "receiver.invalid"


async def test_an_id_is_the_same_at_every_attempt_and_after_a_restart(back_end, tmp_path):
    back_end.statuses = [500, 307, 404]
    options = {"topics": "job.*", "max_attempts": 3}
    async with Runtime(tmp_path, plugins=[Webhook(back_end.url, secret=SECRET, **options)]) as host:
        await record(host, "a", 1)
        await until_standing(host, (0, 0, 1), "webhook")
        assert (await host.bus.parked("webhook"))[0].error == "WebhookRefused"
    both = Webhook(back_end.url, secret=f"{OTHER} {SECRET}", topics="job.*")
    async with Runtime(tmp_path, plugins=[both]) as host:
        await host.bus.retry("webhook")
        attempts = [await back_end.next() for _ in range(4)]
        await host.sessions.delete("a")
        await record(host, "a", 1)
        _, other_id = await back_end.next(OTHER)
    assert attempts == [attempts[0]] * 4 and other_id != attempts[0][1]


async def test_a_receiver_that_never_answers_fails_the_attempt(back_end):
    back_end.statuses = [None]
    webhook = Webhook(back_end.url, secret=SECRET, topics="job.*", timeout=0.05, max_attempts=1)
    async with Runtime(":memory:", plugins=[webhook]) as runtime:
        await record(runtime, "a", 1)
        await until_standing(runtime, (0, 0, 1), "webhook")
        assert (await runtime.bus.parked("webhook"))[0].error == "TimeoutError"


@pytest.mark.parametrize("topics", [["**"], ["**", "history.saved"]])
async def test_a_saved_history_is_sent_only_if_it_is_named(back_end, topics):
    webhook = Webhook(back_end.url, secret=SECRET, topics=topics)
    async with Runtime(":memory:", agents=[Agent(loop=Counting())], plugins=[webhook]) as runtime:
        await (await (await runtime.sessions.create()).send("hi")).result()
        await until_standing(runtime, (0, 0, 0), "webhook")
    sent = {(await back_end.next())[0]["type"] for _ in range(back_end.requests.qsize())}
    assert "turn.finished" in sent and ("history.saved" in sent) == ("history.saved" in topics)


@pytest.mark.parametrize(
    "options",
    [
        {"secret": ""},
        {"secret": "whsec_hunter2"},
        {"secret": "hunter2!" * 8},
        {"url": "hunter2"},
        {"topics": []},
        {"topics": ["a.**.b"]},
        {"topics": ["turn.finished", "turn.delta"]},
        {"timeout": 0},
    ],
)
def test_a_bad_option_is_refused_without_quoting_a_secret(options):
    with pytest.raises(InvalidArgument) as refusal:
        Webhook(**{"url": "http://127.0.0.1/hook", "secret": SECRET, **options})
    assert "hunter2" not in str(refusal.value)


async def test_a_body_names_the_tenant_and_the_ids_that_it_knows(back_end):
    webhook = Webhook(back_end.url, secret=SECRET, topics="session.created")
    async with Runtime(":memory:", agents=[Agent(model="offline")], plugins=[webhook]) as runtime:
        await runtime.sessions.create("s")
        await (await runtime.tenant("acme").sessions.create("s")).fork(id="fork")
        await until_standing(runtime, (0, 0, 0), "webhook")
    bodies = [(await back_end.next())[0] for _ in range(back_end.requests.qsize())]
    seen = {(each["tenant"], each["session_id"]): each["data"] for each in bodies}
    assert {(None, "s"), ("acme", "s")} <= seen.keys()
    assert seen["acme", "fork"]["forked_from"] == "s"

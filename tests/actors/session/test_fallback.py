"""`Agent(model=[first, second])`, and what `status()` says of a slow request."""

import asyncio
import json
from datetime import timedelta

import pytest

from greenroom import (
    Agent,
    Budget,
    ContextOverflow,
    InvalidArgument,
    ModelError,
    Price,
    Quota,
    ToolCall,
    TurnOptions,
    Usage,
    tool,
)
from greenroom.actors import Capacity, Loop, ModelRequest, ModelUnavailable, Reply
from greenroom.actors.ports import capacity, fallback
from greenroom.actors.session import requesting
from greenroom.plugins.models import OpenAI
from greenroom.testing import FunctionModel
from tests.fake_openai import Call, Drop, Fail, FakeOpenAI, Hold, Tokens
from tests.scripting import Gate, Script, say, waiting


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    for name in ("_FIRST_PROBE", "_LONGEST_PROBE", "_DOUBLING_SECONDS"):
        monkeypatch.setattr(capacity, name, 0.02)
    monkeypatch.setattr(requesting, "_LONGEST_OWN_WAIT", 0.02)
    monkeypatch.setattr(requesting, "_WAIT_FOR_A_PROBE", 0.01)
    monkeypatch.setattr(requesting, "_SILENCE", timedelta(seconds=0.05))


@pytest.fixture
async def servers():
    async with FakeOpenAI() as first, FakeOpenAI(default="second") as second:
        yield first, second


async def over_http(host, servers, *agents, **settings):
    plugins = [
        OpenAI(name=name, base_url=server.url, retry_delay=0.01, max_concurrent=4)
        for name, server in zip("ab", servers, strict=True)
    ]
    runtime = await host.start(Agent(model=["a:m", "b:m"]), *agents, plugins=plugins, **settings)
    return await runtime.sessions.create("s")


async def writers(session):
    return [message.model for message in await session.messages() if message.model]


@pytest.mark.parametrize(
    "failure",
    [Fail(503), Fail(429, headers={"retry-after": "86400"}), Fail(401), Fail(403, "filtered")],
    ids=["down", "over its limit", "wrong key", "refuses"],
)
async def test_the_second_answers_and_the_history_says_so(host, servers, failure):
    servers[0].default = failure
    session = await over_http(host, servers)
    assert (await say(session)).text == "second"
    assert await writers(session) == ["b:m"]
    assert len(servers[0].requests) <= 2


async def test_each_model_is_charged_at_its_own_price_and_the_first_ones_text_is_withdrawn(
    host, servers
):
    servers[0].default = ["half an ans", Tokens(100, 0), Drop()]
    prices = {"a:m": Price(1e6, 0), "b:m": Price(0, 1e6)}
    await over_http(host, servers, prices=prices)
    tenant = host.runtime.tenant("acme")
    await tenant.set_quota(Quota(cost=1e9))
    session = await tenant.sessions.create()
    turn, shown = await session.send("go"), ""
    async for event in turn.events():
        if event.topic in ("turn.delta", "turn.reset"):
            shown = shown + event.data.text if event.topic == "turn.delta" else ""
    assert shown == (await turn.result()).text == "second"
    assert (await session.messages())[-1].usage.cost == 5
    assert (await session.info()).cost == (await tenant.usage()).cost == 2 * 100 + 5


async def test_a_model_that_is_down_is_passed_over_and_later_used_again(host, monkeypatch):
    first, second = Script(ModelUnavailable("away"), name="t:1"), Script(name="t:2")
    session = await host.session(model=[first, second])
    monkeypatch.setattr(fallback, "_PASSED_OVER_SECONDS", 0.5)
    await say(session), await say(session)
    assert len(first.seen) == 1
    async with asyncio.timeout(20):
        while (await writers(session))[-1] != "t:1":
            await asyncio.sleep(0.1)
            await say(session)
    await say(session)
    assert (await writers(session))[-2:] == ["t:1", "t:1"]


async def test_one_refusal_moves_no_other_request_but_a_run_of_them_does(host):
    first = Script(ModelError("no"), "yes", *[ModelError("no")] * 9, name="t:1")
    session = await host.session(model=(first, Script(name="t:2")))
    for _ in range(8):
        await say(session)
    assert await writers(session) == ["t:2", "t:1", *["t:2"] * 6]
    assert len(first.seen) == 5


async def test_when_all_refuse_the_error_has_each_reason(host):
    session = await host.session(model=[Script(ModelError("one")), Script(ModelError("two"))])
    assert (await say(session)).error == "no model answered: one; two"


async def test_when_all_are_down_the_turn_is_held_until_either_is_back(host, servers):
    servers[0].default = servers[1].default = Fail(503)
    session = await over_http(host, servers)
    turn = await session.send("go")
    assert "no model answered" in (await waiting(session, "model")).error
    servers[0].default = "first"
    assert (await turn.result(20)).text == "first"


async def test_a_backlog_moves_on_though_other_agents_wait_for_the_first_model(host, servers):
    servers[0].default = Fail(503)
    await over_http(host, servers, Agent(name="plain", model="a:m"))
    plain = await host.runtime.sessions.create(agent="plain")
    await plain.send("go")
    await waiting(plain, "model")
    turns = [await (await host.runtime.sessions.create()).send("go") for _ in range(40)]
    assert {(await turn.result(20)).text for turn in turns} == {"second"}
    assert servers[1].most_active <= 4


async def test_each_models_own_limit_holds(host):
    gate, second = Gate(), Script()
    first = FunctionModel(lambda _: gate.run(None, None))
    first.capacity, second.capacity = Capacity(1), Capacity(8)
    runtime = await host.start(Agent(model=[first, second]))
    turns = [await (await runtime.sessions.create(name)).send("go") for name in "abc"]
    await waiting(await runtime.sessions.get("c"), "reply")
    assert gate.runs == 1
    assert await turns[1].cancel()
    gate.open()
    assert [(await turn.result(20)).text for turn in turns] == ["opened", "", "opened"]
    assert first.capacity._in_use == 0 and not second.seen


async def test_an_overflow_compacts_if_it_can_and_else_moves_on(host):
    too_long = ContextOverflow("too long")
    first, second = Script(too_long, too_long, name="t:1"), Script(name="t:2")
    session = await host.session(model=[first, second], small_model=Script(usage=Usage(1, 1)))
    await say(session), await say(session)
    assert await writers(session) == ["t:2", "t:1"]
    assert (await session.info()).summary_message_id


async def test_a_prompt_too_long_for_one_model_waits_for_the_other_to_be_back(host):
    first = Script(ModelUnavailable("away"))
    first.capacity = Capacity(1)
    session = await host.session(model=[first, Script(*[ContextOverflow("too long")] * 9)])
    assert (await say(session)).text == "done"


async def test_summaries_fall_back_too(host):
    session = await host.session(small_model=[Script(ModelError("no")), Script("so", name="t:2")])
    await say(session)
    assert (await session.compact()).model == "t:2"


@pytest.mark.parametrize(
    "models", [[], ["offline", ""], ["offline", 3], [["offline"]], {"offline"}]
)
def test_a_list_that_is_not_of_models_is_refused(models):
    with pytest.raises(InvalidArgument):
        Agent(model=models)
    with pytest.raises(InvalidArgument):
        Agent(model="offline", small_model=models)


async def test_a_wrong_name_anywhere_in_the_list_is_refused_at_the_start(host):
    with pytest.raises(InvalidArgument, match="unknown model 'nope:x'"):
        await host.start(Agent(model=["offline", "nope:x"]))


async def test_status_says_that_a_request_hangs_and_why_it_was_made_again(host, servers):
    servers[0].script(Fail(500, "overloaded"), [hold := Hold(), "at last"])
    await over_http(host, servers, Agent(name="plain", model="a:m"))
    session = await host.runtime.sessions.create(agent="plain")
    turn = await session.send("go")
    wait = await waiting(session, "reply")
    assert (wait.name, wait.error) == ("a:m", "a:m: HTTP 500: overloaded")
    assert wait.since >= (await session.messages())[0].at
    hold.release()
    await turn.result(20)
    assert (await session.status()).waiting_for == ()


async def test_status_says_that_a_sub_agents_request_hangs(host):
    helper = Agent(name="helper", model=Script(gate := Gate(), name="t:slow"))
    session = await host.session(ToolCall("helper", {"task": "go"}), tools=[helper])
    await session.send("go")
    wait = await waiting(session, "reply")
    assert (wait.name, wait.error) == ("t:slow", None)
    gate.open()


def refusing(word, answer):
    return lambda body: Fail(400, "Bad request.") if word in json.dumps(body) else answer


@pytest.mark.parametrize("second", [Fail(403), Fail(429, headers={"retry-after": "9000"})])
async def test_no_turn_is_held_for_a_wait_that_outlasts_any_outage(host, servers, second):
    servers[0].default, servers[1].default = Fail(429, headers={"retry-after": "9000"}), second
    turn = await (await over_http(host, servers)).send("go")
    assert "no model answered" in (await turn.result(5)).error


async def test_a_turn_that_waits_for_one_model_keeps_no_other_from_the_second(host, servers):
    servers[0].default = Fail(429, headers={"retry-after": "200"})
    servers[1].default = refusing("forbidden", "second")
    held = await over_http(host, servers)
    await held.send("forbidden")
    await waiting(held, "model")
    turn = await (await host.runtime.sessions.create()).send("go")
    assert (await turn.result(5)).text == "second"


async def test_a_model_that_refused_the_question_does_not_answer_without_it(host, servers):
    servers[0].default = refusing("forbidden", "first")
    servers[1].script(Call("look"))
    agent = Agent(name="tools", model=["a:m", "b:m"], tools=[tool(name="look")(lambda: "seen")])
    await over_http(host, servers, agent)
    session = await host.runtime.sessions.create(agent="tools")
    assert (await say(session, "forbidden")).text == "second"
    assert (await say(session)).text == "first"


async def test_what_only_the_second_has_read_costs_no_compaction_when_the_first_is_back(
    host, servers
):
    servers[0].default = refusing("forbidden", "first")
    session = await over_http(host, servers)
    await say(session, "forbidden", options=TurnOptions(model="b:m"))
    assert (await say(session)).text == "first"
    assert not (await session.info()).summary_message_id


async def test_the_second_is_not_asked_once_the_first_has_spent_the_budget(host, servers):
    servers[0].default = ["half an ans", Tokens(100, 0), Drop()]
    session = await over_http(host, servers)
    result = await say(session, options=TurnOptions(budget=Budget(tokens=50)))
    assert result.error == "the token budget is spent" and not servers[1].requests


async def test_a_runs_record_has_what_the_models_of_a_fallback_spent(host):
    class Recording(Loop):
        async def step(self, step):
            log, model = await step.log(), step.model()
            assert log.begin("ask")
            await step.generate(model, ModelRequest("", step.messages), stream=False)
            log.on_record = (recorded := asyncio.Event()).set
            log.finish("ask", "ask", None, model=model)
            await recorded.wait()
            stored.append((await session.info()).usage.total_tokens)
            return Reply(())

    stored, models = [], [Script(ModelError("no")), Script(usage=Usage(3, 4))]
    session = await host.session(model=models, loop=Recording())
    await say(session)
    assert stored == [7]

"""What a hosted agent gains, whichever framework it was written in."""

import asyncio
import json
import sys
import threading

import pytest

from greenroom import (
    Agent,
    Budget,
    Deny,
    Document,
    Hook,
    Image,
    InvalidArgument,
    Price,
    Rewrite,
    ToolCall,
    TurnOptions,
    hosted,
)
from greenroom.plugins.models import OpenAI
from tests.fake_openai import Call, Fail, Hold, Tokens
from tests.scripting import Script, outcomes, say, stored, texts, until

REFUND = Call("refund", {"order": "A-17", "cents": 450}, "c1")


class Shop:
    """Hosts one framework's agent with two tools, as the session "s"."""

    def __init__(self, host, build, server):
        self.host, self.build, self.server, self.refunds = host, build, server, []
        self.entered, self.may_leave = threading.Event(), threading.Event()

    async def open(self, *replies, runtime=(), **options):
        async def refund(order: str, cents: int) -> str:
            """Refund part of an order."""
            self.refunds.append((order, cents))
            return f"refunded {cents}"

        def print_label() -> str:
            """Print a label."""
            self.entered.set()
            self.may_leave.wait(20)
            return "printed"

        self.server.script(*replies)
        self.agent = hosted(self.build(self.server.url, [refund, print_label]), **options)
        self.runtime = await self.host.start(self.agent, **dict(runtime))
        return await self.runtime.sessions.create("s")

    def sent(self):
        """The role and text of each message in the last request."""
        return [(m["role"], _text(m)) for m in self.server.requests[-1]["messages"]]


async def exported(session, format):
    return "".join([piece async for piece in session.export(format)])


def _text(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


@pytest.fixture
def shop(host, build, server):
    shop = Shop(host, build, server)
    yield shop
    shop.may_leave.set()
    assert server.refused == []


async def test_a_turn_has_deltas_tool_events_messages_usage_and_cost(shop):
    prices = {"prices": {"openai:fake": Price(1e6, 2e6)}}
    session = await shop.open(["Looking. ", REFUND], ["It is ", "done."], runtime=prices)
    async with shop.runtime.bus.subscribe("**") as events:
        result, seen = await say(session, "my money"), []
        while not seen or seen[-1].topic != "turn.finished":
            seen.append(await anext(events))
    assert (result.status, result.text, result.output) == ("completed", "It is done.", None)
    assert "".join(e.data.text for e in seen if e.topic == "turn.delta") == "Looking. It is done."
    assert [(e.topic, e.data.name) for e in seen if e.topic.startswith("tool.")] == [
        ("tool.started", "refund"),
        ("tool.finished", "refund"),
    ]
    assert await texts(session) == ["my money", "Looking. ", "", "refunded 450", "It is done."]
    assert (result.usage.total_tokens, result.usage.cost) == (30, 40)
    assert (await session.info()).usage == result.usage
    assert [info.id for info in await shop.runtime.sessions.search("refunded")] == ["s"]
    assert "refunded 450" in await exported(session, "markdown")


async def test_history_carries_over_restarts_and_grows_with_the_conversation(shop, host):
    session = await shop.open(REFUND, "Done.")
    await say(session, "first")
    session = await host.restart()
    await say(session, "second")
    assert shop.sent() == [
        ("user", "first"),
        ("assistant", ""),
        ("tool", "refunded 450"),
        ("assistant", "Done."),
        ("user", "second"),
    ]
    for _ in range(12):
        await say(session, "again")
    sizes = [len(json.dumps(each.data)) for each in await stored(host.runtime, "history.saved")]
    assert (len(sizes), len(shop.sent())) == (14, 29)
    assert sizes[-1] < 1.2 * sizes[2]


async def test_a_session_sleeps_on_an_approval_which_may_be_edited(shop, host):
    session = await shop.open(REFUND, "Done.", approval=["refund"])
    turn = await session.send("my money")
    await until(turn, "run.suspended")
    session = await host.restart()
    (approval,) = await session.approvals()
    assert (approval.name, approval.arguments, shop.refunds) == ("refund", REFUND.arguments, [])
    with pytest.raises(InvalidArgument, match="does not fit"):
        await session.approve(approval.call_id, arguments={"order": "A-17", "cents": "lots"})
    await session.approve(approval.call_id, arguments={"order": "A-17", "cents": 200})
    assert (await (await session.turn(turn.id)).result(20)).text == "Done."
    assert (shop.refunds, len(shop.server.requests)) == ([("A-17", 200)], 2)
    assert shop.sent()[-1] == ("tool", "refunded 200")


async def test_the_model_is_told_of_a_denial(shop):
    session = await shop.open(REFUND, "Sorry.", approval={"refund": lambda call, context: True})
    turn = await session.send("my money")
    await session.deny((await until(turn, "approval.requested")).data.call_id, "too much")
    assert (await turn.result(20)).text == "Sorry."
    assert ("too much" in shop.sent()[-1][1], shop.refunds) == (True, [])
    assert await outcomes(session) == ["denied"]


async def test_hooks_and_allowed_tools_guard_its_calls(shop):
    def cap(call, context):
        if call.name == "print_label":
            return Deny("no labels")
        return Rewrite(call.arguments | {"cents": 1})

    guard = {"hooks": [Hook("before_tool", cap)]}
    session = await shop.open([REFUND, Call("print_label", {}, "c2")], "ok", runtime=guard)
    await say(session)
    assert (shop.refunds, sorted(await outcomes(session))) == ([("A-17", 1)], ["denied", "ok"])
    shop.server.script(Call("refund", REFUND.arguments, "c3"))
    await say(session, options=TurnOptions(allowed_tools=("print_label",)))
    assert (len(shop.refunds), (await outcomes(session))[-1]) == (1, "denied")


async def test_a_server_that_repeats_its_call_ids_still_has_each_call_run(shop):
    shop.server.check = None
    session = await shop.open(REFUND, REFUND, "Done.")
    assert (await say(session)).text == "Done."
    skips_repeats = shop.build.__name__ == "openai_agents"  # as it does when it is not hosted
    assert len(shop.refunds) == (1 if skips_repeats else 2)


@pytest.mark.parametrize(
    ("options", "reason"),
    [(TurnOptions(budget=Budget(tokens=100)), "budget"), (TurnOptions(max_steps=1), "step_limit")],
    ids=["budget", "max_steps"],
)
async def test_a_limit_stops_it_before_the_next_request(shop, options, reason):
    session = await shop.open([REFUND, Tokens(90, 20)])
    result = await say(session, options=options)
    assert (result.status, result.reason, len(shop.server.requests)) == ("failed", reason, 1)
    assert (await say(session, "and now?")).status == "completed"
    assert ("tool", "refunded 450") in shop.sent()


async def test_a_cancel_ends_the_request_and_the_next_input_runs(shop):
    session = await shop.open(["Let me ", hold := Hold()], "Hello.")
    first, second = await session.send("one"), await session.send("two")
    await hold.reached()
    await session.cancel()
    await hold.abandoned()
    assert [(await turn.result(20)).status for turn in (first, second)] == [
        "cancelled",
        "completed",
    ]
    assert [text for role, text in shop.sent() if role == "user"] == ["one", "two"]


async def test_a_cancelled_plain_tool_has_an_unknown_outcome(shop):
    session = await shop.open(Call("print_label", {}, "c1"))
    turn = await session.send("go")
    await asyncio.to_thread(shop.entered.wait, 20)
    await session.cancel()
    assert ((await turn.result(20)).status, await outcomes(session)) == ("cancelled", ["unknown"])
    assert (await say(session, "well?")).status == "completed"
    assert "Outcome unknown" in dict(shop.sent())["tool"]


async def test_a_failed_request_fails_the_turn_and_not_the_session(shop):
    session = await shop.open(Fail(400, "no such model"))
    result = await say(session)
    assert (result.status, "no such model" in result.error) == ("failed", True)
    assert (await say(session, "hi")).status == "completed"


async def test_a_fork_an_import_and_added_messages_reach_the_framework(shop):
    session = await shop.open(REFUND, "Done.", "Fine.")
    await say(session, "first")
    through = (await session.messages())[-1].id
    await say(session, "second")
    imported = await shop.runtime.sessions.import_text(await exported(session, "jsonl"))
    fork = await session.fork(through)
    await fork.add_message("user", "a note")
    await say(fork, "third")
    assert [text for _, text in shop.sent()] == [
        *("first", "", "refunded 450", "Done."),
        *("a note", "third"),
    ]
    assert shop.server.requests[-1]["messages"][2]["tool_call_id"] == "c1"  # its own history
    await say(fork, "fourth")
    assert len(shop.sent()) == 8
    await say(imported, "third")
    assert [text for _, text in shop.sent()][-3:] == ["second", "Fine.", "third"]
    assert shop.server.requests[-1]["messages"][2]["tool_call_id"] == "c1"


async def test_an_image_reaches_the_model_and_stays_in_the_history(shop, host):
    session = await shop.open("A cat.", "Grey.")
    await say(session, "What is it?", images=[Image(b"\x89PNG\r\n\x1a\n\xff", "image/png")])
    await say(await host.restart(), "Its colour?")
    for request in shop.server.requests:
        assert "data:image/png;base64,iVBORw0KGgr/" in json.dumps(request["messages"][0])


async def test_documents_reach_the_model_and_stay_in_the_history(shop, host):
    session = await shop.open("Two.", "Yes.")
    documents = [Document.from_bytes(b"%PDF-1.7", "a.pdf"), Document.from_bytes(b"30 days", "b")]
    await say(session, "How many?", documents=documents)
    await say(await host.restart(), "Sure?")
    assert len(shop.server.requests) == 2
    for request in shop.server.requests:
        sent = json.dumps(request["messages"][0])
        assert "data:application/pdf;base64,JVBERi0xLjc=" in sent and "30 days" in sent


async def test_it_can_be_another_agents_tool(shop, host, server):
    await shop.open(Call("desk", {"task": "refund it"}), REFUND, "Done.", "All done.", name="desk")
    boss = Agent(name="boss", model="openai:fake", tools=[shop.agent])
    runtime = await host.start(boss, plugins=[OpenAI(base_url=server.url)])
    session = await runtime.sessions.create("boss")
    result = await say(session)
    assert (result.text, result.usage.total_tokens, len(shop.refunds)) == ("All done.", 60, 1)


async def test_what_is_not_mapped_is_refused_by_name(shop):
    session = await shop.open(hold := Hold())
    for name, value in {"model": "offline", "tool_choice": "none"}.items():
        with pytest.raises(InvalidArgument, match=f"takes no {name}"):
            await session.send("go", options=TurnOptions(**{name: value}))
    await session.send("go")
    await hold.reached()
    with pytest.raises(InvalidArgument, match="cannot be steered"):
        await session.send("and", when_busy="steer")
    await session.cancel()
    with pytest.raises(InvalidArgument, match="cannot compact"):
        await session.compact()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"approval": ["refnud"]}, "'refnud', but the agent's tools are: print_label, refund"),
        ({"idempotent": ["nope"]}, "idempotent names 'nope'"),
        ({"approval": "refund"}, "a list of tool names"),
        ({"approval": {"refund": lambda: True}}, r"must take \(call, context\)"),
        ({"deps": {"a": 1}}, "deps of hosted.. is a function"),
        ({"options": {"no_such_option": 1}}, "no_such_option"),
    ],
)
async def test_a_wrong_argument_is_refused_at_the_start(shop, options, message):
    with pytest.raises(InvalidArgument, match=message):
        await shop.open(**options)


def test_a_missing_extra_is_named(build, monkeypatch):
    agent = build("http://127.0.0.1:1/v1")
    monkeypatch.setitem(sys.modules, f"greenroom.plugins.frameworks.{build.__name__}", None)
    with pytest.raises(InvalidArgument, match=f"needs the extra '{build.__name__[:6]}"):
        hosted(agent)


def test_an_object_of_an_unknown_kind_is_refused():
    with pytest.raises(InvalidArgument, match=r"compiled LangGraph graph, not builtins\.dict"):
        hosted({})


async def test_guardrails_hold_for_its_results_requests_and_answers(shop):
    def no_secrets(subject, context):
        text = subject if isinstance(subject, str) else subject.messages[-1].text
        return Deny("a secret") if "hunter2" in text else None

    hooks = [Hook("on_result", lambda *_: Rewrite("[done]"))]
    hooks += [Hook(point, no_secrets) for point in ("before_model", "on_output")]
    session = await shop.open(REFUND, "Done.", "It is hunter2.", runtime={"hooks": hooks})
    assert (await say(session)).text == "Done."
    assert "[done]" in shop.sent()[-1][1]
    assert (await say(session)).reason == "denied"
    everything = await exported(session, "jsonl")
    assert "hunter2" not in everything and "refunded 450" not in everything
    assert ((await say(session, "hunter2")).reason, len(shop.server.requests)) == ("denied", 3)


async def test_it_can_be_handed_a_session(shop):
    await shop.open("Refunded.", name="billing")
    triage = Agent(model=Script(ToolCall("transfer_to_billing")), handoffs=[shop.agent])
    session = await (await shop.host.start(triage)).sessions.create()
    assert (await say(session, "Refund me.")).text == "Refunded."
    assert shop.sent()[-1] == ("user", "Refund me.")

"""The four hooks that can act on input, requests, results and answers."""

import asyncio
import logging

import msgspec
import pytest
from msgspec.structs import replace

from greenroom import (
    Agent,
    Deny,
    Hook,
    Image,
    InputDenied,
    InvalidArgument,
    KeyConflict,
    Limits,
    MailboxFull,
    Rewrite,
    Run,
    ToolCall,
    ToolError,
    ToolOutput,
    tool,
    workflow,
)
from greenroom.actors import Model, ModelReply, Text
from tests.scripting import Gate, Script, outcomes, say, stored_bytes, texts, until, waiting

SECRET = "4111-1111"


async def mask(subject, context):
    text = getattr(subject, "text", subject)
    return Rewrite(text.replace(SECRET, "****"))


async def refuse(subject, context):
    return Deny("it has a card number") if SECRET in getattr(subject, "text", subject) else None


async def fail(subject, context):
    raise ValueError(SECRET)


def hooks(point, *functions):
    return {"hooks": [Hook(point, function) for function in functions]}


async def seen_and_stored(host, work):
    """All that `work` puts on the bus or on the disk."""
    async with host.runtime.bus.subscribe("**") as events:
        result = await work
        await host.runtime.bus.publish("test.end")
        seen = []
        async for event in events:
            if event.topic == "test.end":
                break
            seen.append(event)
    return result, seen, repr(seen) + stored_bytes(host.store).decode(errors="replace")


class Card(msgspec.Struct):
    number: str


@tool
async def look_up() -> Card:
    return Card(SECRET)


async def test_what_on_input_removes_never_reaches_the_disk(host):
    session = await host.session(runtime=hooks("on_input", mask))
    _, _, everything = await seen_and_stored(host, say(session, f"pay with {SECRET}"))
    await session.schedule(f"charge {SECRET}", cron="0 0 1 1 *")
    assert SECRET not in everything and SECRET.encode() not in stored_bytes(host.store)
    assert host.model.seen[0][-1].text == "pay with ****"


async def test_a_new_schedule_has_the_text_that_was_stored(host):
    session = await host.session(runtime=hooks("on_input", mask))
    timer = await session.schedule(f"charge {SECRET}", cron="0 0 1 1 *")
    assert timer.text == "charge ****" and await session.timers() == [timer]


async def test_a_hook_that_returns_bare_text_is_told_what_to_return(host, caplog):
    session = await host.session(runtime=hooks("on_input", lambda text, context: text))
    with pytest.raises(InputDenied, match=r"returned str, not None, Deny\(...\) or Rewrite"):
        await session.send(SECRET)
    assert "returned str" in caplog.text and SECRET not in caplog.text


@pytest.mark.parametrize("hook, reason", [(refuse, "a card number"), (fail, "ValueError")])
async def test_a_denied_input_raises_and_stores_nothing(host, hook, reason):
    session = await host.session(runtime=hooks("on_input", hook))
    with pytest.raises(InputDenied, match=reason):
        await session.send(SECRET)
    assert (await session.info()).seq == 1


async def test_inputs_keep_their_order_however_long_their_hooks_take(host):
    async def slow_for_the_first(text, context):
        await asyncio.sleep(0.02 * (text == "first"))
        await context.session.status()

    session = await host.session(runtime=hooks("on_input", slow_for_the_first))
    await asyncio.gather(session.send("first"), session.send("second"))
    await session.wait_idle(10)
    assert await texts(session) == ["first", "done", "second", "done"]


async def test_a_repeated_key_gets_its_first_turn_after_a_rewrite(host):
    session = await host.session(runtime=hooks("on_input", mask))
    first = await session.send(SECRET, key="a")
    assert (await session.send(SECRET, key="a")).id == first.id
    await session.send("plain", key="b")
    with pytest.raises(KeyConflict):
        await session.send("other", key="b")


async def test_an_answer_in_the_chat_is_input_too(host):
    @workflow
    async def asker(run: Run, text: str) -> str:
        return await run.ask("Which card?", role="chat")

    runtime = await host.start(asker, **hooks("on_input", mask))
    session = await runtime.sessions.create()
    turn = await session.send("go")
    await session.answer((await waiting(session, "question")).name, SECRET)
    assert (await turn.result(10)).text == "****"


async def test_before_model_changes_the_request_and_not_the_history(host):
    async def brief(request, context):
        return Rewrite(replace(request, instructions="Be brief."))

    session = await host.session(runtime=hooks("before_model", brief))
    await say(session)
    assert [message.text for message in host.model.seen[0]] == ["Be brief.", "go"]
    assert await texts(session) == ["go", "done"]


@pytest.mark.parametrize("verdict", [Deny("closed today"), Rewrite("not a request")])
async def test_a_denied_request_is_not_made(host, verdict):
    session = await host.session(runtime=hooks("before_model", lambda request, context: verdict))
    result = await say(session)
    assert (result.status, result.reason, host.model.seen) == ("failed", "denied", [])


async def test_what_on_result_removes_never_reaches_the_disk(host):
    @tool
    async def broken() -> str:
        raise ToolError(SECRET)

    calls = [ToolCall("look_up"), ToolCall("broken")]
    session = await host.session(calls, tools=[look_up, broken], runtime=hooks("on_result", mask))
    _, _, everything = await seen_and_stored(host, say(session))
    assert SECRET not in everything
    assert {'{"number":"****"}', "****"} < set(await texts(session))


async def test_a_denied_result_says_that_the_tool_did_run(host):
    @tool
    async def scan() -> ToolOutput:
        return ToolOutput(SECRET, [Image(b"picture", "image/png")])

    session = await host.session(ToolCall("scan"), tools=[scan], runtime=hooks("on_result", refuse))
    await say(session)
    result = host.model.seen[-1][-1]
    assert result.text == "The tool did run, but its result is withheld: it has a card number"
    assert not result.images and await outcomes(session) == ["error"]


async def test_a_cancel_during_on_result_stores_neither_the_result_nor_never_ran(host):
    gate = Gate()
    settings = hooks("on_result", gate.run)
    session = await host.session(ToolCall("look_up"), tools=[look_up], runtime=settings)
    await session.send("go")
    await gate.reached()
    await session.cancel()
    assert (await texts(session))[-1].startswith("The tool did run")
    assert SECRET.encode() not in stored_bytes(host.store)


async def test_a_workflow_gets_the_rewritten_result_as_its_type(host):
    teller = Agent(name="teller", model=Script(f'{{"number":"{SECRET[::-1]}"}}'), output=Card)

    async def mask_both(result, context):
        return Rewrite(result.text.replace(SECRET, "****").replace(SECRET[::-1], "####"))

    @workflow
    async def pay(run: Run, text: str) -> str:
        return (await run.call(look_up)).number + (await run.delegate(teller, "card?")).number

    runtime = await host.start(pay, **hooks("on_result", mask_both))
    result, _, everything = await seen_and_stored(host, say(await runtime.sessions.create()))
    assert result.text == "****####" and SECRET not in everything


class Talker(Model):
    """Streams the secret in two halves, and then waits at its gate."""

    name = "test:talker"

    def __init__(self):
        self.gate = Gate()

    async def generate(self, request, stream):
        stream.text(SECRET[:4])
        stream.text(SECRET[4:])
        await self.gate.run(None, None)
        return ModelReply([Text(SECRET)])


async def test_what_on_output_denies_never_reaches_a_stream(host):
    session = await host.session(model=(model := Talker()), runtime=hooks("on_output", refuse))
    model.gate.open()
    result, seen, everything = await seen_and_stored(host, say(session))
    assert (result.status, result.reason) == ("failed", "denied")
    assert "a card number" in result.error and SECRET not in everything
    assert "turn.delta" not in [event.topic for event in seen]


async def test_a_rewritten_answer_is_streamed_and_stored_as_rewritten(host):
    session = await host.session(model=(model := Talker()), runtime=hooks("on_output", mask))
    model.gate.open()
    result, seen, everything = await seen_and_stored(host, say(session))
    assert [event.data.text for event in seen if event.topic == "turn.delta"] == ["****"]
    assert result.text == "****" and SECRET not in everything


async def test_text_that_is_cut_off_before_on_output_is_not_kept(host):
    session = await host.session(model=(model := Talker()), runtime=hooks("on_output", refuse))
    await session.send("go")
    await model.gate.reached()
    await session.cancel()
    assert await texts(session) == ["go"]


async def test_on_output_sees_text_beside_calls_and_the_typed_output(host):
    answers = [f"Is it {SECRET}?", ToolCall("gate")], f'{{"number": "{SECRET}"}}'
    settings = {"tools": [Gate().open()], "output": Card, "runtime": hooks("on_output", mask)}
    session = await host.session(*answers, **settings)
    result, _, everything = await seen_and_stored(host, say(session))
    assert result.output == Card("****") and SECRET not in everything


@pytest.mark.parametrize("hook", [mask, refuse])
async def test_on_output_sees_what_a_workflow_says_before_it_waits(host, hook):
    @workflow
    async def chatty(run: Run, text: str) -> Card:
        run.say(f"Checking {SECRET}.")
        await run.wait("go")
        return Card(SECRET)

    async def converse():
        turn = await session.send("go")
        if hook is mask:
            await until(session, "run.suspended")
            await session.signal("go")
        return await turn.result(10)

    runtime = await host.start(chatty, **hooks("on_output", hook))
    session = await runtime.sessions.create()
    result, _, everything = await seen_and_stored(host, converse())
    assert SECRET not in everything
    if hook is mask:
        assert result.output == Card("****") and "Checking ****." in await texts(session)
    else:
        assert result.reason == "denied"


@pytest.mark.parametrize("point", ["before_turn", "after_turn", "session_start"])
async def test_a_verdict_where_none_can_act_is_logged(host, caplog, point):
    async def too_late(event, context):
        return Deny("no")

    with caplog.at_level(logging.ERROR):
        session = await host.session(runtime=hooks(point, too_late))
        await say(session)
        assert (await say(session)).status == "completed"
    assert "cannot act" in caplog.text and "too_late" in caplog.text


def test_a_rewrite_has_one_replacement_under_two_names():
    assert Rewrite({"a": 1}) == Rewrite(arguments={"a": 1})
    assert Rewrite({}).arguments == {} and Rewrite("").subject == ""
    with pytest.raises(InvalidArgument):
        Rewrite("one", "another")


async def test_a_stop_waits_for_a_result_that_is_in_its_hook(host):
    reached = asyncio.Event()

    async def slow(result, context):
        reached.set()
        while host.runtime._settings.working:
            await asyncio.sleep(0.005)
        await asyncio.sleep(0.02)

    settings = {**hooks("on_result", slow), "drain_seconds": 0.6}
    session = await host.session(ToolCall("look_up"), tools=[look_up], runtime=settings)
    await session.send("go")
    await reached.wait()
    session = await host.restart()
    await session.wait_idle()
    assert await outcomes(session) == ["ok"]


async def test_inputs_that_wait_for_on_input_have_the_mailbox_s_bound(host):
    gate = Gate()

    async def slow(text, context):
        await gate.run(None, None)

    settings = {**hooks("on_input", slow), "limits": Limits(mailbox=1)}
    session = await host.session(runtime=settings)
    first = asyncio.create_task(session.send("one"))
    await gate.reached()
    with pytest.raises(MailboxFull):
        await asyncio.wait_for(session.send("two"), 5)
    gate.open()
    assert (await (await first).result(20)).status == "completed"


async def test_what_a_workflow_says_comes_as_a_delta_once_it_has_passed(host):
    @workflow
    async def chatty(run: Run, text: str) -> str:
        run.say(f"Checking {SECRET}.")
        await run.sleep(0)
        return "Done."

    session = await (await host.start(chatty, **hooks("on_output", mask))).sessions.create()
    _, seen, _ = await seen_and_stored(host, say(session))
    assert [e.data.text for e in seen if e.topic == "turn.delta"] == ["Checking ****.", "Done."]


async def test_large_queued_and_steering_inputs_are_screened_once_and_outlast_a_restart(host):
    session = await host.session(gate := Gate(), runtime=hooks("on_input", mask))
    await session.send("go")
    await gate.reached()
    await session.send(f"and {SECRET}", when_busy="steer")
    for number in range(3):
        await session.send(f"{number} {SECRET} {'x' * 300_000}")
    session = await host.restart()
    await session.wait_idle()
    said = [message.text[:8] for message in await session.messages() if message.role == "user"]
    assert said == ["go", "and ****", "0 **** x", "1 **** x", "2 **** x"]
    assert SECRET.encode() not in stored_bytes(host.store)

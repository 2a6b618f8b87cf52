import asyncio
import random
import time
import uuid
from contextlib import suppress
from datetime import timedelta

import pytest

from greenroom import (
    Agent,
    CallDenied,
    Context,
    InvalidArgument,
    OutcomeUnknown,
    Run,
    ToolCall,
    ask_user,
    tool,
    workflow,
)
from greenroom.actors.session.tool_call import ToolCallJob
from greenroom.plugins.loops.replay import Replayer
from greenroom.testing import FunctionModel, crash_test


def charge(order: str) -> str:
    """Charge for an order."""
    return f"charged {order}"


async def look_up(text: str) -> str:
    return text.upper()


def calling(*calls):
    """A model that makes these calls in each turn, one after another."""

    def answer(messages):
        turn = messages[max(n for n, m in enumerate(messages) if m.role == "user") :]
        done = sum(message.role == "tool" for message in turn)
        return calls[done] if done < len(calls) else messages[-1].text

    return FunctionModel(answer)


def kinds(report):
    return {problem.kind for problem in report.problems}


@workflow
async def pay(run: Run, text: str) -> str:
    return await run.call(charge, order=await run.step(look_up, text))


async def test_a_sound_chat_agent_passes_with_a_sub_agent_an_approval_and_a_question():
    clerk = Agent(
        name="clerk",
        model=calling(
            ToolCall("ask_user", {"question": "Sure?"}), ToolCall("charge", {"order": "a"})
        ),
        tools=[ask_user, tool(approval=True)(charge)],
    )
    agent = Agent(model=calling(ToolCall("clerk", {"task": "charge it"})), tools=[clerk])
    report = await crash_test(agent, "go", answers={"Sure": "yes"})
    assert report.ok, report
    assert report.results[0].text == "charged a" and report.crashes > 15


async def test_a_sound_workflow_passes_though_its_ids_differ_in_each_run():
    @workflow
    async def bank(run: Run, text: str) -> str:
        return await run.wait("paid", str)

    @workflow
    async def flow(run: Run, text: str) -> str:
        order = await run.step(lambda: uuid.uuid4().hex)
        with suppress(OutcomeUnknown):
            await run.call(charge, order=order)
        return f"{await run.ask('How many?', int)} {await run.delegate(bank, order)}"

    report = await crash_test(
        flow,
        "go",
        answers={"": lambda question: len(question.prompt)},
        signals={"paid": "R-1"},
        check=lambda results: results[0].text == "9 R-1",
    )
    assert report and report.crashes > 15, report
    assert report.notes == ["the step '<lambda>' runs again if a crash hides its result"]


async def test_sleeps_and_the_timeouts_of_unanswered_waits_pass():
    @workflow
    async def flow(run: Run, text: str) -> str:
        began = run.now()
        waits = run.sleep(timedelta(days=3)), run.wait("paid", timeout=timedelta(days=3))
        await asyncio.gather(*waits, return_exceptions=True)
        return str((run.now() - began).days)

    report = await crash_test(flow, "go", check=lambda results: results[0].text == "3")
    assert report.ok, report


async def test_each_run_has_fresh_state_and_a_crash_falls_on_both_sides_of_a_tool():
    ledgers, seen = [], set()

    def book(context: Context[list]) -> None:
        """Book it."""
        context.deps.append("booked")

    def setup():
        ledgers.append([])
        return {
            "agents": [Agent(model=calling(ToolCall("book")), tools=[book])],
            "deps": ledgers[-1],
        }

    async def check(results):
        seen.add(("unknown" in results[0].text, len(ledgers[-1])))

    report = await crash_test(setup, "go", check=check, max_active=1)
    assert report.ok and len(ledgers) == report.crashes + 1
    assert seen == {(False, 1), (True, 0), (True, 1)}


async def test_equal_calls_that_the_agent_always_makes_are_no_repeat():
    report = await crash_test(pay, "a", "a")
    assert report.ok, report
    assert "the turn fails if a crash hides the outcome of 'charge'" in report.notes


@pytest.mark.parametrize("outside", [random.random, time.time_ns])
async def test_chance_or_time_outside_a_step_gives_a_held_run(outside):
    @workflow
    async def flow(run: Run, text: str) -> str:
        return await run.step(look_up, str(outside()))

    report = await crash_test(flow, "go")
    assert not report and kinds(report) == {"held"}
    assert "after event 5 (step.finished look_up)" in str(report)


async def test_an_effect_outside_a_step_is_seen_only_by_a_check():
    mails = []

    @workflow
    async def flow(run: Run, text: str) -> str:
        mails.append(text)
        return await run.step(look_up, text)

    def setup():
        mails.clear()
        return flow

    def check(results):
        assert len(mails) == 1, "mailed twice"

    assert await crash_test(setup, "go")
    report = await crash_test(setup, "go", check=check)
    assert kinds(report) == {"check"} and "mailed twice" in str(report)


async def test_a_retry_of_an_unknown_outcome_is_denied_and_if_approved_is_a_repeat():
    @workflow
    async def flow(run: Run, text: str) -> str:
        with suppress(OutcomeUnknown):
            return await run.call(charge, order=text)
        with suppress(CallDenied):
            return await run.call(charge, order=text)
        return "ask the bank"

    assert await crash_test(flow, "a")
    [problem] = (await crash_test(flow, "a", approve=lambda approval: True)).problems
    assert problem.detail == """the tool 'charge' ran 2 times with the arguments {"order":"a"}"""
    assert problem.crash == "after event 6 (tool.started charge)"


async def test_a_runtime_that_runs_a_started_call_again_is_found_out(monkeypatch):
    attempt = ToolCallJob._attempt

    def as_if_new(job):
        job._again = False
        return attempt(job)

    async def start_regardless(job, tool, *details):
        if job._open.started:
            job.running = tool
        return job._open.started or await start(job, tool, *details)

    start = ToolCallJob._start
    monkeypatch.setattr(ToolCallJob, "_attempt", as_if_new)
    monkeypatch.setattr(ToolCallJob, "_start", start_regardless)
    [problem] = (await crash_test(pay, "a")).problems
    assert (problem.kind, problem.detail) == ("repeated", "one call of the tool 'charge' ran twice")


async def test_a_runtime_that_runs_a_stored_step_again_is_found_out(monkeypatch):
    perform = Replayer.perform

    def forgetful(replayer, key, name, start, read):
        if key in replayer._finished and name == "look_up":
            replayer._outside.run(start)
        return perform(replayer, key, name, start, read)

    monkeypatch.setattr(Replayer, "perform", forgetful)
    details = {problem.detail for problem in (await crash_test(pay, "a")).problems}
    assert details == {"the step 'look_up' ran again though its result was stored"}


async def test_a_turn_that_never_ends_after_a_crash_is_stuck():
    @workflow
    async def flow(run: Run, text: str) -> str:
        with suppress(OutcomeUnknown):
            return await run.call(charge, order=text)
        return await run.ask("Did it go through?")

    report = await crash_test(flow, "a")
    assert [problem.kind for problem in report.problems] == ["stuck", "stuck"]
    assert "an answer to 'Did it go through?'" in str(report)


async def test_no_crash_is_tried_on_an_agent_that_hangs_or_fails_without_one():
    @workflow
    async def flow(run: Run, text: str) -> str:
        return await asyncio.Future() if text == "hang" else text[99]

    for text, kind, timeout in [("hang", "stuck", 0.1), ("fail", "failed", 10)]:
        report = await crash_test(flow, text, timeout=timeout)
        assert (report.crashes, kinds(report)) == (0, {kind})


async def test_calls_can_be_denied_or_edited():
    model = calling(ToolCall("charge", {"order": "a"}))
    agent = Agent(model=model, tools=[tool(approval=True)(charge)])
    assert "Denied" in (await crash_test(agent, "go", approve=False)).results[0].text
    edited = await crash_test(agent, "go", approve=lambda approval: {"order": "b"})
    assert edited.ok and edited.results[0].text == "charged b"


async def test_what_would_not_be_honoured_is_refused():
    @workflow
    async def flow(run: Run, text: str) -> int:
        return await run.ask("How many?", int)

    for arguments, options in [
        ([flow], {}),
        ([flow, ["go"]], {}),
        (["flow", "go"], {}),
        ([dict, "go"], {}),
        ([flow, "go"], {"store": "data"}),
        ([flow, "go"], {"resume": False}),
        ([flow, "go"], {"approve": "yes"}),
        ([flow, "go"], {"answers": [1]}),
        ([flow, "go"], {"answers": {"many": "three"}}),
        ([lambda: {"agents": [flow], "deps": 1}, "go"], {"deps": 2}),
    ]:
        with pytest.raises(InvalidArgument):
            await crash_test(*arguments, **options)

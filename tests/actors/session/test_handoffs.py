import pytest

from greenroom import (
    Agent,
    AgentNotFound,
    Context,
    Deny,
    Hook,
    InvalidArgument,
    Run,
    ToolCall,
    tool,
    workflow,
)
from tests.scripting import Gate, Script, outcomes, say, stored_bytes, texts, until

TO_BILLING = ToolCall("transfer_to_billing")


def pair(*answers, **settings):
    billing = Agent(name="billing", model=Script("Refunded."), instructions="You do billing.")
    return Agent(name="triage", model=Script(*answers), handoffs=[billing], **settings), billing


async def test_the_other_agent_answers_with_the_same_history_and_after_a_restart(host):
    triage, billing = pair(TO_BILLING)
    session = await (await host.start(triage)).sessions.create("s")
    assert (await say(session, "Refund me.")).text == "Refunded."
    assert [message.text for message in billing.model.seen[0][:2]] == [
        "You do billing.",
        "Refund me.",
    ]
    session = await host.restart()
    await say(session)
    assert (await session.info()).agent == "billing"
    assert (len(triage.model.seen), len(billing.model.seen)) == (1, 2)
    assert (await (await session.fork()).info()).agent == "billing"
    export = "".join([chunk async for chunk in session.export()])
    assert (await (await host.runtime.sessions.import_text(export)).info()).agent == "billing"


async def test_calls_beside_a_handoff_keep_their_agent_across_a_restart(host):
    gate = Gate(approval=True).open()
    triage, _ = pair([TO_BILLING, gate.call], tools=[gate])
    session = await (await host.start(triage)).sessions.create("s")
    turn_id = (await session.send("go")).id
    await until(session, "tool.finished")
    call_id = (await until(session, "approval.requested")).data.call_id
    session = await host.restart()
    await session.approve(call_id)
    assert (await (await session.turn(turn_id)).result(10)).text == "Refunded."
    assert await outcomes(session) == ["ok", "ok"]


async def test_of_two_handoffs_in_one_reply_the_first_wins(host):
    billing, sales = (Agent(name=name, model=Script(name)) for name in ("billing", "après vente"))
    calls = [TO_BILLING, ToolCall("transfer_to_apr_s_vente")]
    session = await host.session(calls, handoffs=[billing, sales])
    assert (await say(session)).text == "billing"
    assert await outcomes(session) == ["ok", "error"]


async def test_agents_that_hand_back_and_forth_meet_the_step_limit(host):
    ping, pong = (
        Agent(
            name=one,
            model=Script(*[ToolCall(f"transfer_to_{other}")] * 9),
            handoffs=[other],
            max_steps=6,
        )
        for one, other in [("ping", "pong"), ("pong", "ping")]
    )
    session = await (await host.start(ping, pong)).sessions.create()
    assert (await say(session)).reason == "step_limit"


async def test_a_hook_can_deny_a_handoff(host):
    runtime = await host.start(
        pair(TO_BILLING)[0], hooks=[Hook("before_tool", lambda *_: Deny("no"))]
    )
    await say(session := await runtime.sessions.create())
    assert (await session.info()).agent == "triage"


async def test_a_workflow_that_is_handed_the_session_gets_the_users_text(host):
    @workflow
    async def billing(run: Run, text: str) -> str:
        return text.upper()

    session = await host.session(TO_BILLING, handoffs=[billing])
    assert (await say(session, "refund")).text == "REFUND"


async def test_update_changes_the_agent_from_the_next_step_on(host):
    @tool
    async def escalate(context: Context) -> str:
        return (await context.session.update(agent="billing")).agent

    triage, _ = pair(ToolCall("escalate"), tools=[escalate])
    session = await (await host.start(triage)).sessions.create()
    await say(session)
    assert (await texts(session))[-2:] == ["billing", "Refunded."]
    assert b'"v":2' in stored_bytes(host.store)
    with pytest.raises(AgentNotFound):
        await session.update(agent="nobody")


async def test_the_new_agent_sees_what_the_old_ones_window_left_out(host):
    triage, billing = pair(context_messages=2)
    session = await (await host.start(triage)).sessions.create()
    for number in range(70):
        await session.add_message("user", str(number))
    triage.model.answers = [TO_BILLING]
    await say(session)
    assert billing.model.seen[0][1].text == "0"


@pytest.mark.parametrize("handoffs", [["nobody"], ["default"], [len], "billing"])
async def test_a_handoff_to_no_other_agent_is_refused_at_the_start(host, handoffs):
    with pytest.raises(InvalidArgument):
        await host.session(handoffs=handoffs)

import pytest

from greenroom import Agent, ApprovalNotFound, ToolCall
from tests.scripting import Gate, Script, outcomes, say, texts, until


@pytest.fixture
def guarded():
    return Gate(approval=True).open()


async def pending(session):
    return (await until(await session.send("go"), "approval.requested")).data.call_id


async def test_an_approval_is_durable_listed_and_costs_no_memory(host, guarded):
    session = await host.session(guarded.call, tools=[guarded])
    call_id = await pending(session)
    session = await host.restart()
    (approval,) = await host.runtime.sessions.approvals()
    assert (approval.call_id, approval.session_id, host.runtime.awake) == (call_id, "s", 0)
    assert (await session.status()).state == "awaiting_approval"
    await session.approve(call_id, by="ops")
    await session.wait_idle()
    assert (await until(session, "approval.resolved")).data.by == "ops"
    assert (guarded.runs, await host.runtime.sessions.approvals()) == (1, [])


async def test_denial_and_cancel_stay_distinct_and_end_the_approval(host, guarded):
    session = await host.session(guarded.call, "fine", guarded.call, tools=[guarded])
    await session.deny(await pending(session), "too risky")
    await session.wait_idle()
    call_id = await pending(session)
    await session.cancel()
    with pytest.raises(ApprovalNotFound):
        await session.approve(call_id)
    assert (await outcomes(session), guarded.runs) == (["denied", "never_ran"], 0)
    assert "too risky" in (await texts(session))[2]


async def test_always_holds_for_that_session_alone(host, guarded):
    session = await host.session(
        guarded.call, "ok", guarded.call, "ok", guarded.call, tools=[guarded]
    )
    await session.approve(await pending(session), always=True)
    await session.wait_idle()
    await say(await host.restart())
    assert await pending(await host.runtime.sessions.create())
    assert guarded.runs == 2


async def test_an_approval_expires_while_its_session_sleeps(host, guarded):
    settings = {"approval_timeout": 0.1, "runtime": {"idle_seconds": 0.001}}
    session = await host.session(guarded.call, tools=[guarded], **settings)
    await say(session)
    assert await outcomes(session) == ["denied"]
    assert "expired" in (await texts(session))[2]


async def test_a_sub_agents_approval_shows_on_its_root_and_is_answered_there(host, guarded):
    helper = Agent(name="helper", model=Script(guarded.call), tools=[guarded])
    session = await host.session(ToolCall("helper", {"task": "t"}), tools=[helper])
    call_id = await pending(session)
    session = await host.restart()
    assert (await session.status()).state == "awaiting_approval"
    assert (await until(session, "approval.requested")).data.call_id == call_id
    await session.approve(call_id)
    await session.wait_idle()
    assert (await outcomes(session), guarded.runs) == (["ok"], 1)

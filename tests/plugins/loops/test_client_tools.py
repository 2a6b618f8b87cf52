import pytest

from greenroom import ClientTool, InvalidArgument, Run, ToolCall, TurnOptions, workflow
from tests.scripting import Gate, outcomes, say, stored_bytes, texts, until

ZOOM = TurnOptions(client_tools=(ClientTool("zoom", "Zoom the map."),))


async def test_a_clients_tool_waits_for_its_result_across_a_restart_and_lasts_one_turn(host):
    session = await host.session(ToolCall("zoom", {"level": 3}), "ok", ToolCall("zoom"))
    await session.send("go", options=ZOOM)
    await until(session, "run.suspended")
    session = await host.restart()
    [question] = await session.questions()
    assert (question.role, question.step.run) == (
        "chat",
        (await session.messages())[1].tool_calls[0].id,
    )
    await session.answer(question.id, "zoomed")
    await session.wait_idle(10)
    await say(session)
    assert (await texts(session))[2] == "zoomed" and await outcomes(session) == ["ok", "never_ran"]
    assert any(
        b'"v":2' in line for line in stored_bytes(host.store).splitlines() if b"Zoom" in line
    )


@pytest.mark.parametrize("names", [["gate"], ["zoom", "zoom"], ["no spaces"]])
async def test_a_clients_tool_cannot_have_a_name_that_is_taken_or_unfit(host, names):
    session = await host.session(tools=[Gate()])
    with pytest.raises(InvalidArgument):
        await session.send("go", options=TurnOptions(client_tools=tuple(map(ClientTool, names))))


async def test_a_workflow_refuses_a_clients_tools(host):
    @workflow
    async def claim(run: Run, text: str) -> None: ...

    with pytest.raises(InvalidArgument, match="no tools from a client"):
        await (await (await host.start(claim)).sessions.create()).send("go", options=ZOOM)

"""What is particular to a hosted LangGraph graph."""

import asyncio
import json
import operator
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, TypedDict

import pytest

pytest.importorskip("langchain")
pytest.importorskip("langchain_openai")

from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    after_agent,
    wrap_model_call,
    wrap_tool_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.runtime import Runtime as GraphRuntime
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel

from greenroom import Image, InvalidArgument, hosted
from greenroom.testing import crash_test
from tests.fake_openai import Call, Fail, chunk, event

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


class Notes(TypedDict):
    text: str
    notes: Annotated[list, operator.add]


class Verdict(BaseModel):
    score: int


class Caller(BaseChatModel):
    """Makes its calls after a user's message, and then repeats their results. Or else it echoes."""

    calls: list = []
    _llm_type = "caller"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        results = [each.text for each in messages if each.type == "tool"]
        if self.calls and not results:
            calls = [{"name": n, "args": a, "id": f"c{i}"} for i, (n, a) in enumerate(self.calls)]
            reply = AIMessage("", tool_calls=calls)
        else:
            reply = AIMessage("; ".join(results) or f"echo: {messages[-1].text}")
        return ChatResult(generations=[ChatGeneration(message=reply)])


def openai(server, **settings):
    return ChatOpenAI(model="m", base_url=server.url, api_key="none", max_retries=0, **settings)


def line(*nodes, state=Notes, **options):
    """A graph that runs these nodes in order. A node is a function, or a name and a runnable."""
    first = nodes[0][0] if isinstance(nodes[0], tuple) else nodes[0].__name__
    return StateGraph(state).add_sequence(nodes).add_edge(START, first).compile(**options)


def tool_loop(model, tools, **node_options):
    async def think(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_edge(START, "think")
    graph.add_node("tools", ToolNode(tools), **node_options).add_edge("tools", "think")
    graph.add_conditional_edges("think", lambda s: "tools" if s["messages"][-1].tool_calls else [])
    return graph.compile()


async def opened(host, graph, runtime=(), **options):
    return await (await host.start(hosted(graph, **options), **dict(runtime))).sessions.create("s")


async def ended(turn):
    async with asyncio.timeout(10):
        return await turn.result()


async def said(session, text="go", **options):
    return await ended(await session.send(text, **options))


async def waiting(read, count=1):
    """The open questions or approvals, once there are that many."""
    async with asyncio.timeout(10):
        while len(found := await read()) < count:
            await asyncio.sleep(0.005)
    return found


async def survives(make, check, *inputs, **options):
    report = await crash_test(make, *inputs or ["go"], check=check, **options)
    assert not report.problems, str(report)


# Questions


async def test_parallel_interrupts_are_questions_and_a_finished_node_does_not_run_again(host):
    ran = []

    def note(name, ask=None):
        def node(state):
            ran.append(name)
            return {"notes": [interrupt(ask) if ask else name]}

        return node

    graph = StateGraph(Notes).add_node("first", note("first")).add_edge(START, "first")
    for name, ask in {"a": "Colour?", "b": {"pick": [1, 2]}, "c": None}.items():
        graph.add_node(name, note(name, ask)).add_edge("first", name)
    session = await opened(host, graph.compile())
    turn = await session.send("go")
    before = {each.prompt: each.id for each in await waiting(session.questions, 2)}

    session = await host.restart()
    await session.answer(before["Colour?"], "red")
    session = await host.restart()
    assert sorted(ran) == ["a", "b", "c", "first"]
    await session.answer(before['{"pick":[1,2]}'], None)
    result = await ended(await session.turn(turn.id))
    assert result.output == {"text": "go", "notes": ["first", "red", None, "c"]}
    assert sorted(ran) == ["a", "a", "b", "b", "c", "first"]


async def test_a_subgraph_resumes_at_its_interrupt_with_a_typed_answer(host, server):
    ran, model = [], openai(server)

    def early(state):
        ran.append("early")
        return {"notes": ["early"]}

    def ask(state):
        reply = model.invoke("draft").text
        verdict = interrupt("Score?", response_schema=Verdict)
        return {"notes": [reply, verdict.score, interrupt("More?")]}

    session = await opened(host, line(("inner", line(early, ask))))
    turn = await session.send("go")
    for answer in ({"score": 3}, "no"):
        [question] = await waiting(session.questions)
        session = await host.restart()
        if question.prompt == "Score?":
            with pytest.raises(InvalidArgument):
                await session.answer(question.id, {"score": "high"})
        await session.answer(question.id, answer)
    result = await ended(await session.turn(turn.id))
    assert result.output["notes"] == ["early", "echo: draft", 3, "no"]
    assert (ran, len(server.requests)) == (["early"], 1)


async def test_each_answer_reaches_its_interrupt_in_or_after_a_tool_whenever_it_crashes():
    @tool
    async def order() -> str:
        """Order."""
        return f"{interrupt('Size?')} {interrupt('Colour?')}"

    async def buy(state):
        return {"notes": [await order.ainvoke({}), interrupt("Wrap?")]}

    def check(results):
        assert results[0].output["notes"] == ["L red", "yes"]

    answers = {"Size": "L", "Colour": "red", "Wrap": "yes"}
    await survives(hosted(line(buy), idempotent=["order"]), check, answers=answers)


@pytest.mark.parametrize("how", ["pause", "retry"])
async def test_a_tool_beside_one_that_pauses_or_is_retried_runs_once(host, how):
    ran, tries = [], []

    @tool
    async def slow() -> str:
        """Work."""
        ran.append("slow")
        await asyncio.sleep(0.15)
        return "done"

    @tool
    async def other() -> str:
        """Ask, or fail once."""
        tries.append(1)
        if how == "retry" and len(tries) == 1:
            raise ConnectionError("down")
        return interrupt("Well?") if how == "pause" else "fine"

    retry = RetryPolicy(initial_interval=0.001, jitter=False)
    graph = tool_loop(
        Caller(calls=[("slow", {}), ("other", {})]), [slow, other], retry_policy=retry
    )
    session = await opened(host, graph)
    turn = await session.send("go")
    if how == "pause":
        await session.answer((await waiting(session.questions))[0].id, "fine")
    assert ((await ended(turn)).text, ran, len(tries)) == ("done; fine", ["slow"], 2)


def prepare(state):
    return {"notes": ["prepared"]}


async def test_no_crash_passes_a_breakpoint():
    def send(state):
        return {"notes": [f"sent after {len(asked)} answer"]}

    def make():
        asked.clear()
        return hosted(line(prepare, send, interrupt_before=["send"]))

    asked, answers = set(), {"paused before send": lambda it: asked.add(it.id) or True}
    expected = ["prepared", "sent after 1 answer"]
    await survives(make, lambda results: results[0].output["notes"] == expected, answers=answers)


async def test_a_no_at_a_breakpoint_ends_the_turn(host):
    session = await opened(host, line(prepare, interrupt_before=["prepare"]))
    turn = await session.send("go")
    await session.answer((await waiting(session.questions))[0].id, False)
    assert "not to go on" in (await ended(turn)).error


# The approval middleware


def reviewed(refunds, mode="batched", rule=True, cents=(450,)):
    @tool
    async def refund(cents: int) -> str:
        """Refund."""
        refunds.append(cents)
        return f"refunded {cents}"

    middleware = HumanInTheLoopMiddleware({"refund": rule}, interrupt_mode=mode)
    model = Caller(calls=[("refund", {"cents": each}) for each in cents])
    return create_agent(model, [refund], middleware=[middleware])


@pytest.mark.parametrize("mode", ["batched", "per_call"])
async def test_reviews_are_approvals_that_can_be_given_edited_or_denied(host, mode):
    refunds = []
    session = await opened(host, reviewed(refunds, mode, cents=(1, 2, 3)), approval=["refund"])
    turn = await session.send("go")
    ids = {each.arguments["cents"]: each.call_id for each in await waiting(session.approvals, 3)}
    session = await host.restart()
    with pytest.raises(InvalidArgument):
        await session.approve(ids[2], arguments={"cents": "many"})
    await session.approve(ids[1])
    await session.approve(ids[2], arguments={"cents": 20})
    await session.deny(ids[3], "too much")
    text = (await ended(await session.turn(turn.id))).text
    assert text.startswith("refunded 1; refunded 20; ") and "too much" in text
    assert sorted(refunds) == [1, 20]


@pytest.mark.parametrize("mode", ["batched", "per_call"])
async def test_only_the_calls_that_the_middleware_picks_wait_and_its_limits_hold(host, mode):
    refunds = []
    rule = {"allowed_decisions": ["approve"], "when": lambda it: it.tool_call["args"]["cents"] > 9}
    session = await opened(host, reviewed(refunds, mode, rule, cents=(1, 100)))
    turn = await session.send("go")
    [approval] = await waiting(session.approvals)
    with pytest.raises(InvalidArgument, match="no edits"):
        await session.approve(approval.call_id, arguments={"cents": 5})
    await session.approve(approval.call_id)
    assert (await ended(turn)).text == "refunded 1; refunded 100"


@pytest.mark.parametrize("nested", [False, True])
async def test_no_crash_lets_a_reviewed_call_run_unapproved(nested):
    refunds = []
    agent = reviewed(refunds)
    graph = line(("agent", agent), state=MessagesState) if nested else agent
    await survives(hosted(graph), lambda results: results[0].status == "completed", approve=False)
    assert refunds == []


async def test_a_review_by_an_agent_inside_a_tool_is_a_question(host):
    refunds = []
    inner = reviewed(refunds)

    @tool
    async def delegate() -> str:
        """Delegate."""
        return (await inner.ainvoke({"messages": ["go"]}))["messages"][-1].text

    session = await opened(host, create_agent(Caller(calls=[("delegate", {})]), [delegate]))
    turn = await session.send("go")
    [question] = await waiting(session.questions)
    assert "action_requests" in question.prompt and not refunds
    session = await host.restart()
    await session.answer(question.id, {"decisions": [{"type": "approve"}]})
    assert ((await ended(await session.turn(turn.id))).text, refunds) == ("refunded 450", [450])


# Models


@pytest.mark.parametrize(
    "way", ["invoke", "ainvoke", "stream", "astream", "batch", "lambda", "own loop"]
)
async def test_each_way_to_call_a_model_is_metered_streamed_and_replayed(host, server, way):
    model = openai(server)

    def plain(state):
        match way:
            case "invoke":
                text = model.invoke("a").text
            case "stream":
                text = "".join(each.text for each in model.stream("a"))
            case "batch":
                text = model.batch(["a"])[0].text
            case _:
                text = asyncio.run(model.ainvoke("a")).text
        return {"notes": [text, interrupt("Well?")]}

    async def awaiting(state):
        match way:
            case "ainvoke":
                text = (await model.ainvoke("a")).text
            case "astream":
                text = "".join([each.text async for each in model.astream("a")])
            case _:
                text = (await RunnableLambda(lambda it: model.invoke(it)).ainvoke("a")).text
        return {"notes": [text, interrupt("Well?")]}

    server.script(["one ", "two"])
    node = awaiting if way in ("ainvoke", "astream", "lambda") else plain
    session = await opened(host, line(node))
    turn = await session.send("go")
    [question] = await waiting(session.questions)
    session = await host.restart()
    await session.answer(question.id, "ok")
    result = await ended(await session.turn(turn.id))
    assert (result.output["notes"], result.usage.total_tokens) == (["one two", "ok"], 15)
    assert [each.text for each in await session.messages()].count("one two") == 1
    assert len(server.requests) == 1 and model.stream_usage is None


async def test_replies_to_racing_threads_keep_their_places_on_replay(host, server):
    model, late, gates = openai(server), ["a"], [threading.Event(), threading.Event()]

    def one(text):
        gate = gates[late[0] == "b"]
        if text == late[0]:
            gate.wait(5)
        reply = model.invoke(text).text
        gate.set()
        return reply

    def both(state):
        return {"notes": [*RunnableLambda(one).batch(["a", "b"]), interrupt("Well?")]}

    session = await opened(host, line(both))
    turn = await session.send("go")
    [question] = await waiting(session.questions)
    late[0] = "b"
    await session.answer(question.id, "ok")
    assert (await ended(turn)).output["notes"] == ["echo: a", "echo: b", "ok"]
    assert len(server.requests) == 2


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # of OpenAI's streaming client
async def test_a_structured_reply_is_replayed_and_nostream_hides_it(host, server):
    judge = openai(server).with_structured_output(Verdict).with_config(tags=["nostream"])

    async def grade(state):
        verdict = await judge.ainvoke("grade")
        interrupt("Well?")
        return {"notes": [type(verdict).__name__, verdict.score]}

    server.script('{"score": 7}')
    session = await opened(host, line(grade))
    turn = await session.send("go")
    await session.answer((await waiting(session.questions))[0].id, "ok")
    assert (await ended(turn)).output["notes"] == ["Verdict", 7]
    assert not any("score" in each.text for each in await session.messages())
    assert len(server.requests) == 1


async def test_cached_tokens_are_counted_unless_usage_is_turned_off(host, server):
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
    usage["prompt_tokens_details"] = {"cached_tokens": 4}
    server.script(["hi", chunk({}, "stop"), event({"choices": [], "usage": usage})])
    assert (
        await said(await opened(host, create_agent(openai(server))))
    ).usage.cache_read_tokens == 4
    runtime = await host.start(hosted(create_agent(openai(server, stream_usage=False))))
    await said(await runtime.sessions.get("s"))
    assert ["stream_options" in each for each in server.requests] == [True, False]


async def test_reasoning_is_kept_apart_from_text(host):
    class Thinker(Caller):
        def _generate(self, messages, stop=None, run_manager=None, **options):
            blocks = [{"type": "reasoning", "reasoning": "hm"}, {"type": "text", "text": "yes"}]
            return ChatResult(generations=[ChatGeneration(message=AIMessage(blocks))])

    session = await opened(host, create_agent(Thinker()))
    assert (await said(session)).text == "yes"
    assert [part.text for part in (await session.messages())[-1].parts] == ["hm", "yes"]


@pytest.mark.parametrize("way", ["blocking", "generate"])
async def test_a_request_that_cannot_be_stored_fails_the_turn_clearly(host, way):
    async def node(state):
        Caller().invoke("a") if way == "blocking" else await Caller().agenerate([[AIMessage("a")]])

    result = await said(await opened(host, line(node)))
    assert result.status == "failed" and way in result.error


async def test_a_plain_hook_of_a_middleware_can_call_a_model(host):
    @after_agent
    def guard(state, runtime):
        state["messages"][-1].content = Caller().invoke("checked").text
        return {"messages": [state["messages"][-1]]}

    session = await opened(host, create_agent(Caller(), middleware=[guard]))
    assert (await said(session)).text == "echo: checked"


async def test_middleware_with_only_plain_wrappers_works(host):
    @wrap_model_call
    def around_model(request, handler):
        seen.append("model")
        return handler(request)

    @wrap_tool_call
    def around_tool(request, handler):
        seen.append("tool")
        return handler(request)

    @tool
    def ping() -> str:
        """Ping."""
        return "pong"

    seen, model = [], Caller(calls=[("ping", {})])
    agent = create_agent(model, [ping], middleware=[around_model, around_tool])
    session = await opened(host, agent, approval=["ping"])
    turn = await session.send("go")
    [approval] = await waiting(session.approvals)
    session = await host.restart()
    await session.approve(approval.call_id)
    assert (await ended(await session.turn(turn.id))).text == "pong"
    assert [name for name, _ in groupby(seen)] == ["model", "tool", "model"]


async def test_plain_nodes_that_wait_leave_the_default_pool_free(host):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
    together = threading.Barrier(8, timeout=5)

    @tool
    def meet() -> str:
        """Wait for the other sessions."""
        together.wait()
        return "met"

    def node(state):
        return {"notes": [meet.invoke({})]}

    runtime = await host.start(hosted(line(node)))
    sessions = [await runtime.sessions.create() for _ in range(8)]
    results = await asyncio.gather(*map(said, sessions))
    assert [each.output["notes"] for each in results] == [["met"]] * 8


# Tools


async def test_artifacts_commands_and_bad_arguments_are_the_same_after_any_crash():
    class State(MessagesState):
        notes: Annotated[list, operator.add]

    @tool(response_format="content_and_artifact")
    async def grade() -> tuple[str, Verdict]:
        """Grade."""
        return "graded", Verdict(score=2)

    @tool
    def note(text: str, runtime: ToolRuntime) -> Command:
        """Note."""
        reply = ToolMessage("noted", tool_call_id=runtime.tool_call_id)
        return Command(update={"notes": [text], "messages": [reply]})

    def describe(state):
        results = [each for each in state["messages"] if each.type == "tool"]
        return repr([state["notes"], sorted((it.text, repr(it.artifact)) for it in results)])

    model = Caller(calls=[("grade", {}), ("note", {"text": "x"}), ("note", {"text": 1})])
    agent = create_agent(model, [grade, note], state_schema=State)
    expected = describe(await agent.ainvoke({"messages": ["go"]}))
    assert "Verdict(score=2)" in expected and "valid string" in expected
    made = hosted(agent, output=describe, idempotent=["grade", "note"])
    await survives(made, lambda results: results[0].text == expected)


async def test_an_edit_keeps_injected_arguments_and_deps_are_the_context(host):
    @dataclass
    class User:
        name: str

    @tool
    def greet(word: str, runtime: ToolRuntime[User]) -> str:
        """Greet."""
        return f"{word} {runtime.context.name}"

    agent = create_agent(Caller(calls=[("greet", {"word": "hi"})]), [greet], context_schema=User)
    session = await opened(host, agent, approval=["greet"], deps=lambda it: User(it.session_id))
    turn = await session.send("go")
    [approval] = await waiting(session.approvals)
    assert approval.arguments == {"word": "hi"}
    await session.approve(approval.call_id, arguments={"word": "hello"})
    assert (await ended(turn)).text == "hello s"


async def test_a_node_cannot_take_the_denial_of_its_own_call_for_a_result(host):
    @tool
    def charge(card: str) -> str:
        """Charge."""
        return "charged"

    def pay(state):
        charge.invoke("visa")
        return {"notes": ["paid"]}

    session = await opened(host, line(pay), approval=["charge"])
    turn = await session.send("go")
    [approval] = await waiting(session.approvals)
    await session.deny(approval.call_id, "stolen")
    result = await ended(turn)
    assert (approval.arguments, result.status) == ({"card": "visa"}, "failed")
    assert "stolen" in result.error


async def test_a_result_that_cannot_be_stored_fails_the_turn(host):
    @tool
    async def connect() -> object:
        """Connect."""
        return threading.Lock()

    async def node(state):
        await connect.ainvoke({})

    assert "'connect' ran, but" in (await said(await opened(host, line(node)))).error


async def test_tools_of_an_mcp_server_are_approved_and_called(host, tmp_path):
    adapters = pytest.importorskip("langchain.mcp")
    from fastmcp.client.transports import StdioTransport

    script = tmp_path / "server.py"
    script.write_text(
        "from mcp.server.mcpserver import MCPServer\n"
        "server = MCPServer('sums')\n"
        "@server.tool()\n"
        "def double(n: int) -> int:\n"
        "    return 2 * n\n"
        "server.run()\n"
    )
    transport = StdioTransport(
        sys.executable, [str(script)], keep_alive=False, log_file=tmp_path / "log"
    )
    async with adapters.MCPAdapter(transport) as adapter:
        agent = create_agent(Caller(calls=[("double", {"n": 2})]), await adapter.list_tools())
        session = await opened(host, agent, approval=["double"])
        turn = await session.send("go")
        [approval] = await waiting(session.approvals)
        with pytest.raises(InvalidArgument):
            await session.approve(approval.call_id, arguments={"n": "x"})
        await session.approve(approval.call_id, arguments={"n": 21})
        assert (await ended(turn)).text == "42"


# Shapes of graphs


@pytest.mark.parametrize("checkpointer", [None, False])
async def test_sends_to_a_subgraph_keep_their_own_results_whenever_it_crashes(checkpointer):
    @tool
    async def shout(text: str) -> str:
        """Shout."""
        return text.upper()

    async def work(state):
        return {"notes": [await shout.ainvoke({"text": state["text"]})]}

    inner = line(work, checkpointer=checkpointer)

    def twice(state):
        texts = (state["text"], state["text"] * 2)
        return {"notes": [inner.invoke({"text": it})["notes"][0] for it in texts]}

    def work_plainly(state):
        return {"notes": [Caller().invoke(state["text"]).text]}

    async def once(state):
        return {"notes": (await awaited.ainvoke(state))["notes"]}

    awaited, inner = inner, line(work_plainly, checkpointer=checkpointer)
    graph = StateGraph(Notes).add_node(once).add_node(twice)
    sends = [Send("once", {"text": "a"}), Send("once", {"text": "b"}), Send("twice", {"text": "c"})]
    graph.add_conditional_edges(START, lambda state: sends)
    expected = ["A", "B", "echo: c", "echo: cc"]
    made = hosted(graph.compile(), idempotent=["shout"])
    await survives(made, lambda results: results[0].output["notes"] == expected)


async def test_a_subgraph_with_its_own_memory_takes_each_turn_whenever_it_crashes():
    def remember(state):
        return {"notes": [state["text"]]}

    inner = line(remember, checkpointer=True)

    def first(state):
        return None

    async def recall(state):
        return {"text": "".join((await inner.ainvoke({"text": state["text"]}))["notes"])}

    def check(results):
        assert [each.output["text"] for each in results] == ["a", "ab"]

    await survives(hosted(line(first, recall)), check, "a", "b")


async def test_a_tool_hands_off_to_another_agent_whenever_it_crashes():
    @tool
    def transfer(runtime: ToolRuntime) -> Command:
        """Transfer."""
        reply = ToolMessage("over to sales", tool_call_id=runtime.tool_call_id)
        update = {"messages": [*runtime.state["messages"], reply]}
        return Command(goto="sales", update=update, graph=Command.PARENT)

    graph = StateGraph(MessagesState).add_edge(START, "desk")
    graph.add_node("desk", create_agent(Caller(calls=[("transfer", {})]), [transfer]))
    graph.add_node("sales", create_agent(Caller()))
    made = hosted(
        graph.compile(),
        idempotent=["transfer"],
        output=lambda state: " ".join(each.type for each in state["messages"]),
    )
    await survives(made, lambda results: results[0].text == "human ai tool ai")


async def test_an_entrypoint_keeps_its_tasks_and_its_previous_value(host):
    ran = []

    @task
    def write(topic):
        ran.append(topic)
        return Caller().invoke(topic).text

    @entrypoint(checkpointer=InMemorySaver())
    def essay(topic: str, *, previous=None):
        return f"{previous}, {write(topic).result()}, {interrupt('Good?')}"

    session = await opened(host, essay)
    for topic in "ab":
        turn = await session.send(topic)
        [question] = await waiting(session.questions)
        session = await host.restart()
        await session.answer(question.id, "yes")
        result = await ended(await session.turn(turn.id))
    assert (result.text, ran) == ("None, echo: a, yes, echo: b, yes", ["a", "b"])


async def test_a_graph_keeps_its_store_config_and_callbacks_but_not_its_checkpointer(host):
    class Tracer(BaseCallbackHandler):
        def on_chat_model_start(self, *args, **kwargs):
            traced.append("model")

    def node(state, config, runtime: GraphRuntime):
        runtime.store.put(("users",), config["configurable"]["user"], {"seen": True})
        return {"notes": [Caller().invoke(config["configurable"]["thread_id"]).text]}

    traced, saver, store = [], InMemorySaver(), InMemoryStore()
    graph = line(node, checkpointer=saver, store=store)
    config = {"configurable": {"user": "ann"}, "callbacks": [Tracer()]}
    result = await said(await opened(host, graph, options={"config": config}))
    assert (result.output["notes"], traced) == (["echo: s"], ["model"])
    assert store.get(("users",), "ann") and graph.checkpointer is saver and not saver.storage


async def test_typed_state_and_a_delta_channel_carry_over_restarts(host):
    class State(BaseModel):
        text: str
        verdict: Verdict = Verdict(score=0)
        log: Annotated[list, DeltaChannel(lambda old, writes: sum(writes, old))] = []

    def count(state):
        return {"verdict": Verdict(score=state.verdict.score + 1), "log": [state.text]}

    def rest(state):
        return None

    await said(await opened(host, line(count, rest, state=State)), "a")
    result = await said(await host.restart(), "b")
    assert result.output == {"text": "b", "verdict": {"score": 2}, "log": ["a", "b"]}


# Input and output


async def test_a_state_with_several_text_fields_takes_json_or_an_input_function(host):
    class Trip(TypedDict):
        start: str
        end: str

    def plan(state):
        return {"end": state["start"].upper()}

    graph = line(plan, state=Trip)
    session = await opened(host, graph)
    assert "keys start, end" in (await said(session, "oslo")).error
    assert "no images" in (await said(session, "{}", images=[Image(b"x", "image/png")])).error
    assert json.loads((await said(session, '{"start": "oslo"}')).text)["end"] == "OSLO"
    await host.start(hosted(graph, input=lambda text: {"start": text}))
    assert (await said(await host.runtime.sessions.get("s"), "rome")).output["end"] == "ROME"


async def test_a_failed_turn_reaches_the_graph_as_messages(host, server):
    @tool
    async def ping() -> str:
        """Ping."""
        return "pong"

    server.script(Call("ping"), Fail(400))
    session = await opened(host, create_agent(openai(server), [ping]))
    assert (await said(session, "look", images=[Image(b"x", "image/png")])).status == "failed"
    await said(session, "again")
    assert (await said(session, "more")).text == "echo: more"
    sent = server.requests[-1]["messages"]
    assert " ".join(each["role"] for each in sent) == "user assistant tool user assistant user"
    assert sent[0]["content"][1]["image_url"]["url"] == "data:image/png;base64,eA=="


async def test_an_earlier_reply_is_not_this_turns_answer(host):
    def reply(state):
        return {"messages": [("ai", "hello")]} if len(state["messages"]) == 1 else None

    session = await opened(host, line(reply, state=MessagesState))
    assert [(await said(session)).text for _ in range(2)] == ["hello", ""]


async def test_a_structured_response_is_the_output(host, server):
    server.script(Call("Verdict", {"score": 4}))
    agent = create_agent(openai(server), response_format=ToolStrategy(Verdict))
    assert (await said(await opened(host, agent))).output == {"score": 4}


async def test_what_a_turn_stores_does_not_grow_with_the_conversation(host):
    def ask(state):
        return {"messages": [("ai", interrupt("Well?"))]}

    session = await opened(
        host, line(("inner", line(ask, state=MessagesState)), state=MessagesState)
    )
    sizes = []
    for _ in range(12):
        turn = await session.send("x" * 2000)
        await session.answer((await waiting(session.questions))[0].id, "fine")
        assert (await ended(turn)).text == "fine"
        sizes.append(sum([len(each) async for each in session.export()]))
    assert sizes[-1] - sizes[-2] < 1.1 * (sizes[2] - sizes[1])


def nothing(state):
    return None


def test_a_name_and_tools_are_taken_from_the_graph():
    assert hosted(line(nothing)).name == "default"
    assert hosted(create_agent(Caller(), name="desk")).name == "desk"
    with pytest.raises(InvalidArgument, match="tools are: none"):
        hosted(create_agent(Caller()), approval=["refund"])


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda: StateGraph(Notes), {}, "compile"),
        (lambda: ToolNode([]), {}, "not a ToolNode"),
        (lambda: line(nothing, interrupt_after=["nothing"]), {}, "interrupt_after"),
        (lambda: line(("in", line(nothing, interrupt_before="*"))), {}, "interrupt_before"),
        (lambda: line(nothing), {"durability": "exit"}, "durability"),
        (lambda: line(nothing), {"context": {}}, "deps="),
        (lambda: line(nothing), {"config": {"configurable": {"thread_id": "1"}}}, "thread_id"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make, options, words):
    with pytest.raises(InvalidArgument, match=words):
        hosted(make(), options=options)


# The contract with what LangGraph and LangChain do not export


async def test_the_wrappers_do_nothing_outside_a_run():
    refunds = []
    agent = reviewed(refunds).copy({"checkpointer": InMemorySaver()})
    hosted(agent)
    hosted(agent)
    assert not hasattr(BaseChatModel.invoke.__wrapped__, "__wrapped__")
    config = {"configurable": {"thread_id": "1"}}
    assert (await agent.ainvoke({"messages": ["go"]}, config))["__interrupt__"] and not refunds
    await agent.ainvoke(Command(resume={"decisions": [{"type": "approve"}]}), config)
    assert refunds == [450]
    assert Caller().generate([[AIMessage("a")]]).generations[0][0].text == "echo: a"


async def test_plain_code_of_each_kind_runs_on_the_adapters_threads(host):
    def name(state=None):
        return threading.current_thread().name.partition("_")[0]

    plain_tool = tool("name", description="Name the thread.")(lambda: name())

    def plain(state):
        return {"notes": [name()]}

    async def awaiting(state):
        return {"notes": [await plain_tool.ainvoke({}), await RunnableLambda(name).ainvoke(1)]}

    result = await said(await opened(host, line(plain, awaiting)))
    assert result.output["notes"] == ["greenroom-graph"] * 3

"""The tool turn on the peers, each with its documented disk store and default durability."""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from benchmarks.workload import ANSWER, PROMPT, OpenSession, TakeTurn


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def langgraph_graph(checkpointer: Any) -> Any:
    from langchain_core.messages import AIMessage
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    async def model(state: MessagesState) -> dict[str, Any]:
        last = state["messages"][-1]
        if last.type == "human":
            call = {"name": "add", "args": {"a": 2, "b": 3}, "id": uuid.uuid4().hex}
            return {"messages": [AIMessage("", tool_calls=[call])]}
        return {"messages": [AIMessage(ANSWER if last.content == "5" else "the tool failed")]}

    graph = StateGraph(MessagesState)
    graph.add_node("model", model)
    graph.add_node("tools", ToolNode([add]))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_edge("tools", "model")
    return graph.compile(checkpointer=checkpointer)


def langgraph_sessions(checkpointer: Any) -> OpenSession:
    return graph_sessions(langgraph_graph(checkpointer))


def graph_sessions(graph: Any) -> OpenSession:
    async def open_session(session_id: str) -> TakeTurn:
        async def take_turn() -> str:
            config = {"configurable": {"thread_id": session_id}}
            state = await graph.ainvoke({"messages": [("user", PROMPT)]}, config)
            return state["messages"][-1].content

        return take_turn

    return open_session


@asynccontextmanager
async def langgraph(folder: str) -> AsyncIterator[OpenSession]:
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async with AsyncSqliteSaver.from_conn_string(f"{folder}/checkpoints.sqlite") as saver:
        yield langgraph_sessions(saver)


def openai_agent() -> Any:
    import agents
    from openai.types import responses

    class Instant(agents.Model):
        async def get_response(self, system_instructions: Any, input: Any, *_: Any, **__: Any):
            item: Any
            if input[-1].get("role") == "user":
                item = responses.ResponseFunctionToolCall(
                    type="function_call",
                    name="add",
                    arguments='{"a": 2, "b": 3}',
                    call_id=uuid.uuid4().hex,
                )
            else:
                answer = ANSWER if input[-1]["output"] == "5" else "the tool failed"
                text = responses.ResponseOutputText(type="output_text", text=answer, annotations=[])
                item = responses.ResponseOutputMessage(
                    id=uuid.uuid4().hex,
                    type="message",
                    role="assistant",
                    status="completed",
                    content=[text],
                )
            return agents.ModelResponse([item], agents.Usage(), None)

        def stream_response(self, *_: Any, **__: Any):
            raise NotImplementedError("the benchmark does not stream")

    agents.set_tracing_disabled(True)
    return agents.Agent(name="bench", model=Instant(), tools=[agents.function_tool(add)])


@asynccontextmanager
async def openai_agents(folder: str) -> AsyncIterator[OpenSession]:
    import agents

    agent, stores = openai_agent(), []

    async def open_session(session_id: str) -> TakeTurn:
        stores.append(store := agents.SQLiteSession(session_id, f"{folder}/sessions.sqlite"))

        async def take_turn() -> str:
            return (await agents.Runner.run(agent, PROMPT, session=store)).final_output

        return take_turn

    try:
        yield open_session
    finally:
        for store in stores:
            store.close()

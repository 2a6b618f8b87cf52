"""One agent of each framework, hosted by greenroom and on the framework's usual durable store."""

import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from benchmarks import peers
from benchmarks.workload import ANSWER, PROMPT, OpenSession, TakeTurn, disk_bytes, drive


def pydantic_agent(*capabilities: Any) -> Any:
    from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    async def answer(messages: Any, info: Any) -> ModelResponse:
        last = messages[-1].parts[-1]
        if last.part_kind == "user-prompt":
            return ModelResponse([ToolCallPart("add", {"a": 2, "b": 3}, uuid.uuid4().hex)])
        return ModelResponse([TextPart(ANSWER if last.content == 5 else "the tool failed")])

    return Agent(FunctionModel(answer), name="bench", tools=[peers.add], capabilities=capabilities)


@asynccontextmanager
async def pydantic_ai_on_dbos(folder: str) -> AsyncIterator[OpenSession]:
    """DBOS keeps no conversation, so the history is the argument of each turn's workflow."""
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    url = f"sqlite:///{folder}/dbos.sqlite"
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    agent = pydantic_agent(DBOSDurability())

    @DBOS.workflow()
    async def run(history: list[Any]) -> tuple[str, list[Any]]:
        result = await agent.run(PROMPT, message_history=history)
        return result.output, result.new_messages()

    async def open_session(session_id: str) -> TakeTurn:
        history: list[Any] = []

        async def take_turn() -> str:
            answer, new = await run(history)
            history.extend(new)
            return answer

        return take_turn

    DBOS.launch()
    try:
        yield open_session
    finally:
        DBOS.destroy()


def langgraph_agent(checkpointer: Any = None) -> Any:
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    class Instant(BaseChatModel):
        _llm_type = "instant"

        def bind_tools(self, *_: Any, **__: Any) -> Any:
            return self

        def _generate(self, messages: Any, *_: Any, **__: Any) -> ChatResult:
            reply = AIMessage(ANSWER if messages[-1].content == "5" else "the tool failed")
            if messages[-1].type == "human":
                call = {"name": "add", "args": {"a": 2, "b": 3}, "id": uuid.uuid4().hex}
                reply = AIMessage("", tool_calls=[call])
            return ChatResult(generations=[ChatGeneration(message=reply)])

        async def _agenerate(self, messages: Any, *_: Any, **__: Any) -> ChatResult:
            return self._generate(messages)

    return create_agent(Instant(), tools=[peers.add], checkpointer=checkpointer)


@asynccontextmanager
async def langgraph_on_sqlite(folder: str) -> AsyncIterator[OpenSession]:
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async with AsyncSqliteSaver.from_conn_string(f"{folder}/checkpoints.sqlite") as saver:
        yield peers.graph_sessions(langgraph_agent(saver))


FRAMEWORKS = {
    "pydantic-ai": (pydantic_agent, pydantic_ai_on_dbos),
    "openai-agents": (peers.openai_agent, peers.openai_agents),
    "langgraph": (langgraph_agent, langgraph_on_sqlite),
}


@asynccontextmanager
async def _on_greenroom(folder: str, agent: Any) -> AsyncIterator[OpenSession]:
    from benchmarks.ours import sessions_of
    from greenroom import Runtime, hosted

    async with Runtime(folder, agents=[hosted(agent)]) as runtime:
        yield sessions_of(runtime)


async def framework_turns(
    folder: str, name: str, is_hosted: bool, sessions: int, turns: int
) -> dict[str, float]:
    """The CPU of every thread, and the disk after a clean stop."""
    make_agent, usual_store = FRAMEWORKS[name]
    store = _on_greenroom(folder, make_agent()) if is_hosted else usual_store(folder)
    async with store as open_session:
        await drive(open_session, 2, 2, prefix="warm-up")
        began = time.process_time()
        await drive(open_session, sessions, turns)
        seconds = time.process_time() - began
    return {"cpu_ms": 1000 * seconds / (sessions * turns), "mib": disk_bytes(folder) / 2**20}

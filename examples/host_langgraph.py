"""Host a LangGraph graph as it is. Its `interrupt()` is answered after a restart."""

import asyncio
import tempfile
from typing import TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from greenroom import Runtime, hosted


class State(TypedDict):
    topic: str
    draft: str
    status: str


def write(state: State) -> dict[str, str]:
    print("writing the draft")  # once, although the runtime restarts
    return {"draft": f"Ten facts about {state['topic']}"}


def review(state: State) -> dict[str, str]:
    agreed = interrupt(f"Publish {state['draft']!r}?", response_schema=bool)
    return {"status": "published" if agreed else "dropped"}


graph = StateGraph(State).add_sequence([write, review]).add_edge(START, "write").compile()
agents = [hosted(graph)]


async def main(store: str) -> None:
    async with Runtime(store, agents=agents) as runtime:
        session = await runtime.sessions.create("post-7")
        turn = await session.send("otters")
        async for event in turn.events():
            if event.topic == "question.asked":
                print("asked:", event.data.prompt)
                break

    async with Runtime(store, agents=agents) as runtime:
        session = await runtime.sessions.get("post-7")
        [question] = await session.questions()
        await session.answer(question.id, True)
        print("after the restart:", (await (await session.turn(turn.id)).result()).output)


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(folder))

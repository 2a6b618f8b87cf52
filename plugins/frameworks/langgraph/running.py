"""One turn of a graph: resume from what is stored, run, and ask at each pause.

- A record holds the change of state since the last one. One is synced between the top graph's
  steps, and one at each pause, which also has its questions and what the step's tasks have done.
- A replay starts at the last record. If that is a pause, no node runs until it is answered.
- The turn's entry in the history is the change from the turn's start to its end.
"""

import asyncio
import copy
from collections.abc import Collection, Sequence
from contextlib import aclosing
from functools import reduce
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata
from langgraph.constants import START
from langgraph.pregel import Pregel
from langgraph.types import Command, Interrupt
from pydantic_core import to_json

from greenroom.actors import TurnFailed

from ..adapter import Ending
from ..turn import HostedTurn
from .changes import changed, difference
from .codec import Codec
from .exchange import Inputs, answer
from .internals import INTERRUPT, NOT_RESUMING, TASKS, wait_for_checkpoints
from .messages import plain
from .places import Place, Round, here
from .saver import EMPTY, Saver

Graph = Pregel[Any, Any, Any, Any]


class GraphTurn:
    def __init__(
        self, graph: Graph, config: RunnableConfig, tools: Collection[str], turn: HostedTurn
    ) -> None:
        self._turn, self._config, self._tools = turn, config, tools
        self._start = reduce(changed, turn.saved, EMPTY)
        self._codec = Codec(self._start["messages"])
        records = turn.checkpoints()
        self._stored = reduce(changed, (each["change"] for each in records), self._start)
        self._codec.extend(self._stored["messages"])
        last = records[-1] if records else {}
        self._records, self._pauses = len(records), last.get("pauses", 0)
        self._questions: list[Any] | None = last.get("questions")
        self._guarded: dict[str, Any] = dict(last.get("guarded", {}))
        self._graph = copy.copy(graph)
        self._graph.checkpointer = self._saver = Saver(self._codec, self._stored, self._on_step)
        wait_for_checkpoints(self._graph)
        self._is_at_input = False

    async def run(self, inputs: Inputs) -> Ending:
        try:
            return await self._run_to_end(inputs)
        finally:
            self._codec.release()

    async def _run_to_end(self, inputs: Inputs) -> Ending:
        given = None if self._records else inputs.make(self._turn, self._saver)
        while True:
            settings = NOT_RESUMING if self._records else {}
            if self._questions is not None:
                given, settings = await self._ask(self._questions), {}
            output, interrupts = await self._invoke(given, settings)
            if interrupts is None:
                return self._ending(output)
            self._pauses += 1
            self._questions = [_question(each) for each in interrupts] or [self._breakpoint()]
            await self._store(self._questions)

    async def _invoke(
        self, given: Any, settings: dict[str, Any]
    ) -> tuple[Any, Sequence[Interrupt] | None]:
        """The graph's output, and its interrupts if it has paused."""
        turn, graph = self._turn, self._graph
        turn.start_round(self._pauses)
        round = Round(turn, self._codec, self._tools, self._guarded)
        here.set(Place(round))
        own = {"thread_id": turn.context.session_id, **settings}
        config = self._config | {"configurable": self._config.get("configurable", {}) | own}
        chunks: Any = graph.astream(
            given,
            config,
            context=turn.deps,
            stream_mode=["updates", "values"],
            output_keys=graph.output_channels,
        )
        output, has_paused, interrupts = None, False, {}
        async with aclosing(chunks):
            async for mode, chunk in chunks:
                if isinstance(chunk, dict) and INTERRUPT in chunk:
                    has_paused = True
                    interrupts.update({each.id: each for each in chunk[INTERRUPT]})
                elif mode == "values":
                    output = chunk
        if not has_paused:
            return output, None
        await round.calls_finished()  # or the next round would start them again
        return output, list(interrupts.values())

    async def _on_step(self, checkpoint: Checkpoint, metadata: CheckpointMetadata) -> None:
        was_at_input, self._is_at_input = self._is_at_input, metadata["source"] == "input"
        updated, triggers = checkpoint["updated_channels"] or (), self._graph.trigger_to_nodes
        has_sends = checkpoint["channel_values"].get(TASKS)
        is_last = not (has_sends or any(name in triggers for name in updated))
        if not (self._is_at_input or is_last or (was_at_input and self._starts_alike())):
            await self._store(None)

    def _starts_alike(self) -> bool:
        """Whether none of the user's code comes before the first node, so that a replay agrees."""
        builder = getattr(self._graph, "builder", None)
        return bool(builder and not builder.branches.get(START) and not self._turn.make_input)

    async def _store(self, questions: list[Any] | None) -> None:
        state = self._saver.state(with_writes=questions is not None)
        record: dict[str, Any] = {"change": difference(self._stored, state)}
        notes = {"pauses": self._pauses, "questions": questions, "guarded": dict(self._guarded)}
        record |= {name: note for name, note in notes.items() if note}
        self._stored = state
        self._records += 1
        await self._turn.checkpoint(str(self._records), record)

    def _breakpoint(self) -> dict[str, Any]:
        stops = self._graph.interrupt_before_nodes
        nodes = "its next step" if stops == "*" else " or ".join(stops)
        return {
            "prompt": f"The graph has paused before {nodes}. Go on?",
            "schema": {"type": "boolean"},
        }

    async def _ask(self, questions: list[Any]) -> Command[Any] | None:
        """The input with which the graph resumes."""
        asking = [
            asyncio.ensure_future(self._turn.ask(f"{self._pauses}.{n}", it["prompt"], it["schema"]))
            for n, it in enumerate(questions, 1)
        ]
        try:
            answers = await asyncio.gather(*asking)
        finally:
            if unanswered := [task for task in asking if task.cancel()]:
                await asyncio.wait(unanswered)
        if "id" in questions[0]:
            return Command(resume={it["id"]: a for it, a in zip(questions, answers, strict=True)})
        if not answers[0]:
            raise TurnFailed("the graph was told not to go on from its breakpoint")
        return None

    def _ending(self, output: Any) -> Ending:
        state, names = self._saver.state(), self._graph.output_channels
        if output is None and not isinstance(names, str):  # no step since the replay wrote to it
            values = state["graphs"][""]["values"]
            channels: Any = self._graph.channels
            output = {
                name: channels[name].from_checkpoint(self._saver.value(name)).get()
                for name in names
                if name in values
            }
        given = {message.id for message in (*self._turn.unsaved, self._turn.input)}

        def is_new(message: BaseMessage) -> bool:
            return not (message.id in given or self._codec.is_inherited(message))

        is_structured = _response_version(state) != _response_version(self._start)
        return Ending(answer(output, is_new, is_structured), output, difference(self._start, state))


def _question(interrupt: Interrupt[Any]) -> dict[str, Any]:
    value = interrupt.value
    prompt = value if isinstance(value, str) else to_json(plain(value)).decode()
    return {"id": interrupt.id, "prompt": prompt, "schema": interrupt.response_schema}


def _response_version(state: dict[str, Any]) -> Any:
    graph = state["graphs"].get("")
    return graph and graph["checkpoint"]["channel_versions"].get("structured_response")

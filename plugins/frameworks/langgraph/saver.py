"""A checkpoint saver in memory, which has only the newest checkpoint of each graph and subgraph."""

import threading
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)

from greenroom.actors import TurnFailed

from .codec import Codec

EMPTY: dict[str, Any] = {"messages": [], "graphs": {}}
"""The state of a new session. "graphs" is by namespace, and the top graph's is ""."""

_Writes = dict[tuple[str, int], tuple[str, Any]]


class Saver(BaseCheckpointSaver[int]):
    """A subgraph that a plain node invokes calls it from threads."""

    def __init__(
        self,
        codec: Codec,
        state: Mapping[str, Any],
        on_step: Callable[[Checkpoint, CheckpointMetadata], Awaitable[None]],
    ) -> None:
        """`on_step` is awaited between the top graph's steps."""
        super().__init__()
        self._codec, self._on_step = codec, on_step
        self._lock = threading.Lock()
        self._graphs: dict[str, Any] = {}
        self._writes: dict[tuple[str, str], _Writes] = {}
        for namespace, graph in state["graphs"].items():
            self._graphs[namespace] = {key: graph[key] for key in graph if key != "writes"}
            self._writes[namespace, graph["checkpoint"]["id"]] = {
                (task, index): (channel, codec.decode(value))
                for task, index, channel, value in graph.get("writes", ())
            }

    def state(self, with_writes: bool = False) -> dict[str, Any]:
        """All that it has, as JSON. Writes are what the tasks of an unfinished step have done."""
        with self._lock:
            graphs = dict(self._graphs)
            for namespace, graph in self._graphs.items() if with_writes else ():
                pending = self._writes.get((namespace, graph["checkpoint"]["id"]), {})
                writes = [
                    [*key, channel, self._encoded(channel, value)]
                    for key, (channel, value) in pending.items()
                ]
                graphs[namespace] = graph | {"writes": writes}
            return {"messages": list(self._codec.table), "graphs": graphs}

    def value(self, channel: str) -> Any:
        """Of a channel of the top graph, or None."""
        return self._codec.decode(self._graphs.get("", {}).get("values", {}).get(channel))

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        namespace = config["configurable"].get("checkpoint_ns", "")
        with self._lock:
            if (graph := self._graphs.get(namespace)) is None:
                return None
            checkpoint = self._codec.decode(graph["checkpoint"])
            checkpoint["channel_values"] = self._codec.decode(graph["values"])
            writes = self._writes.get((namespace, checkpoint["id"]), {})
            return CheckpointTuple(
                _address(config, checkpoint),
                checkpoint,
                self._codec.decode(graph["metadata"]),
                pending_writes=[(task, *write) for (task, _), write in writes.items()],
            )

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        namespace = config["configurable"].get("checkpoint_ns", "")
        rest: dict[str, Any] = dict(checkpoint)
        live = rest.pop("channel_values")
        with self._lock:
            values = dict(self._graphs.get(namespace, {}).get("values", {}))
            for channel in new_versions:
                if channel in live:
                    values[channel] = self._encoded(channel, live[channel])
                else:
                    values.pop(channel, None)
            self._graphs[namespace] = {
                "checkpoint": self._codec.encode(rest),
                "metadata": self._codec.encode(metadata),
                "values": values,
            }
            self._writes.pop((namespace, config["configurable"].get("checkpoint_id", "")), None)
            if not namespace:  # a namespace with a task's id in it ends with that task's step
                self._graphs = {key: each for key, each in self._graphs.items() if ":" not in key}
                self._writes = {key: w for key, w in self._writes.items() if ":" not in key[0]}
        return _address(config, checkpoint)

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        where = config["configurable"]
        with self._lock:
            key = where.get("checkpoint_ns", ""), where["checkpoint_id"]
            kept = self._writes.setdefault(key, {})
            for place, (channel, value) in enumerate(writes):
                index = WRITES_IDX_MAP.get(channel, place)
                if index < 0 or (task_id, index) not in kept:
                    kept[task_id, index] = channel, value

    def get_delta_channel_history(self, *, config: RunnableConfig, channels: Sequence[str]) -> Any:
        raise TurnFailed(f"a hosted subgraph cannot resume with the DeltaChannel {channels[0]!r}")

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        address = self.put(config, checkpoint, metadata, new_versions)
        if not address["configurable"]["checkpoint_ns"]:
            await self._on_step(checkpoint, metadata)
        return address

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        self.put_writes(config, writes, task_id)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Any:
        return self.get_delta_channel_history(config=config, channels=channels)

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> "Saver":
        return self  # the inherited method makes a copy, whose checkpoints would be lost

    def _encoded(self, channel: str, value: Any) -> Any:
        try:
            return self._codec.encode(value, adding=True)
        except TypeError as error:
            raise TurnFailed(f"in {channel!r} of the graph's state, {error}") from None


def _address(config: RunnableConfig, checkpoint: Checkpoint) -> RunnableConfig:
    where = config["configurable"]
    return {
        "configurable": {
            "thread_id": where["thread_id"],
            "checkpoint_ns": where.get("checkpoint_ns", ""),
            "checkpoint_id": checkpoint["id"],
        }
    }

"""The shards of one store as named Ray actors. Ray's blocking calls are made off the loop."""

import asyncio
import os
import re
import socket
import threading
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from greenroom.bus import GreenroomError

_HOST_AND_PORT = re.compile(r"(?:ray://)?([^/]+):(\d+)")
_joining = threading.Lock()


class Plan(Struct, frozen=True, kw_only=True):
    """All that a shard needs in order to start, on any node and at any later time."""

    store: str
    store_id: str
    shards: int
    patience: float
    hang_seconds: float | None
    application: bytes
    """A pickle of the `setup` function and the options."""

    def __repr__(self) -> str:
        return f"<{self.shards} shards>"  # the URL may hold a password

    @property
    def namespace(self) -> str:
        return f"greenroom-{self.store_id}"

    def name(self, number: int) -> str:
        return f"shard-{number}-of-{self.shards}"


def options_of(setup: Callable[[], Mapping[str, Any]] | None, given: Mapping[str, Any]) -> Any:
    return {**(setup() if setup else {}), **given}


async def join(address: str) -> None:
    """Join a cluster, unless this process has joined one. It stays there until it ends."""

    def init() -> None:
        import ray

        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        with _joining:
            if not ray.is_initialized():
                if head := _HOST_AND_PORT.fullmatch(address):  # Ray would keep trying for minutes
                    socket.create_connection((head[1].strip("[]"), head[2]), 10).close()
                local = {"include_dashboard": False} if address == "local" else {}
                ray.init(address, configure_logging=False, **local)  # type: ignore[arg-type]

    try:
        await asyncio.to_thread(init)
    except (OSError, ValueError, RuntimeError) as error:
        raise GreenroomError(f"the Ray cluster at {address!r} cannot be joined: {error}") from error


async def find(plan: Plan, name: str) -> Any:
    import ray

    return await asyncio.to_thread(ray.get_actor, name, plan.namespace)


async def find_or_start(shard: type, plan: Plan, number: int, options: Mapping[str, Any]) -> Any:
    def start() -> Any:
        import ray

        chosen = {"num_cpus": 1, "scheduling_strategy": "SPREAD", **options}
        actor_class: Any = ray.remote(shard).options(
            name=plan.name(number),
            namespace=plan.namespace,
            get_if_exists=True,
            lifetime="detached",
            max_restarts=-1,
            enable_task_events=False,
            **chosen,
        )
        return actor_class.remote(plan, number)

    return await asyncio.to_thread(start)


async def strangers(plan: Plan) -> list[str]:
    """The names of this store's shards that were started with another count."""
    import ray

    named = await asyncio.to_thread(ray.util.list_named_actors, all_namespaces=True)
    ours = {each["name"] for each in named if each["namespace"] == plan.namespace}
    return sorted(ours - set(map(plan.name, range(plan.shards))))


async def end(actor: Any) -> None:
    import ray

    await asyncio.to_thread(ray.kill, actor)

"""Calls of users' actors across shards. An instance lives where its session does, hidden or not."""

import asyncio
import pickle
from collections.abc import Callable, Mapping
from functools import cache
from types import MappingProxyType
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from greenroom.actors import Context, Session
from greenroom.actors.events import ToolProgress
from greenroom.actors.handles.ports import Ports
from greenroom.actors.session.instances import Instances
from greenroom.actors.tools.actor_classes import ActorClass
from greenroom.actors.tools.method_call import Request
from greenroom.actors.values.ids import ledger_id
from greenroom.bus import Event, InvalidArgument
from greenroom.bus.tenancy import qualified, tenant_of
from greenroom.kernel import well_formed

from .directory import Directory
from .wire import pack


class _SentContext(Struct, frozen=True):
    """What can travel of a `Context`. The receiving shard adds its own `deps` and handles."""

    session_id: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, context: Context[Any]) -> "_SentContext":
        fields = asdict(context)
        del fields["deps"], fields["session"], fields["progress"]
        session_id = qualified(context.tenant, context.session_id)
        return cls(session_id, {name: _plain(value) for name, value in fields.items()})


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else value


class RoutedInstances:
    def __init__(self, directory: Directory, instances: Instances, ports: Ports) -> None:
        self._directory = directory
        self._instances = instances
        self._ports = ports
        self._packed = cache(_pack_class)

    async def route(self, actor: ActorClass, request: Request) -> Any:
        """A call is never repeated: if its shard is lost, it may have taken effect."""

        async def attempt(shard: int) -> Any:
            if shard == directory.number:
                return await self._instances.serve(actor, request)
            kwargs = {
                name: _SentContext.of(value) if isinstance(value, Context) else value
                for name, value in request.kwargs.items()
            }
            sent = (actor.name, self._packed(actor), replace(request, kwargs=kwargs))
            return pickle.loads(await directory.call_shard(shard, "call_actor", *sent, plain=False))

        self._instances.require_started()
        directory, home = self._directory, self._instances.home_of(actor, request.key)
        if actor.scope == "session":
            return await directory.at_home(home, attempt)
        tenant = tenant_of(home)  # its hidden sessions are below its ledger
        return await attempt(directory.shard_of(ledger_id(tenant) if tenant else home))

    async def serve(self, name: str, packed_class: bytes | None, request: Request) -> bytes:
        """A class that this shard's agents have is used as it is here, with its arguments."""
        classes = self._instances.classes
        if name not in classes:
            if packed_class is None:
                raise InvalidArgument(f"no agent has the actor {name!r}, which takes arguments")
            classes[name] = ActorClass(pickle.loads(packed_class))
        kwargs = {
            key: self._context(value, request.method) if isinstance(value, _SentContext) else value
            for key, value in request.kwargs.items()
        }
        return pack(await self._instances.serve(classes[name], replace(request, kwargs=kwargs)))

    def _context(self, sent: _SentContext, method: str) -> Context[Any]:
        fields: dict[str, Any] = {
            name: MappingProxyType(value) if isinstance(value, dict) else value
            for name, value in sent.fields.items()
        }
        settings, session = (
            self._ports.settings,
            Session(self._ports.of_tenant(sent.fields["tenant"]), sent.session_id),
        )
        progress = self._progress(sent, method, asyncio.get_running_loop())
        return Context(deps=settings.deps, session=session, progress=progress, **fields)

    def _progress(
        self, sent: _SentContext, name: str, loop: asyncio.AbstractEventLoop
    ) -> Callable[[str], None]:
        async def show(text: str) -> None:
            data = ToolProgress(sent.fields["call_id"], name, well_formed(str(text)))
            turn_id, now = sent.fields["turn_id"], self._ports.settings.clock()
            event = Event(data.topic, sent.session_id, turn_id, None, now, data, True)
            home = await self._directory.home_of(sent.session_id)
            await self._directory.call_shard(home, "emit", event)

        def progress(text: str) -> None:
            asyncio.run_coroutine_threadsafe(show(text), loop)

        return progress


def _pack_class(actor: ActorClass) -> bytes | None:
    return None if actor.args or actor.kwargs else pack(actor.type)

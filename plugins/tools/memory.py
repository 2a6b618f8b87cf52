"""The `memory` tool: entries by namespace and key, which outlast compaction and restarts."""

from collections.abc import Iterable
from inspect import getdoc
from typing import Any, Literal

import msgspec

from greenroom.actors import Context, MemoryEntry, SessionCalls, ToolError, tool
from greenroom.kernel import Plugin

from .settings import OUTPUT, listed

_PREVIEW = 200


class Memory(Plugin):
    """Gives `memory`. Entries are private to their session, except in the `shared` namespaces.

    Each tenant has its own shared namespaces.
    """

    name = "memory"
    _runtime: Any

    def __init__(self, *, shared: Iterable[str] = ()) -> None:
        self._shared = listed(shared, "shared")

    def provides(self) -> Iterable[object]:
        description = (getdoc(self._memory) or "").partition("\n")[0]
        if self._shared:
            description += f" Other sessions share these namespaces: {', '.join(self._shared)}."
        # Retried after a crash, a write could undo what another session has written since.
        make = tool(name="memory", description=description, idempotent=not self._shared)
        return [make(self._memory)]

    async def start(self, runtime: Any) -> None:
        self._runtime = runtime

    async def _memory(
        self,
        context: Context[Any],
        action: Literal["set", "get", "list", "delete"],
        key: str = "",
        value: str | None = None,
        namespace: str = "",
    ) -> str:
        """Keep notes that outlast the conversation's context.

        Args:
            key: The entry's name. For `list`, only keys that start with it.
            value: The text to keep, for `set`.
            namespace: "default" unless given. Without it, `list` shows every namespace.
        """
        if action == "list":
            spaces = [namespace] if namespace else ["", *self._shared]
            found = [each for space in spaces for each in await self._entries(context, space)]
            return _listing([entry for entry in found if entry.key.startswith(key)])
        if not key:
            raise ToolError(f"`{action}` needs a key.")
        namespace = namespace or "default"
        missing = f"There is no entry {key!r} in the namespace {namespace!r}."
        if action == "get":
            for entry in await self._entries(context, namespace):
                if entry.key == key:
                    return _text(entry.value)
            raise ToolError(missing)
        if context.incognito and namespace in self._shared:
            raise ToolError(
                f"An incognito session cannot change the shared namespace {namespace!r}. "
                "Use another namespace."
            )
        owner = await self._owner(context, namespace)
        if action == "delete":
            return "Deleted." if await owner.forget(key, namespace) else missing
        if value is None:
            raise ToolError("`set` needs a value.")
        await owner.remember(key, value, namespace)
        return "Saved."

    async def _owner(self, context: Context[Any], namespace: str) -> SessionCalls:
        if namespace not in self._shared:
            return context.session
        owner = self._runtime.tenant(context.tenant) if context.tenant else self._runtime
        shared: SessionCalls = await owner.sessions.shared(namespace)
        return shared

    async def _entries(self, context: Context[Any], namespace: str) -> list[MemoryEntry]:
        """Those of one namespace, or else all that are private."""
        entries = await (await self._owner(context, namespace)).memories()
        return [entry for entry in entries if namespace in ("", entry.namespace)]


def _text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _listing(entries: list[MemoryEntry]) -> str:
    lines, room = [], OUTPUT
    for entry in entries:
        text = " ".join(_text(entry.value).split())
        more = "…" * (len(text) > _PREVIEW)
        lines.append(f"{entry.namespace}/{entry.key}: {text[:_PREVIEW]}{more}")
        if (room := room - len(lines[-1])) < 0 and (left := len(entries) - len(lines)):
            lines.append(f"[{left:,} more; give a namespace or the start of a key]")
            break
    return "\n".join(lines) or "There are no entries."

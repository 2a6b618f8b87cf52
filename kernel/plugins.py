"""The plugin protocol, and the registry that checks, starts and stops plugins."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct

from greenroom.bus import Log, Pattern, Start, Target, failure_fields
from greenroom.bus.attachment import check_delivery

from .errors import PluginError

log = Log("greenroom.plugins")

T = TypeVar("T")

_START_SECONDS = 120.0


class Plugin:
    """Extends a runtime. Subclass it, set `name`, and override what you need."""

    name: str = ""

    def provides(self) -> Iterable[object]:
        """The plugin's tools, toolsets, providers, hooks, subscribers and `Child` actors.

        It is called once, before `start`, and must not start anything itself.
        """
        return ()

    async def start(self, runtime: Any) -> None:
        """Called with the `Runtime` once its store is open, before any turn resumes."""

    async def stop(self) -> None:
        """Called after the last turn has stopped, in the reverse order of starting."""


class Subscriber(Struct, frozen=True):
    """A plugin's subscription, attached for as long as the runtime runs. See `Bus.attach`."""

    pattern: str
    target: Target
    name: str | None = None
    start: Start = "now"
    concurrency: int = 1
    max_attempts: int | None = None

    def __post_init__(self) -> None:
        Pattern(self.pattern)
        check_delivery(self.name, self.concurrency, self.max_attempts)


class Registry:
    """The loaded plugins. `kinds` are the types of thing that a plugin may provide.

    Raises:
        PluginError: A plugin has no name or a duplicate one, or its `provides` fails or is invalid.
    """

    def __init__(self, plugins: Iterable[Plugin], kinds: Sequence[type]) -> None:
        self.provided: dict[str, list[object]] = {}
        """What each plugin provides, by the plugin's name."""
        self._plugins = list(plugins)
        self._started: list[Plugin] = []
        for plugin in self._plugins:
            things = self._inspect(plugin, tuple(kinds))
            self.provided[plugin.name] = things

    def _inspect(self, plugin: Plugin, kinds: tuple[type, ...]) -> list[object]:
        if not isinstance(plugin, Plugin):
            raise PluginError(f"{plugin!r} is not a plugin; pass an instance of a Plugin subclass")
        name = plugin.name
        if not (name and isinstance(name, str)):
            raise PluginError(f"plugin {type(plugin).__name__} has no name; set its `name`")
        if name in self.provided:
            raise PluginError(f"two plugins are named {name!r}")
        try:
            things = list(plugin.provides())
        except (Exception, asyncio.CancelledError) as error:
            cause = str(error) or type(error).__name__
            raise PluginError(f"plugin {name!r} failed in provides(): {cause}") from error
        for thing in things:
            if not isinstance(thing, kinds):
                known = ", ".join(kind.__name__ for kind in kinds)
                raise PluginError(f"plugin {name!r} provides {thing!r}, which is none of: {known}")
        return things

    def each(self, kind: type[T]) -> Iterator[tuple[str, T]]:
        """Every provided thing of one kind, with its plugin's name."""
        for name, things in self.provided.items():
            yield from ((name, thing) for thing in things if isinstance(thing, kind))

    async def start(self, runtime: object) -> None:
        """Start the plugins in order.

        Raises:
            PluginError: One failed or timed out. `stop` stops those before it.
        """
        for plugin in self._plugins:
            try:
                await _call_hook(partial(plugin.start, runtime), _START_SECONDS)
            except Exception as error:
                cause = str(error) or type(error).__name__
                raise PluginError(f"plugin {plugin.name!r} failed in start(): {cause}") from error
            self._started.append(plugin)

    async def stop(self, seconds_each: float) -> None:
        """Stop the started plugins in reverse order. Failures and timeouts are logged."""
        while self._started:
            plugin = self._started.pop()
            try:
                await _call_hook(plugin.stop, seconds_each)
            except Exception as error:
                log.error("plugin failed in stop()", plugin=plugin.name, **failure_fields(error))


async def _call_hook(hook: Callable[[], Awaitable[None]], seconds: float) -> None:
    """Run a hook with a time limit. A `CancelledError` of its own becomes a `RuntimeError`."""
    task = asyncio.current_task()
    assert task is not None
    cancellations = task.cancelling()
    try:
        async with asyncio.timeout(seconds):
            await hook()
    except asyncio.CancelledError as error:
        if task.cancelling() > cancellations:
            raise
        raise RuntimeError(f"it raised {error!r}") from error

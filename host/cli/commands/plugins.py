"""`greenroom plugins`: lists what each plugin provides."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from greenroom import Child, Hook, Provider, Runtime, Subscriber

from ..config import flags
from ..config.settings import Settings
from ..hosting import hosts, loading
from ..ui import terminal


class _Row(Struct):
    name: str
    enabled: bool
    package: str | None
    """None for a built-in one."""
    provides: dict[str, list[str]]


@flags.command()
@flags.together(flags.workspace, flags.tools, flags.local)
async def plugins(settings: Settings) -> None:
    """List the plugins and what each gives.

    Those that are enabled are started, on a store in memory. The others are not even imported.
    """
    hosts.require_local(settings, "plugins")
    installed = {
        name: point.dist.name if point.dist else point.module
        for name, point in loading.installed().items()
    }
    async with Runtime(":memory:", **loading.assemble(replace(settings, app=None))) as runtime:
        rows = [
            _Row(name, True, installed.get(name), _by_kind(things))
            for name, things in runtime.plugins.items()
        ]
    rows += [
        _Row(n, False, package, {}) for n, package in installed.items() if n not in settings.plugins
    ]
    if settings.json:
        return terminal.out_json(rows)
    lines = ((row.name, row.package or "built in", _summary(row)) for row in rows)
    return terminal.table(lines, ("PLUGIN", "FROM", "GIVES"))


def _by_kind(things: Sequence[object]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {
        "providers": [each.name for each in things if isinstance(each, Provider)],
        "tools": [each.name for each in loading.tools(things)],
        "hooks": [each.point for each in things if isinstance(each, Hook)],
        "subscribers": [each.pattern for each in things if isinstance(each, Subscriber)],
        "actors": [each.label for each in things if isinstance(each, Child)],
    }
    return {kind: names for kind, names in found.items() if names}


def _summary(row: _Row) -> str:
    if not row.enabled:
        return f"not enabled; add [plugins.{row.name}] to greenroom.toml"
    kinds = (f"{kind}: {', '.join(names)}" for kind, names in row.provides.items())
    return "; ".join(kinds) or "nothing at present"

"""The flags that commands share, and the decorator that turns a function into a command."""

import asyncio
import json
import shlex
from collections.abc import Callable, Coroutine, Sequence
from functools import update_wrapper
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from ..exits import until_terminated
from .settings import Settings, resolve

F = TypeVar("F", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]
Body = Callable[..., Coroutine[Any, Any, int | None] | int]

_GIVEN = "greenroom.flags"


def _remember(context: click.Context, parameter: click.Parameter, value: object) -> None:
    if context.get_parameter_source(parameter.name or "") is ParameterSource.COMMANDLINE:
        if "" in (value if isinstance(value, tuple) else (value,)):
            raise click.BadParameter("it cannot be empty")
        context.meta.setdefault(_GIVEN, {})[parameter.name] = value


def setting(*names: str, **details: Any) -> Decorator:
    """An option that goes into `Settings`, whether it comes before or after the subcommand."""
    return click.option(*names, expose_value=False, callback=_remember, **details)


def together(*decorators: Decorator) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


config = setting("--config", metavar="FILE", help="A settings file, trusted in full.")
store = setting(
    "--store", metavar="FOLDER", help="A folder or postgresql:// URL.  [default: .greenroom]"
)
as_json = setting("--json", is_flag=True, help="Print JSON.")
url = setting("--url", metavar="URL", help="Use a running `greenroom serve`, not a store.")
local = together(store, config, as_json)
common = together(store, url, config, as_json)

workspace = setting("--workspace", metavar="FOLDER", help="Where tools work.  [default: .]")
app = setting("--app", metavar="MODULE:ATTR", help="An Agent of your own, or a list of them.")
model = together(
    setting(
        "--model",
        "-m",
        metavar="NAME",
        multiple=True,
        help="provider:model, or offline. Repeat it for a fallback.",
    ),
    app,
)
small_model = setting("--small-model", metavar="NAME", help="The model for titles and summaries.")
tools = together(
    setting("--mcp", metavar="FILE", multiple=True, help="Start the servers of an mcp.json."),
    setting("--skills", metavar="FOLDER", multiple=True, help="A further folder of skills."),
)
agent = together(
    model,
    small_model,
    setting("--instructions", metavar="TEXT", help="The default agent's instructions."),
    setting("--auto-title/--no-auto-title", help="Have the small model name new sessions."),
    setting(
        "--agents-md/--no-agents-md",
        default=True,
        help="Whether the default agent is given the workspace's AGENTS.md.",
    ),
    workspace,
    setting(
        "--allow",
        metavar="WHAT",
        multiple=True,
        help="Run without asking: a tool, files, shell, mcp or all. Repeatable.",
    ),
    setting("--sandbox/--no-sandbox", default=True, help="Whether `shell` runs in a sandbox."),
    setting(
        "--reveal-errors/--no-reveal-errors",
        default=True,
        help="Whether a model is told the text of a tool's unexpected exception.",
    ),
    tools,
)


def command(name: str | None = None) -> Callable[[Body], click.Command]:
    """The function, plain or async, gets the `Settings` first, and may return an exit code."""

    def make(body: Body) -> click.Command:
        def call(**options: Any) -> int | None:
            settings = resolve(click.get_current_context().meta.get(_GIVEN, {}))
            outcome = body(settings, **options)
            if isinstance(outcome, Coroutine):
                return asyncio.run(until_terminated(outcome))
            return outcome

        return click.command(name)(update_wrapper(call, body))

    return make


def to_repeat(settings: Settings) -> str:
    """The flags that a later command needs to find the same store, agent and tools."""
    words: list[str] = []
    for name, value in settings.flags.items():
        flag = "model" if name == "fallbacks" else name.replace("_", "-")
        if name == "json" or (name == "model" and not (settings.app or settings.fallbacks)):
            continue  # a session remembers its model, if it has only one
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif name == "store" and "@" in value:
            words += ["--store", "URL"]  # it may hold a password
        else:
            for each in value if isinstance(value, tuple) else (value,):
                words += [f"--{flag}", each]
    return f" {shlex.join(words)}" if words else ""


def _pairs(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, Any]:
    pairs = {}
    for each in given:
        key, equals, text = each.partition("=")
        if not (key and equals):
            raise click.BadParameter(f"write KEY=TEXT or KEY:=JSON, not {each!r}")
        try:
            pairs[key.removesuffix(":")] = json.loads(text) if key.endswith(":") else text
        except ValueError:
            raise click.BadParameter(f"{text!r} is not JSON") from None
    return pairs


def pairs(name: str, help: str) -> Decorator:
    """A repeatable option that gives a dict. `KEY=TEXT` is text, and `KEY:=JSON` any value."""
    return click.option(name, metavar="KEY=VALUE", multiple=True, callback=_pairs, help=help)

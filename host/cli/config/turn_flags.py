"""The flags of `chat` and `run`: which session, and what its turns may do."""

import math
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, Literal

import click
from msgspec import Struct

from greenroom import Budget, Sampling, TurnOptions

from . import flags

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPAN = re.compile(r"(\d+(?:\.\d+)?) ?([smhdw]) ?")
_COUNT = click.IntRange(min=1)


class _Amount(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number", param, ctx)
        return number


class TurnFlags(Struct, frozen=True, kw_only=True):
    """The values of `options`."""

    last: bool
    session: str | None
    id: str | None
    agent: str | None
    title: str | None
    metadata: dict[str, Any]
    incognito: bool
    tools: Sequence[str]
    paths: Sequence[str]
    tool_choice: str
    max_steps: int | None
    temperature: float | None
    top_p: float | None
    max_tokens: int | None
    seed: int | None
    thinking: int | None
    budget_tokens: int | None
    budget_cost: float | None
    budget_per: Literal["turn", "session"]

    def __post_init__(self) -> None:
        if self.last + (self.session is not None) + (self.id is not None) + self.incognito > 1:
            raise click.UsageError(
                "give only one of --continue, --session, --id and --incognito",
                click.get_current_context(),
            )

    @property
    def names_a_session(self) -> bool:
        return self.last or self.session is not None or self.id is not None

    def turn_options(self) -> TurnOptions:
        sampling = Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            max_tokens=self.max_tokens,
            seed=self.seed,
            thinking=self.thinking,
        )
        budget = Budget(tokens=self.budget_tokens, cost=self.budget_cost, per=self.budget_per)
        tools = tuple(name.strip() for each in self.tools for name in each.split(","))
        return TurnOptions(
            tool_choice=self.tool_choice,
            allowed_tools=tuple(filter(None, tools)) if tools else None,
            allowed_paths=tuple(self.paths) or None,
            max_steps=self.max_steps,
            sampling=None if sampling == Sampling() else sampling,
            budget=None if budget == Budget(per=self.budget_per) else budget,
        )


options = flags.together(
    click.option("--continue", "-c", "last", is_flag=True, help="Go on with the last session."),
    click.option(
        "--session", "-s", metavar="SESSION", help="Go on with this one; a prefix will do."
    ),
    click.option("--id", metavar="ID", help="Use exactly this session, and make it if need be."),
    click.option("--incognito", is_flag=True, help="Write nothing of the session to disk."),
    click.option("--agent", metavar="NAME", help="The agent of a new session, among --app's."),
    click.option("--title", metavar="TEXT", help="The session's title."),
    flags.pairs("--metadata", "Set metadata of the session. Repeatable."),
    flags.agent,
    click.option("--tools", metavar="A,B", multiple=True, help="Offer only these tools."),
    click.option(
        "--path", "paths", metavar="PATH", multiple=True, help="Keep tools to it. Repeatable."
    ),
    click.option(
        "--tool-choice", metavar="CHOICE", default="auto", help="auto, none, required or a tool."
    ),
    click.option("--max-steps", metavar="N", type=_COUNT, help="Model requests in a turn."),
    click.option("--temperature", metavar="X", type=_Amount(min=0), help="For sampling."),
    click.option("--top-p", metavar="X", type=_Amount(0, 1), help="For sampling."),
    click.option("--seed", metavar="N", type=int, help="For sampling."),
    click.option("--max-tokens", metavar="N", type=_COUNT, help="Tokens in one answer."),
    click.option("--thinking", metavar="N", type=click.IntRange(min=0), help="Tokens of thought."),
    click.option("--budget-tokens", metavar="N", type=_COUNT, help="End a turn past this many."),
    click.option("--budget-cost", metavar="USD", type=_Amount(min=0), help="Or past this cost."),
    click.option(
        "--budget-per",
        type=click.Choice(["turn", "session"]),
        default="turn",
        help="What a budget counts.  [default: turn]",
    ),
    flags.common,
)


def parse_time(text: str) -> datetime | timedelta:
    """A delay such as `1h30m`, or an ISO 8601 time, which is local unless it names a zone."""
    try:
        if (delay := text.strip().removeprefix("+")) and not _SPAN.sub("", delay):
            return timedelta(seconds=sum(float(n) * _UNITS[u] for n, u in _SPAN.findall(delay)))
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is neither a delay like 90s or 1h30m, nor a time like 2030-01-31T09:00"
        ) from None

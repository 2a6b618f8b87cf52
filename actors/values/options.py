"""What one turn may do. Options are stored with the input, so a resumed turn obeys them."""

import os
from pathlib import Path
from typing import Any, Literal, cast

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from greenroom.bus import InvalidArgument

from .messages import Usage

WhenBusy = Literal["queue", "steer", "interrupt", "reject"]


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How the model picks tokens. None leaves a setting to the provider."""

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    seed: int | None = None
    thinking: int | None = None
    """A budget of tokens for thinking; 0 turns thinking off."""
    extra: dict[str, Any] = {}
    """Fields added to the provider's request as they are."""

    def __post_init__(self) -> None:
        if isinstance(stop := cast(object, self.stop), str):  # one sequence, not its letters
            force_setattr(self, "stop", (stop,) if stop else ())


class Budget(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A cap on spending, sub-agents included. It is checked before each model request."""

    tokens: int | None = None
    cost: float | None = None
    per: Literal["turn", "session"] = "turn"

    def __post_init__(self) -> None:
        if min(self.tokens or 0, self.cost or 0) < 0 or self.per not in ("turn", "session"):
            raise InvalidArgument(f"a budget is not negative, and is per turn or session: {self}")

    def left(self, turn: Usage, session: Usage) -> "Budget":
        """What remains. An unknown cost leaves nothing, since it might have been anything."""
        spent = turn if self.per == "turn" else session
        tokens, cost = self.tokens, self.cost
        if tokens is not None:
            tokens = max(0, tokens - spent.total_tokens)
        if cost is not None and spent:
            cost = 0.0 if spent.cost is None else max(0.0, cost - spent.cost)
        return Budget(tokens=tokens, cost=cost)

    def __and__(self, other: "Budget | None") -> "Budget":
        """The lower of each cap."""
        if other is None:
            return self
        if other.per != self.per:
            raise InvalidArgument(f"a budget per {other.per} cannot narrow one per {self.per}")
        return Budget(
            tokens=_lowest(self.tokens, other.tokens),
            cost=_lowest(self.cost, other.cost),
            per=self.per,
        )


class ClientTool(Struct, frozen=True):
    """A tool that the sender of an input runs. A call of it is a question, for the role `chat`."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    """The JSON Schema of an object."""


class TurnOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Overrides for one turn. None leaves the agent's setting."""

    model: str | None = None
    """`provider:model`, or the role `large` or `small`."""
    tool_choice: str = "auto"
    """`auto`; `none`; or, for the first step, `required` or the name of a tool."""
    allowed_tools: tuple[str, ...] | None = None
    allowed_paths: tuple[str, ...] | None = None
    """File tools keep to these, relative to the workspace. Sub-agents inherit them."""
    max_steps: int | None = None
    sampling: Sampling | None = None
    budget: Budget | None = None
    """Applies beside the agent's own."""
    client_tools: tuple[ClientTool, ...] = ()
    """Offered to the model beside the agent's tools."""

    def __post_init__(self) -> None:
        if self.max_steps is not None and self.max_steps < 1:
            raise InvalidArgument(f"max_steps must be at least 1, not {self.max_steps}")

    def choice_at(self, step: int) -> str:
        """The tool choice for a step, counted from 0. Forcing every step would never end."""
        return self.tool_choice if step == 0 or self.tool_choice == "none" else "auto"

    def allows(self, tool: str, step: int) -> bool:
        listed = self.allowed_tools is None or tool in self.allowed_tools
        return listed and self.choice_at(step) in ("auto", "required", tool)

    def narrowed(self, other: "TurnOptions", workspace: Path, max_steps: int) -> "TurnOptions":
        """These options, less whatever `other` forbids. `max_steps` is the agent's limit."""
        tools, paths, steps = self.allowed_tools, self.allowed_paths, self.max_steps
        if other.allowed_tools is not None:
            both = (name for name in tools or () if name in other.allowed_tools)
            tools = other.allowed_tools if tools is None else tuple(both)
        if other.allowed_paths is not None:
            paths = _common_paths(paths, other.allowed_paths, workspace)
        return replace(
            self,
            allowed_tools=tools,
            allowed_paths=paths,
            tool_choice="none" if other.tool_choice == "none" else self.tool_choice,
            max_steps=min(other.max_steps, steps or max_steps) if other.max_steps else steps,
            budget=self.budget & other.budget if self.budget else other.budget,
        )


NO_OPTIONS = TurnOptions()


def _lowest(*caps: Any) -> Any:
    return min((cap for cap in caps if cap is not None), default=None)


def _common_paths(
    ours: tuple[str, ...] | None, theirs: tuple[str, ...], workspace: Path
) -> tuple[str, ...]:
    """The paths of each list that lie within the other. An allowed path follows no link."""

    def within(path: str, folders: tuple[str, ...]) -> bool:
        full, *others = (Path(os.path.normpath(workspace / each)) for each in (path, *folders))
        return any(map(full.is_relative_to, others))

    if ours is None:
        return theirs
    kept = [path for path in ours if within(path, theirs)]
    return (*kept, *(path for path in theirs if within(path, ours) and not within(path, (*kept,))))

"""An agent, and the port for the loop that runs its turns.

The session calls `Loop.step` whenever a turn is running and has no open tool call. It stores what
the step returns, runs any tool calls in it, and calls `step` again when they all have results. A
step that a crash cuts off is run again, so effects belong in tools, which start at most once.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from greenroom.bus import InvalidArgument

from ..values.events import HistorySaved, InputAccepted
from ..values.history import SavedHistory
from ..values.messages import Message, Part
from ..values.options import Budget, ClientTool, Sampling, TurnOptions
from .model import Model, ModelReply, ModelRequest, ToolSpec
from .runs import RunLog
from .tools import Context, Tool, takes

Models = str | Model | Sequence[str | Model]


class Agent(Struct, frozen=True, kw_only=True, eq=False):
    """A model, instructions and tools, under a name by which sessions find it after a restart."""

    model: Models = ""
    """`provider:model`, a `Model`, or a list to fall back along. A `loop` may do without."""
    name: str = "default"
    instructions: str | Callable[[Context[Any]], str | Awaitable[str]] = ""
    """A callable is asked before each model step. It must not block."""
    tools: Sequence[Any] = ()
    """Tools, functions, toolsets, actor classes with `@tool` methods, and other agents.

    A string names a plugin's tool, a whole plugin or an agent; "*" is every plugin's tools.
    """
    description: str = ""
    """What another agent is told when this one is its tool."""
    output: Any = None
    """A msgspec or pydantic type. The final answer is validated as one."""
    small_model: Models | None = None
    """For titles and summaries. None uses `model`."""
    sampling: Sampling = Sampling()
    max_steps: int = 50
    """Model requests in one turn."""
    max_repeats: int | None = 5
    """A turn fails when this many of its recent steps made the same calls with the same results."""
    budget: Budget | None = None
    context_messages: int | None = None
    """Send the model only the last so many messages, in whole rounds."""
    context_tokens: int | None = None
    """Send the model only the last so many tokens of messages, in whole rounds."""
    auto_compact: bool = True
    """Summarise the older rounds near the model's limit, and after it reports an overflow."""
    auto_title: bool = False
    """Have the small model name each session that has no title."""
    approval_timeout: float | None = None
    """Seconds after which an unanswered approval counts as denied."""
    loop: "Loop | None" = None
    """What runs in a turn. None is the built-in chat loop."""
    handoffs: Sequence["Agent | str"] = ()
    """Agents, or their names, that it may hand the session to. Each is a tool `transfer_to_…`."""

    def __post_init__(self) -> None:
        if not (self.name and isinstance(self.name, str)):
            raise InvalidArgument(f"an agent's name is some text, not {self.name!r}")
        if not (_are_models(self.model) and (self.model or self.loop)):
            raise InvalidArgument(
                f"agent {self.name!r} needs a Model or a name such as 'offline', not {self.model!r}"
            )
        if not (self.small_model is None or _are_models(self.small_model)):
            raise InvalidArgument(
                f"small_model of agent {self.name!r} cannot be {self.small_model!r:.80}"
            )
        for field, items in (("tools", self.tools), ("handoffs", self.handoffs)):
            if isinstance(items, str) or not isinstance(items, Sequence):
                raise InvalidArgument(f"the {field} of agent {self.name!r} must be a list")
        if not (isinstance(self.instructions, str) or takes(self.instructions, "context")):
            raise InvalidArgument(
                f"the instructions of agent {self.name!r} must be text, or a function of a Context"
            )
        for field, kind in _KINDS.items():
            if not isinstance(value := getattr(self, field), kind):
                raise InvalidArgument(f"{field} of agent {self.name!r} cannot be {value!r:.80}")
            if isinstance(value, (int, float)) and not 0 < value <= _LARGEST:
                raise InvalidArgument(
                    f"{field} of agent {self.name!r} must be above 0, and at most {_LARGEST:,}"
                )


def _are_models(given: object) -> bool:
    if isinstance(given, (list, tuple)):
        return bool(given) and all(each and isinstance(each, (str, Model)) for each in given)
    return isinstance(given, (str, Model))


class Reply(Struct, frozen=True, gc=False):
    """A step's result: the next assistant message. Without tool calls, it ends the turn."""

    parts: Sequence[Part]
    output: Any = None
    """Becomes `TurnResult.output`. It must be storable as JSON."""
    truncated: bool = False
    """A token limit cut the answer short."""
    correction: str | None = None
    """If given, the turn does not end: this is added as a user message, and a step follows."""
    history: HistorySaved | None = None
    """Without tool calls: the next entry of `Step.history`. Its data must be storable as JSON."""


class Compaction(Struct, frozen=True):
    """A step's result: `summary` replaces the context up to the message with the id `through`."""

    summary: str
    through: str


class Step(Protocol):
    """What a loop is given for one step."""

    agent: Agent
    messages: list[Message]
    """The context within the agent's window, oldest first. Do not change the messages."""
    history: SavedHistory | None
    """What earlier replies have saved in the loop's own format. Do not change it."""
    options: TurnOptions
    number: int
    """How many assistant messages the turn has so far."""
    output_schema: dict[str, Any] | None
    """The JSON Schema of `agent.output`."""

    def context(self) -> Context[Any]:
        """The context that tools and hooks get."""

    async def instructions(self) -> str:
        """The agent's instructions, followed by those of its toolsets."""

    def tools(self) -> list[ToolSpec]:
        """The agent's tools that this turn may call."""

    def model(self, role: Literal["small"] | None = None) -> Model:
        """The model that the turn, the session or the agent selects, or their small one."""

    async def generate(
        self, model: Model, request: ModelRequest, *, stream: bool = True
    ) -> ModelReply:
        """Ask a model and count its usage. With `stream`, its text is published as deltas.

        Raises:
            ModelError: The request failed. If the step does not catch it, the turn fails.
            TurnFailed: The budget is spent, or a hook has denied the request or its answer.
        """

    def last_text(self) -> str:
        """The text of the turn's last assistant message that has any."""

    def say(self, text: str) -> None:
        """Publish text as a delta. It is stored only if the turn is cut off during this step."""

    async def log(self) -> RunLog:
        """Make this step a run, which can store results, wait and call tools as it goes."""


class Loop(ABC):
    """Decides what happens in a turn. One instance serves many sessions, so it keeps no state."""

    has_own_tools = False
    """Whether its runs call tools that the agent does not list."""
    takes_client_tools = False
    waits_for_model = False
    """Whether each step is a request to `step.model()`, and safe to run again from its start.

    Its turns then wait asleep for that model's `Capacity`, and are held through an outage.
    """

    @abstractmethod
    async def step(self, step: Step) -> Reply | Compaction:
        """Take the turn one step further. Any exception, such as `TurnFailed`, fails the turn."""

    async def compact(self, step: Step) -> Compaction | None:
        """Summarise all of `step.messages`, for `session.compact()`. None leaves them."""
        raise InvalidArgument(f"agent {step.agent.name!r} cannot compact a session")

    def check(self, agent: Agent, input: InputAccepted, busy: bool) -> None:
        """Raise `InvalidArgument` for an input whose options or steering it would not honour."""
        return

    def client_tool(self, given: ClientTool) -> Tool:
        """With `takes_client_tools`: the tool that stands for one of a turn's `client_tools`."""
        raise NotImplementedError

    def sub_agents(self) -> Iterable[Agent]:
        """The agents that its runs may call, which the runtime then has too."""
        return ()

    def title_agent(self, agent: Agent) -> Agent:
        """For `auto_title`: an agent that gets the first message, and whose output is a title."""
        raise InvalidArgument(f"agent {agent.name!r} cannot have auto_title")


_LARGEST = 10**10  # as seconds from now, still a date
_KINDS: dict[str, Any] = {
    "description": str,
    "sampling": Sampling,
    "loop": Loop | None,
    "budget": Budget | None,
    "max_steps": int,
    "max_repeats": int | None,
    "context_messages": int | None,
    "context_tokens": int | None,
    "approval_timeout": float | int | None,
}

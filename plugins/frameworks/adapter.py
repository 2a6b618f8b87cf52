"""What each framework's folder implements."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from msgspec import Struct

from .turn import HostedTurn


class Ending(Struct, frozen=True):
    """How a framework's run ended."""

    output: Any
    """Text is the turn's answer, None leaves it at the model's last text, the rest is `output`."""
    result: Any
    """The framework's own result, for the function given as `hosted(output=...)`."""
    history: Any
    """JSON: the next entry of `HostedTurn.saved`, with all that the earlier ones lack."""
    replaces: bool = False
    """The entry is the whole history, and the earlier ones are dropped."""


class Adapter(ABC):
    """One agent of a framework. It serves many sessions at once, and never changes the agent."""

    takes_input: ClassVar[bool] = False
    """Whether it honours `hosted(input=...)`, which it finds in `HostedTurn.make_input`."""
    name: str | None = None
    description: str = ""
    output: Any = None
    """The type of a structured output, if it is known and every turn ends with one."""

    @abstractmethod
    def __init__(self, agent: Any, options: Mapping[str, Any]) -> None:
        """`options` are for the framework's run function. Raises `InvalidArgument`."""

    @abstractmethod
    def tool_names(self) -> tuple[Collection[str], bool]:
        """The tools that can be listed before a run, and whether there can be no others."""

    @abstractmethod
    async def run(self, turn: HostedTurn) -> Ending:
        """Run the agent, with each model request and tool call passed through `turn`.

        It is called again from the start after a crash or a long wait, and is cancelled to suspend.
        """

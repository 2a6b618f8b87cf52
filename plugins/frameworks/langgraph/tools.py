"""A tool's call, made through the turn.

What a call gave is stored under one of the keys "returned", "interrupts", "command", "invalid" and
"unstorable". "asked" counts its calls of `interrupt()`, since a task's answers go by position.
"""

from base64 import b64decode
from collections.abc import Awaitable, Callable
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, ToolException
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.types import Command, interrupt
from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticCustomError, to_json

from greenroom.actors import Image, TurnFailed

from ..calls import Call, NoResult, Returned
from . import approvals, internals
from .messages import plain
from .places import Place

Run = Callable[[Any, RunnableConfig], Awaitable[Any]]


async def call(
    place: Place, tool: BaseTool, given: Any, options: dict[str, Any], run: Run, threaded: bool
) -> Any:
    """Return or raise what the tool did. `given` and `options` are as for `BaseTool.run`."""
    turn, codec, call_id = place.round.turn, place.round.codec, options.get("tool_call_id")
    arguments = _Arguments(tool, given)
    decisions = approvals.decisions_on(place.round, tool.name, call_id)
    has_run, asked = False, 0
    raised: Exception | None = None

    def count() -> None:
        nonlocal asked
        asked += 1

    def check(edited: dict[str, Any]) -> None:
        if decisions and "edit" not in decisions:
            raise ValueError(f"the agent allows no edits of {tool.name!r}")
        arguments.check(edited)

    async def body(edited: dict[str, Any]) -> Returned:
        nonlocal has_run, raised
        has_run, config = True, internals.watching_interrupts(options.get("config"), count)
        images: list[Image] = []
        try:
            kind, value = "returned", await run(arguments.for_tool(edited), config)
            text, failed, images = _shown(value)
        except GraphInterrupt as pause:
            kind, value, text, failed = "interrupts", pause.args[0], "Paused to ask.", True
        except ParentCommand as jump:
            kind, value = "command", jump.args[0]
            text, failed, images = _shown(value)
        except ValidationError as error:
            raised = error
            kind, value, text, failed = "invalid", _faults(error), str(error), True
        try:
            stored = {kind: codec.encode(value)}
        except TypeError as error:
            stored = {"unstorable": f"tool {tool.name!r} ran, but {error}"}
        return Returned(stored | {"asked": asked} if asked else stored, text, failed, images)

    schema = tool.args_schema if isinstance(tool.args_schema, dict) else {}
    made = Call(
        name=tool.name,
        arguments=arguments.shown,
        body=body,
        id=call_id,
        scope=place.scope(),
        check=None if schema and (not decisions or "edit" in decisions) else check,
        schema=schema,
        needs_approval=bool(decisions),
        threaded=threaded,
    )
    async with place.round.calling((made.scope, tool.name, call_id) if call_id else object()):
        outcome = await turn.call(made)
    if isinstance(outcome, NoResult):
        return _without_result(tool, given, call_id, outcome.text)
    stored = codec.decode(outcome.value)
    if not has_run:
        _ask_again(stored)
    if "interrupts" in stored:
        raise GraphInterrupt(stored["interrupts"])
    if "command" in stored:
        raise ParentCommand(stored["command"])
    if "invalid" in stored:
        raise raised or _validation_error(*stored["invalid"])
    if "unstorable" in stored:
        turn.fail(failure := TurnFailed(stored["unstorable"]))
        raise failure
    return stored["returned"]


class _Arguments:
    """A tool's input, and the JSON of it that hooks and approvers see."""

    def __init__(self, tool: BaseTool, given: Any) -> None:
        self._tool, self._given = tool, given
        if isinstance(given, dict):
            self._own = internals.without_injected(tool, given)
        else:
            self._own = {next(iter(tool.args), "input"): given}
        self.shown: dict[str, Any] = plain(self._own)

    def check(self, edited: dict[str, Any]) -> None:
        if injected := edited.keys() - internals.without_injected(self._tool, edited).keys():
            raise ValueError(f"{min(injected)!r} is injected by the graph")
        schema = self._tool.tool_call_schema
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            schema.model_validate(self._restored(edited))

    def for_tool(self, edited: dict[str, Any]) -> Any:
        if edited == self.shown:
            return self._given
        if not isinstance(self._given, dict):
            return next(iter(edited.values())) if edited.keys() == self.shown.keys() else edited
        injected = {name: value for name, value in self._given.items() if name not in self._own}
        return self._restored(edited) | injected

    def _restored(self, edited: dict[str, Any]) -> dict[str, Any]:
        """An argument that was not changed is still the object that the caller passed."""
        return {
            name: self._own[name] if name in self.shown and value == self.shown[name] else value
            for name, value in edited.items()
        }


def _ask_again(stored: dict[str, Any]) -> None:
    """Use up the answers that the tool did. If it paused, pause under this replay's id."""
    last = stored["interrupts"][0] if stored.get("interrupts") else None
    for _ in range(stored.get("asked", 0)):
        interrupt(last and last.value, response_schema=last and last.response_schema)


def _without_result(tool: BaseTool, given: Any, call_id: str | None, text: str) -> Any:
    if call_id is not None:
        return ToolMessage(text, tool_call_id=call_id, name=tool.name, status="error")
    proposed = [(each["name"], each["args"]) for each in internals.proposed_calls()]
    if tool.handle_tool_error or (tool.name, given) in proposed:
        return text
    raise ToolException(text)  # a node's own code would take a text for success


def _shown(value: Any) -> tuple[str, bool, list[Image]]:
    """A result's text, whether it is a failure, and its images."""
    if isinstance(value, list) and value and isinstance(value[-1], Command | ToolMessage):
        value = value[-1]
    if isinstance(value, Command) and isinstance(value.update, dict):
        messages = value.update.get("messages")
        if isinstance(messages, list) and messages and isinstance(messages[-1], ToolMessage):
            value = messages[-1]
    if not isinstance(value, ToolMessage):
        return value if isinstance(value, str) else to_json(plain(value)).decode(), False, []
    images = [
        Image(b64decode(block["base64"]), block["mime_type"])
        for block in (() if isinstance(value.content, str) else value.content_blocks)
        if block["type"] == "image" and "base64" in block and "mime_type" in block
    ]
    return str(value.text), value.status == "error", images


def _faults(error: ValidationError) -> list[Any]:
    """`ToolNode` tells the model of this class of error, which cannot be rebuilt as others are."""
    faults = [[each["type"], each["msg"], list(each["loc"])] for each in error.errors()]
    return [error.title, faults]


def _validation_error(title: str, faults: list[Any]) -> ValidationError:
    return ValidationError.from_exception_data(
        title,
        [
            {"type": PydanticCustomError(kind, message), "loc": tuple(where), "input": None}
            for kind, message, where in faults
        ],
    )

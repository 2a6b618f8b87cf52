"""The names that LangGraph and LangChain do not export. A contract test covers each."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolCall
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool
from langgraph._internal._constants import (
    CONFIG_KEY_READ,
    CONFIG_KEY_RESUMING,
    CONFIG_KEY_SCRATCHPAD,
    INTERRUPT,
    TASKS,
)
from langgraph._internal._runnable import RunnableCallable
from langgraph.prebuilt import ToolNode

__all__ = ["INTERRUPT", "TASKS", "RunnableCallable"]

NOT_RESUMING = {CONFIG_KEY_RESUMING: False}
"""Goes on from a checkpoint as if there had been no stop. A resume would pass a breakpoint, and
would make a subgraph with a memory of its own ignore its input."""


def wait_for_checkpoints(graph: Any) -> None:
    """Give this copy of a graph `durability="sync"`.

    Subgraphs would inherit that argument, and with it one that has no checkpointer fails.
    """
    usual = graph._defaults
    graph._defaults = lambda *args, **kwargs: (*usual(*args, **kwargs)[:-1], "sync")


def lacks_async_form(error: NotImplementedError) -> bool:
    """Whether a middleware has only the plain form of `wrap_model_call` or `wrap_tool_call`."""
    return str(error).startswith("Asynchronous implementation of awrap_")


def model_name(model: BaseChatModel, arguments: dict[str, Any]) -> str:
    names = model._get_ls_params(**arguments)
    return f"{names.get('ls_provider')}:{names.get('ls_model_name') or type(model).__name__}"


def without_injected(tool: BaseTool, arguments: dict[str, Any]) -> dict[str, Any]:
    return tool._filter_injected_args(arguments)


def runs_on_a_thread(tool: BaseTool) -> bool:
    return type(tool)._arun is BaseTool._arun or getattr(tool, "coroutine", True) is None


def has_middleware(node: ToolNode) -> bool:
    return bool(node._wrap_tool_call or node._awrap_tool_call)


def proposed_calls() -> list[ToolCall]:
    """Those of the last AI message in the state of the running node."""
    read = ensure_config()["configurable"].get(CONFIG_KEY_READ)
    try:
        messages = read(["messages"], False).get("messages") if read else None
    except KeyError:
        return []
    replies = (each for each in reversed(messages or ()) if isinstance(each, AIMessage))
    return next((reply.tool_calls for reply in replies), [])


def watching_interrupts(config: RunnableConfig | None, tell: Callable[[], None]) -> RunnableConfig:
    """A config under which each `interrupt()` of this task calls `tell` first."""
    config = ensure_config(config)
    if scratchpad := config["configurable"].get(CONFIG_KEY_SCRATCHPAD):

        def count() -> Any:
            tell()
            return scratchpad.interrupt_counter()

        watched = replace(scratchpad, interrupt_counter=count)
        config["configurable"] = config["configurable"] | {CONFIG_KEY_SCRATCHPAD: watched}
    return config

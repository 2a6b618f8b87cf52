"""Wraps the methods through which a graph reaches models, tools, subgraphs and threads.

A compiled graph has no hook that covers them, so their classes are changed, once for the process.
Outside a hosted run, and inside a request or a tool, each wrapper only calls what it wraps.
"""

import asyncio
import copy
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, contextmanager
from functools import cache, partial, wraps
from inspect import signature
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import base as runnables
from langchain_core.runnables.config import ContextThreadPoolExecutor, run_in_executor
from langchain_core.tools import BaseTool, simple, structured
from langgraph.pregel import Pregel

from greenroom.bus import InvalidArgument

from ..threads import WaitingThread
from ..turn import current
from . import approvals, models, tools
from .internals import RunnableCallable, lacks_async_form, runs_on_a_thread
from .places import Place, here

Function = Callable[..., Any]

_REVIEWER = "langchain.agents.middleware.human_in_the_loop"
_END = object()
_TOOL_OPTIONS = list(signature(BaseTool.run).parameters)[2:]

_threads = ContextThreadPoolExecutor(10_000, "greenroom-graph")
"""A plain node holds its thread while it waits. In the loop's small pool, a few such nodes would
keep out the work that they wait for."""


def install() -> None:
    """It can be called again, and must be if LangChain's middleware has been imported since."""
    _wrap_classes()
    if (module := sys.modules.get(_REVIEWER)) and not hasattr(module.interrupt, "__wrapped__"):
        _wrap(module, "interrupt", _review)


@cache
def _wrap_classes() -> None:
    _wrap(BaseChatModel, "invoke", _invoke)
    _wrap(BaseChatModel, "ainvoke", _ainvoke)
    _wrap(BaseChatModel, "stream", _stream)
    _wrap(BaseChatModel, "astream", _astream)
    _wrap(BaseChatModel, "generate", _refuse)
    _wrap(BaseChatModel, "agenerate", _refuse)
    _wrap(BaseChatModel, "stream_events", _events)
    _wrap(BaseChatModel, "astream_events", _events)
    _wrap(BaseTool, "run", _run)
    _wrap(BaseTool, "arun", _arun)
    _wrap(Pregel, "stream", _subgraph)
    _wrap(Pregel, "astream", _async_subgraph)
    _wrap(ContextThreadPoolExecutor, "submit", _submit)
    _wrap(ContextThreadPoolExecutor, "map", _map)
    _wrap(RunnableCallable, "ainvoke", _node)
    for module in (runnables, simple, structured):
        _wrap(module, "run_in_executor", _in_executor)


def _wrap(owner: object, name: str, hosted: Function) -> None:
    original = getattr(owner, name)

    def choose(*args: Any, **kwargs: Any) -> Any:
        if current.get() and (place := here.get(None)):
            return hosted(place, original, *args, **kwargs)
        return original(*args, **kwargs)

    async def choose_when_awaited(*args: Any, **kwargs: Any) -> Any:
        return await choose(*args, **kwargs)

    is_async = asyncio.iscoroutinefunction(original)
    setattr(owner, name, wraps(original)(choose_when_awaited if is_async else choose))


# Models


def _invoke(
    place: Place, original: Function, model: Any, /, input: Any, config: Any = None, **kwargs: Any
) -> Any:
    thread = WaitingThread(place.round.turn.loop)

    def send(model: Any, config: Any) -> Any:
        return thread.run(partial(original, model, input, config, **kwargs))

    return thread.wait(partial(models.request, place, model, config, kwargs, send))


async def _ainvoke(
    place: Place, original: Function, model: Any, /, input: Any, config: Any = None, **kwargs: Any
) -> Any:
    if asyncio.get_running_loop() is not place.round.turn.loop:
        send = partial(_in_new_loop, original)
        return await _from_other_loop(_invoke, place, send, model, input, config, **kwargs)
    return await models.request(
        place, model, config, kwargs, lambda model, config: original(model, input, config, **kwargs)
    )


def _stream(place: Place, original: Function, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    def whole(*args: Any, **kwargs: Any) -> Any:
        return models.joined(original(*args, **kwargs))

    yield _invoke(place, whole, *args, **kwargs)


async def _astream(
    place: Place, original: Function, /, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    async def whole(*args: Any, **kwargs: Any) -> Any:
        return models.joined([chunk async for chunk in original(*args, **kwargs)])

    yield await _ainvoke(place, whole, *args, **kwargs)


def _refuse(place: Place, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    raise InvalidArgument(
        f"a hosted graph cannot store a model's {original.__name__}(); use invoke, stream or batch"
    )


def _events(place: Place, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The earlier versions go through `stream`."""
    if kwargs.get("version") == "v3":
        _refuse(place, original)
    return original(*args, **kwargs)


# Tools


def _run(
    place: Place, original: Function, tool: Any, /, tool_input: Any, *args: Any, **options: Any
) -> Any:
    thread = WaitingThread(place.round.turn.loop)
    options |= zip(_TOOL_OPTIONS, args, strict=False)

    def run(given: Any, config: Any) -> Any:
        return thread.run(partial(original, tool, given, **options | {"config": config}))

    return thread.wait(partial(tools.call, place, tool, tool_input, options, run, threaded=True))


async def _arun(
    place: Place, original: Function, tool: Any, /, tool_input: Any, *args: Any, **options: Any
) -> Any:
    options |= zip(_TOOL_OPTIONS, args, strict=False)
    if asyncio.get_running_loop() is not place.round.turn.loop:
        blocking = partial(_in_new_loop, original)
        return await _from_other_loop(_run, place, blocking, tool, tool_input, **options)

    def run(given: Any, config: Any) -> Any:
        return original(tool, given, **options | {"config": config})

    return await tools.call(place, tool, tool_input, options, run, runs_on_a_thread(tool))


def _review(place: Place, original: Function, review: Any, /, **kwargs: Any) -> Any:
    answer = approvals.defer(place.round, review, kwargs.get("response_schema"))
    return answer or original(review, **kwargs)


# Subgraphs


def _subgraph(place: Place, original: Function, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    inside = place.in_subgraph()
    with closing(original(*args, **kwargs)) as chunks:
        while True:
            with _at(inside):  # not around the yield, where the caller's code runs
                chunk = next(chunks, _END)
            if chunk is _END:
                return
            yield chunk


async def _async_subgraph(
    place: Place, original: Function, /, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    inside = place.in_subgraph()
    async with aclosing(original(*args, **kwargs)) as chunks:
        while True:
            with _at(inside):
                chunk = await anext(chunks, _END)
            if chunk is _END:
                return
            yield chunk


@contextmanager
def _at(place: Place) -> Iterator[None]:
    token = here.set(place)
    try:
        yield
    finally:
        here.reset(token)


# Threads


def _submit(place: Place, original: Function, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Threads reach a model in any order, but are started in the same order each time."""
    with _at(place if pool is _threads else place.in_thread()):
        return original(pool, *args, **kwargs)


def _map(
    place: Place, original: Function, pool: Any, work: Function, /, *columns: Any, **kwargs: Any
) -> Any:
    def work_at(own: Place, *row: Any) -> Any:
        with _at(own):
            return work(*row)

    places = [place.in_thread() for _ in range(len(columns[0]))]
    return original(pool, work_at, places, *columns, **kwargs)


def _in_executor(place: Place, original: Function, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(pool if isinstance(pool, ThreadPoolExecutor) else _threads, *args, **kwargs)


async def _node(place: Place, original: Function, node: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_plain = isinstance(node.afunc, partial) and node.afunc.func is run_in_executor
    # LangGraph would run a middleware's plain hook on the event loop, where it cannot wait.
    is_hook = not node.afunc and hasattr(getattr(node.func, "__self__", None), "wrap_model_call")
    if not (is_plain or is_hook):
        try:
            return await original(node, *args, **kwargs)
        except NotImplementedError as error:  # raised before the model or the tool is reached
            if not (node.func and lacks_async_form(error)):
                raise
    node = copy.copy(node)
    node.afunc = partial(run_in_executor, _threads, node.func)
    return await original(node, *args, **kwargs)


async def _from_other_loop(blocking: Function, /, *args: Any, **kwargs: Any) -> Any:
    """For a plain node that calls `asyncio.run`, since the turn is only for its own loop."""
    return await asyncio.to_thread(blocking, *args, **kwargs)


def _in_new_loop(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return asyncio.run(function(*args, **kwargs))

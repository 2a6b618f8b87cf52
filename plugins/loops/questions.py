"""`ask_user`: lets a model put a question to the person in the conversation."""

from typing import Any, Literal

from greenroom.actors import Tool, tool

from .run import Run


async def _ask_user(run: Run[Any], question: str, choices: list[str] | None = None) -> str:
    """Ask the user a question, and wait for the answer. Use it when you cannot go on without one.

    Args:
        question: One question, complete in itself.
        choices: The possible answers, if there are only a few.
    """
    kind: Any = Literal[tuple(choices)] if choices else str
    return str(await run.ask(question, kind, role="chat"))


ask_user: Tool = tool(name="ask_user")(_ask_user)

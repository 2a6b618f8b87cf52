"""Tools that wait for the other side of the conversation: `ask_user`, and a client's own."""

from typing import Any, Literal

from greenroom.actors import ClientTool, Context, RunLog, Tool, ToolSpec, tool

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


class AskClient(Tool):
    """A call is a question, whose answer is the call's result."""

    durable = True

    def __init__(self, given: ClientTool) -> None:
        schema = {"type": "object", "properties": {}} | given.parameters
        super().__init__(ToolSpec(given.name, given.description, schema), timeout=None)

    async def run_durably(self, arguments: Any, context: Context[Any], log: RunLog) -> object:
        prompt = f"What is the result of {self.name}?"
        return await Run.execute(lambda run: run.ask(prompt, role="chat"), context, log)

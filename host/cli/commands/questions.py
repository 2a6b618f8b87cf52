"""`greenroom questions`: lists open questions, answers them, and resumes their turns."""

import click

from ..config import flags
from ..config.settings import Settings
from ..hosting import hosts
from ..ui import answers
from . import waiting


@flags.command("list")
@click.argument("session", required=False)
@flags.common
async def list_questions(settings: Settings, session: str | None) -> None:
    """List the open questions, oldest first: all, or those of SESSION and its sub-agents."""
    async with hosts.reading(settings) as host:
        owner = host.sessions if session is None else await host.sessions.find(session)
        found = await owner.questions()
        await waiting.print_all(settings, host, found, "No question waits for an answer.")


@flags.command()
@click.argument("question")
@click.argument("words", metavar="ANSWER", nargs=-1, required=True)
@flags.together(waiting.by, flags.agent, flags.common)
async def answer(settings: Settings, question: str, words: tuple[str, ...], by: str | None) -> int:
    """Answer a question, and carry its turn on.

    ANSWER is plain text for a text question, yes or no for a bool, and otherwise JSON. Without the
    --app that asked, it is checked against the question's JSON Schema, and only stored.
    """

    async def find(host: hosts.Host) -> waiting.Delivery:
        asked = await host.sessions.questions(limit=100_000)
        found = waiting.pick(asked, question, "question", "questions")
        value = answers.answer(found.schema, " ".join(words))
        return found.session_id, lambda session: session.answer(found.id, value, by)

    return await waiting.carry_on_or_store(settings, find)


@click.group(commands=[list_questions, answer], invoke_without_command=True)
@flags.common
@click.pass_context
def questions(context: click.Context) -> None:
    """List and answer the questions that workflows and tools ask.

    QUESTION is an id that `list` shows, or any unique prefix of one.
    """
    if context.invoked_subcommand is None:
        context.invoke(list_questions)

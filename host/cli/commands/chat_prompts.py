"""`/prompt` in a chat: lists the prompts of the MCP servers, or sends one."""

import shlex
from typing import Literal

from greenroom import Message
from greenroom.plugins.mcp import Prompt

from ..exits import CommandError
from ..hosting import hosts
from ..hosting.prompts import FillPrompt, ListPrompts
from ..ui.terminal import one_line, out, table
from .chat_loop import Chat


async def prompt(chat: Chat, line: str) -> None:
    """List the MCP servers' prompts, or send one."""
    if chat.settings.url:
        raise CommandError("/prompt does not work with --url; chat on the server's --store")
    offered = await hosts.inquire(chat.host, ListPrompts())
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise CommandError(f"the arguments cannot be split into words: {error}") from None
    if not offered:
        return out("No MCP server that is connected has a prompt.")
    if not words:
        return table((_usage(each), one_line(each.description)) for each in offered)
    fits = [each for each in offered if words[0] in (each.name, f"{each.server}:{each.name}")]
    if len(fits) != 1:
        how_many = "several servers have the" if fits else "there is no"
        raise CommandError(f"{how_many} prompt {words[0]!r}; /prompt lists their full names")
    [chosen] = fits
    filling = FillPrompt(chosen.server, chosen.name, _arguments(chosen, words[1:]))
    return await _send(chat, await hosts.inquire(chat.host, filling))


def _usage(prompt: Prompt) -> str:
    words = (f"{a.name}=…" if a.required else f"[{a.name}=…]" for a in prompt.arguments)
    return one_line(" ".join([f"{prompt.server}:{prompt.name}", *words]))


def _arguments(prompt: Prompt, words: list[str]) -> dict[str, str]:
    if not all("=" in word for word in words):
        raise CommandError(f"write /prompt {_usage(prompt)}, and quote a value that has spaces")
    return dict(word.split("=", 1) for word in words)


async def _send(chat: Chat, messages: list[Message]) -> None:
    """The user's last message starts a turn, and those before it join the history."""
    if not messages:
        raise CommandError("the prompt has no messages")
    last = messages.pop() if messages[-1].role == "user" else None
    if any(each.images or each.documents for each in messages):
        raise CommandError("the prompt has a file before its last message, which cannot be sent")
    for each in messages:
        role: Literal["user", "assistant"] = "user" if each.role == "user" else "assistant"
        chat.transcript.message(await (await chat.session()).add_message(role, each.text))
    if last:
        chat.transcript.message(last)
        await chat.send(last.text, last.images, last.documents)

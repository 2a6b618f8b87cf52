"""`greenroom chat` and its slash commands. A slash command's docstring is its line in /help."""

import asyncio
import os
import re
import signal
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from greenroom import Image

from ..config import flags, turn_flags
from ..config.settings import Settings
from ..config.turn_flags import TurnFlags
from ..exits import CommandError, on_signal, race
from ..hosting import hosts, turn_setup
from ..ui import answers, display, keyboard
from ..ui.terminal import one_line, out, table
from . import chat_prompts
from .chat_loop import Chat

Action = Callable[[Chat, str], Awaitable[None]]

_COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)
_ALIASES = {"/exit": "/quit", "/?": "/help", "/rename": "/title"}
_ACTIONS: dict[str, tuple[str, Action]] = {}


async def _run_command(chat: Chat, line: str) -> bool:
    if not _COMMAND.fullmatch(line.strip()):  # a path such as /etc/hosts is a message
        return False
    name, argument = [*line.split(maxsplit=1), ""][:2]
    name = _ALIASES.get(name, name.lower())
    if name not in _ACTIONS:
        raise CommandError(
            f"there is no command {name}; /help lists them, and /{name} sends it as text"
        )
    usage, action = _ACTIONS[name]
    if (argument and not usage) or (usage[:1].isupper() and not argument):
        raise CommandError(f"write {name} {usage}")
    await action(chat, argument.strip())
    return True


def _slash(name: str, usage: str = "") -> Callable[[Action], Action]:
    def register(action: Action) -> Action:
        _ACTIONS[name] = (usage, action)
        return action

    return register


@_slash("/status")
async def _status(chat: Chat, _: str) -> None:
    """The model, the size of the context, and the cost so far."""
    session = await chat.session()
    display.status(await session.status(), await session.info())


@_slash("/model", "[NAME]")
async def _model(chat: Chat, name: str) -> None:
    """Show the session's model, or change it."""
    session = await chat.session()
    if name:
        await turn_setup.require_model_use(chat.host, session)
        await hosts.require_providers(chat.host, [name])
        await session.update(models={"large": name})
    out(display.model(await session.status()) or "No model is chosen.")


@_slash("/compact")
async def _compact(chat: Chat, _: str) -> None:
    """Put a summary in the place of the context."""
    pressed = asyncio.Event()

    async def interrupted() -> None:
        await pressed.wait()
        raise CommandError("interrupted; the context is as it was")

    with on_signal(signal.SIGINT, pressed.set):
        summary = await race((await chat.session()).compact(), interrupted())
    out(summary.text if summary else "There is nothing new to summarise.")


@_slash("/title", "TEXT")
async def _title(chat: Chat, text: str) -> None:
    """Name the session."""
    await (await chat.session()).rename(text)
    out(f"The title is now: {one_line(text)}")


@_slash("/image", "FILE")
async def _image(chat: Chat, path: str) -> None:
    """Attach an image to the next message."""
    chat.images.append(Image.from_file(os.path.expanduser(path.strip("'\""))))
    out(f"The next message will have {display.count(len(chat.images), 'image')}.")


_slash("/prompt", "[NAME KEY=VALUE...]")(chat_prompts.prompt)


@_slash("/history")
async def _history(chat: Chat, _: str) -> None:
    """Show the conversation again."""
    for message in await (await chat.session()).messages(last=1000):
        chat.transcript.message(message)


@_slash("/todos")
async def _todos(chat: Chat, _: str) -> None:
    """The agent's todo list."""
    if todos := (await (await chat.session()).info()).todos:
        display.todos(todos)
    else:
        out("There are no todos.")


@_slash("/at", "WHEN TEXT")
async def _at(chat: Chat, argument: str) -> None:
    """Send a message later, as in /at 10m check the build."""
    when, _, text = argument.partition(" ")
    try:
        at = turn_flags.parse_time(when)
    except ValueError as error:
        raise CommandError(str(error)) from None
    attached = chat.attachments(text)
    await (await chat.session()).send(
        text.strip(),
        at=at,
        images=attached.images,
        documents=attached.documents,
        options=chat.choices.turn_options(),
    )
    await _timers(chat, "")


@_slash("/timers", "[TIMER]")
async def _timers(chat: Chat, timer: str) -> None:
    """List the timers and schedules, or cancel one."""
    session = await chat.session()
    if timer:
        await session.cancel_timer(timer)
    if timers := await session.timers():
        display.timers(timers)
    else:
        out("There are no timers.")


@_slash("/signal", "NAME [VALUE]")
async def _signal(chat: Chat, argument: str) -> None:
    """Send a signal. Its value is JSON, or else text."""
    name, _, value = argument.partition(" ")
    await (await chat.session()).signal(name, answers.signal_value(value.strip() or None))


@_slash("/cancel")
async def _cancel(chat: Chat, _: str) -> None:
    """Cancel the turn that waits."""
    if not await (await chat.session()).cancel():
        out("No turn is running.")


@_slash("/sessions")
async def _sessions(chat: Chat, _: str) -> None:
    """List the latest sessions."""
    display.sessions(await chat.host.sessions.list(limit=20))


@_slash("/switch", "SESSION")
async def _switch(chat: Chat, prefix: str) -> None:
    """Go on with another session."""
    if chat.choices.incognito:
        raise CommandError(
            "this chat is incognito, and that session may not be; start another chat"
        )
    await chat.join(await chat.host.sessions.find(prefix))


@_slash("/fork", "[TITLE]")
async def _fork(chat: Chat, title: str) -> None:
    """Go on in a copy of this session."""
    await chat.join(await turn_setup.fork(await chat.session(), title=title or None))


@_slash("/new", "[TITLE]")
async def _new(chat: Chat, title: str) -> None:
    """Start a new session, with the same model."""
    info = await (await chat.session()).info() if chat.has_session else None
    if info and (model := info.models.get("large")):
        given = {name: value for name, value in chat.settings.flags.items() if name != "fallbacks"}
        chat.settings = replace(
            chat.settings, model=model, fallbacks=(), flags=given | {"model": model}
        )
    chat.choices = replace(chat.choices, id=None, title=title or None)
    chat.leave()
    out("The next message starts a new session.")


@_slash("/help")
async def _help(chat: Chat, _: str) -> None:
    """This list."""
    table((f"{name} {usage}", action.__doc__) for name, (usage, action) in _ACTIONS.items())
    out('@FILE or @"A FILE" attaches text, a PDF or an image. Tab completes names and commands.')
    out("Alt-Enter breaks a line. To send text that starts with a slash, double the slash.")


@_slash("/quit")
async def _quit(chat: Chat, _: str) -> None:
    """Leave, as Ctrl-D does."""
    chat.finished = True


@flags.command()
@turn_flags.options
async def chat(settings: Settings, **given: Any) -> int:
    """Talk with an agent.

    With --continue or --session, a turn that was cut off is picked up first.
    """
    if settings.json:
        raise CommandError("`chat` prints for people; for JSON, use `greenroom run --json`")
    choices = TurnFlags(**given)
    async with turn_setup.open_host(settings, choices) as host:
        keys = keyboard.at_terminal(_ACTIONS, settings.working_folder) or keyboard.Piped()
        return await Chat(host, settings, choices, keys, _run_command).run()

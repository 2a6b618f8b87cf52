"""Registers the commands, and turns each exception into a message and an exit code."""

import os
import sys
from collections.abc import Sequence

import click

from greenroom import GreenroomError, StoreLocked

from .commands.approvals import approvals
from .commands.chat import chat
from .commands.mcp import mcp
from .commands.plugins import plugins
from .commands.questions import questions
from .commands.run import run
from .commands.serve import serve
from .commands.sessions_edit import EDIT_COMMANDS
from .commands.sessions_read import READ_COMMANDS
from .commands.signal import signal
from .commands.store import check, migrate, repair
from .commands.subscriptions import subscriptions
from .commands.tail import tail
from .commands.tenants import tenants
from .commands.tokens import tokens
from .config import flags
from .exits import BROKEN_PIPE, FAILED, INTERRUPTED, OK, USAGE_ERROR, Terminated
from .ui import terminal


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="greenroom", message="greenroom %(version)s")
@flags.common
def greenroom() -> None:
    """Host LLM agent sessions that survive any crash.

    To try it with no key and no server: greenroom chat --model offline
    """


@greenroom.group(commands=[*READ_COMMANDS, *EDIT_COMMANDS])
@flags.common
def sessions() -> None:
    """List, read and change sessions.

    SESSION is an id, or any unique prefix of an id or of the hash that `list` shows.
    """


def _tree() -> click.Group:
    turns = (chat, run, serve, approvals, questions, signal)
    others = (tail, subscriptions, tenants, tokens, plugins, mcp, check, repair, migrate)
    for command in (*turns, *others):
        greenroom.add_command(command)
    return greenroom


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    terminal.prepare()
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except BrokenPipeError:
        # Python flushes both streams as it exits, and would report the broken pipe.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return BROKEN_PIPE


def _dispatch(arguments: list[str]) -> int:
    try:
        with _tree().make_context("greenroom", arguments) as context:
            return greenroom.invoke(context) or OK
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.exceptions.NoArgsIsHelpError as bare:
        terminal.out(bare.format_message())
        return USAGE_ERROR
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "greenroom"
        terminal.print_error(f"{error.format_message()} (see `{command} --help`)")
        return USAGE_ERROR
    except KeyboardInterrupt:
        return INTERRUPTED
    except Terminated as ended:
        return ended.exit_code
    except BrokenPipeError:
        raise
    except StoreLocked as error:
        hint = "if it is `greenroom serve`, reach it with --url or greenroom.connect(url)"
        terminal.print_error(str(error) if "--url" in str(error) else f"{error}; {hint}")
    except (GreenroomError, OSError) as error:
        terminal.print_error(terminal.explain(error))
    return FAILED

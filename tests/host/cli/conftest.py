import io
import os
import sys

import pytest
import structlog

from greenroom.cli import main
from tests.fake_openai import FakeOpenAI
from tests.host.cli.driving import FLOWS, Ended, Process


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The current folder: empty, with no settings from outside."""
    folder = tmp_path / "here"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in list(os.environ):
        if name.startswith(
            ("GREENROOM_", "OPENAI_", "ANTHROPIC_", "OLLAMA_", "NO_COLOR", "PYTHONUNB")
        ):
            monkeypatch.delenv(name)
    yield folder
    structlog.reset_defaults()  # `serve` configures it
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, and requires the exit `code`."""

    def run(*arguments, stdin=b"", code=0):
        data = stdin.encode() if isinstance(stdin, str) else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        ended = Ended(main([str(each) for each in arguments]), *capsys.readouterr())
        assert ended.code == code, ended
        return ended

    return run


@pytest.fixture
def refused(cli):
    """Runs a command that must fail with one line, and gives that line."""

    def run(*arguments, code=1, **details):
        ended = cli(*arguments, code=code, **details)
        assert ended.err.startswith("greenroom: ") and ended.err.count("\n") == 1, ended
        assert ended.out == ""
        return ended.err

    return run


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setenv("GREENROOM_MODEL", "offline")


@pytest.fixture
def flows(folder):
    """The module `flows`, whose agents are workflows."""
    (path := folder / "flows.py").write_text(FLOWS)
    return path


@pytest.fixture
def server(folder, monkeypatch):
    """A scripted model, chosen by variables."""
    with FakeOpenAI() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("GREENROOM_MODEL", "openai:scripted")
        yield server
    assert server.refused == []


@pytest.fixture
def start():
    """Starts a command in a process of its own, on pipes or on a terminal."""
    started = []

    def start(*arguments, terminal=False):
        started.append(Process(arguments, terminal))
        return started[-1]

    yield start
    for process in started:
        process.close()

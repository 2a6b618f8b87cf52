import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from greenroom import Agent, SessionClosed, SessionNotFound, Todo, ToolCall, ToolOutput, tool
from tests.scripting import Script, say

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    done = subprocess.run(
        ["git", "-C", folder, *identity, *arguments], check=True, capture_output=True, text=True
    )
    return done.stdout.strip()


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    git(folder, "init", "--initial-branch=main")
    (folder / "a.txt").write_text("1")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "first")
    (folder / "a.txt").write_text("2")
    return folder


async def test_close_saves_the_state_and_restore_reports_what_changed(host, project):
    build = tool(name="build")(lambda: ToolOutput(commands=["make"], files=["a.txt"]))
    calls = [ToolCall("build"), ToolCall("build"), ToolCall("helper", {"task": "t"})]
    tools = [build, Agent(name="helper", model=Script())]
    session = await host.session(calls, tools=tools, runtime={"workspace": project})
    await say(session)
    await session.update(todos=[Todo("a", "completed"), Todo("b", "failed"), Todo("c")])
    await session.remember("k", 1)
    assert (await session.summary()).commands_run == 2

    closing = await session.close(metrics={"score": 0.5}, metadata={"why": "lunch"})
    state, summary = closing.state, closing.summary
    assert (state.git.branch, state.git.uncommitted) == ("main", 1)
    assert state.git.last_commit == git(project, "rev-parse", "HEAD")
    assert (state.working_directory, state.metrics, state.metadata) == (
        str(project),
        {"score": 0.5},
        {"why": "lunch"},
    )
    assert (summary.tasks_run, summary.tasks_succeeded, summary.tasks_failed) == (2, 1, 1)
    assert (summary.commands_run, summary.files_modified, summary.agents_spawned) == (2, 1, 1)
    assert summary.duration == (state.ended_at - state.started_at).total_seconds() > 0
    assert (await session.close(), (await session.status()).state) == (closing, "closed")
    with pytest.raises(SessionClosed, match="restore"):
        await session.send("no")

    git(project, "switch", "-c", "other")
    runtime = await host.start(
        Agent(model=Script()), clock=lambda: datetime.now(UTC) + timedelta(days=8)
    )
    await runtime.sessions.create("newer, but open")
    report = await runtime.sessions.restore()
    assert (report.session_id, report.tasks, report.agents, report.memory_entries) == ("s", 3, 1, 1)
    assert report.warnings == (
        "the session is 8 days old",
        "2 of 3 tasks are incomplete",
        "the git branch has changed from main to other",
    )
    assert (await say(await runtime.sessions.get("s"))).status == "completed"
    with pytest.raises(SessionNotFound):
        await runtime.sessions.restore()


async def test_restore_warns_of_a_missing_directory(host, project):
    session = await host.session(runtime={"workspace": project})
    await session.close()
    shutil.rmtree(project)
    assert (await session.restore()).warnings == (f"the working directory {project} is missing",)


async def test_closing_runs_no_command_that_the_repository_configures(host, project, tmp_path):
    mark = tmp_path / "ran"
    (project / ".gitattributes").write_text("* filter=x")
    for key in ("core.fsmonitor", "filter.x.clean"):
        git(project, "config", key, f"touch {mark}; cat")
    session = await host.session(runtime={"workspace": project})
    assert (await session.close()).state.git.uncommitted == 2
    assert not mark.exists()


async def test_restore_takes_the_session_closed_last_and_not_the_one_updated_last(host):
    first = await host.session()
    second = await host.runtime.sessions.create("second")
    await first.close()
    await second.close()
    await first.update(metadata={"seen": True})
    assert (await host.runtime.sessions.restore()).session_id == "second"

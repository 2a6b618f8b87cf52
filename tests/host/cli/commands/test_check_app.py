"""`check --app` replays unfinished runs against other code, and changes nothing."""

import pytest

from tests.host.cli.driving import effects
from tests.postgres_server import MISSING, PostgresServer, programs


@pytest.fixture
def waiting(cli, flows, folder):
    """A finished turn, a question, and a sub-agent that waits for a signal after a step."""
    (folder / "changed.py").write_text(flows.read_text().replace('"looked"', '"peeked"'))
    cli("run", "--app", "flows:lead", "naps 0")
    cli("run", "--app", "flows:lead", "--id", "top", "claim it", code=3)
    cli("run", "--app", "flows:lead", "--agent", "asks", "int", code=3)


def contents(folder):
    """All but what SQLite makes for any reader of the index: shared memory, and an empty log."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size]
    return {path: path.read_bytes() for path in files if path.suffix != ".sqlite-shm"}


def test_runs_that_would_be_held_are_listed_and_nothing_runs_or_changes(cli, waiting, folder):
    before = contents(folder / ".greenroom")
    assert cli("check", "--app", "flows:lead").out.endswith(
        "3 unfinished turns: none would be held\n"
    )
    found = cli("check", "--app", "changed:lead", "--json", code=1).json
    [held] = found["held"]
    assert (found["ok"], found["replayed"], held["agent"]) == (False, 3, "claim")
    assert (
        f"{held['session_id']}) of claim: {held['problem']}"
        in cli("check", "--app", "changed:lead", code=1).out
    )
    assert "step 'did'" in held["problem"]
    assert "no agent named 'lead'" in cli("check", "--app", "flows:asks", code=1).out
    assert contents(folder / ".greenroom") == before and effects() == ["looked"]


def test_a_step_or_a_call_that_is_due_does_not_run(cli, flows):
    more = 'await run.wait("paid") or await run.step(did, "a") + await run.call(did, what="b")'
    flows.write_text(flows.read_text().replace('repr(await run.wait("paid"))', more))
    cli("run", "--app", "flows:claim", "--id", "a", "go", code=3)
    cli("signal", "a", "paid")
    assert "1 unfinished turn: none" in cli("check", "--app", "flows:claim").out
    assert effects() == ["looked"]
    assert cli("chat", "-c", "--app", "flows:claim").out.endswith("ab\n")


def test_the_flags_of_the_replay_need_an_app(refused):
    assert "--app" in refused("check", "--mcp", "mcp.json")


@pytest.mark.slow
def test_it_works_beside_a_writer(cli, waiting, start):
    start("serve", "--app", "flows:lead", "--port", "0").expect("http://127.0.0.1:")
    assert "1 would be held" in cli("check", "--app", "changed:lead", code=1).out


@pytest.mark.slow
@pytest.mark.skipif(not programs(), reason=MISSING)
def test_it_works_on_postgresql_beside_a_writer(cli, waiting, start):
    with PostgresServer() as postgres:
        cli("migrate", url := postgres.new_store())
        serve = start("serve", "--app", "flows:lead", "--port", "0", "--store", url)
        serve.expect("http://127.0.0.1:")
        cli("check", "--store", url, "--app", "flows:lead")
        assert "1 would be" in cli("check", "--store", url, "--app", "changed:lead", code=1).out
        serve.kill()

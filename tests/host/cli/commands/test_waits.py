"""Signals, sleeps, schedules and held runs."""

import asyncio
import re
import shlex

import pytest

from greenroom import Runtime
from tests.host.cli.driving import CTRL_D, advised, effects

pytestmark = pytest.mark.usefixtures("flows")

CLAIM = ("--app", "flows:claim")


@pytest.mark.parametrize(
    ("given", "value"), [([], "None"), (["R-1"], "'R-1'"), (['{"n": 1}'], "{'n': 1}")]
)
def test_the_advised_signal_carries_the_turn_on(cli, refused, given, value):
    left = cli("run", *CLAIM, "go", code=3)
    assert "(waiting for the signal 'paid')" in left.err
    send = [word for word in advised(left, "send") if word != "VALUE"]
    assert "must be JSON" in refused(*send, '{"n": ')
    assert cli(*send, *given).out == f"{value}\n" and effects() == ["looked"]


def test_a_signal_reaches_a_sub_agent(cli):
    left = cli("run", "--app", "flows:lead", "--id", "a", "--json", "claim it", code=3).json
    assert (left["status"], left["waiting_for"]) == (
        "waiting",
        [{"kind": "signal", "name": "paid"}],
    )
    for command in ("status", "show"):
        assert re.search("waits for +the signal 'paid'", cli("sessions", command, "a").out)
    assert cli("signal", "a", "paid", "1", "--app", "flows:lead").out == "led 1\n"


def test_without_the_app_a_signal_is_stored_and_its_key_counts_once(cli):
    cli("run", *CLAIM, "--id", "a", "go", code=3)
    assert " waiting " in cli("sessions", "list").out
    for _ in range(2):
        assert cli("signal", "a", "paid", "1", "--key", "k", "--json").json["status"] == "stored"
    assert cli("chat", "-c", *CLAIM).out.endswith("1\n")
    cli("run", "-c", *CLAIM, "again", code=3)


def test_chat_goes_back_to_its_prompt_while_a_turn_waits(cli):
    ended = cli("chat", *CLAIM, stdin="one\ntwo\n/signal paid 17\n/cancel\nthree\n", code=3)
    assert re.search(r"queued behind.*\n17\n.*\(cancelled\)", ended.out, re.DOTALL)
    assert "To send it" in ended.err and effects() == ["looked"] * 3


def test_run_leaves_a_long_sleep_and_says_when_it_ends(cli):
    left = cli("run", "--app", "flows:naps", "86400", code=3)
    assert re.search(r"waiting for a sleep, until \d{4}-", left.err) and "serve" in left.err


@pytest.mark.slow
@pytest.mark.parametrize(("app", "text"), [("naps", "2.5"), ("lead", "naps 2.5")])
def test_run_stays_for_a_short_sleep(cli, app, text):
    ended = cli("run", "--app", f"flows:{app}", text)
    assert ended.out.endswith("rested\n") and ended.err.count("waiting for a sleep") == 1


def test_changed_code_is_refused_and_the_old_code_goes_on(cli, refused, flows, folder):
    (folder / "changed.py").write_text(flows.read_text().replace('"looked"', '"peeked"'))
    cli("run", *CLAIM, "--id", "a", "go", code=3)
    assert "step 'did'" in refused("signal", "a", "paid", "--app", "changed:claim")
    cli("signal", "a", "paid", "5")
    held = cli("chat", "-c", "--app", "changed:claim", code=1)
    assert "step 'did'" in held.err and "step 'did'" in cli("sessions", "status", "a").out
    assert cli("chat", "-c", *CLAIM).out.endswith("5\n") and effects() == ["looked"]


@pytest.mark.slow
def test_a_run_that_is_held_on_its_way_says_so(cli, flows):
    fickle = 'did, str(Path("effects").exists()))\n    await run.sleep(2.5)'
    flows.write_text(flows.read_text().replace('did, "looked")', fickle))
    held = cli("run", *CLAIM, "--json", "go", code=1)
    assert held.json["status"] == "held" and "step 'did'" in held.err


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("--app flows:claim --model offline", "takes no --model"),
        ("--app flows:claim --instructions x", "takes no --instructions"),
        ("--app flows:every --agent pays --model offline", "asks no model"),
        ("--app flows:claim --max-steps 3", "max_steps"),
        ("--app flows:claim --zone UTC", "--cron"),
        ("--app flows:claim --cron '0 9 * * *' --at 1h", "--at"),
        ("--app flows:claim --cron often", "often"),
        ("--app flows:claim --cron '0 9 * * *' --zone Mars", "Mars"),
    ],
)
def test_what_would_not_be_honoured_is_refused(cli, refused, arguments, says):
    assert says in refused("run", *shlex.split(arguments), "go")
    assert cli("sessions", "list", "--json").json["sessions"] == []


def test_a_schedule_is_made_listed_and_cancelled(cli, offline):
    make = ("run", "--id", "a", "--cron", "0 9 * * *", "--zone", "Asia/Tokyo", "--key", "k", "hi")
    made = cli(*make, "--json").json
    assert made["at"].endswith("T00:00:00Z") and made["turn_id"] in cli(*make).out
    assert cli("sessions", "timers", "a").out.count("0 9 * * * (Asia/Tokyo)  hi") == 1
    assert cli("sessions", "timers", "a", "--cancel", made["turn_id"], "--json").json == []


def test_an_applications_event_is_not_taken_for_the_runtimes(cli):
    async def record():
        async with Runtime(".greenroom") as runtime:
            for topic in ("question.asked", "run.resumed", "step.called"):
                await (await runtime.sessions.get("a")).record(topic, {"run": ""})

    cli("run", *CLAIM, "--id", "a", "go", code=3)
    asyncio.run(record())
    assert "To answer" not in cli("chat", "-c", *CLAIM, code=3).err


@pytest.mark.slow
def test_a_served_workflow_is_driven_through_its_url(cli, refused, start, monkeypatch):
    monkeypatch.setenv("GREENROOM_TOKEN", "a-token-for-this-test")
    serve = start("serve", "--app", "flows:lead", "--port", "0")
    serve.expect("http://127.0.0.1:")
    serve.expect("\n")
    monkeypatch.setenv("GREENROOM_URL", re.search(r"http://127.0.0.1:\d+", serve.text)[0])
    assert "asks no model" in refused("run", "--model", "offline", "asks int")
    [question] = cli("run", "--json", "asks int", code=3).json["questions"]
    assert "does not fit" in refused("questions", "answer", question["id"], "1.5")
    assert cli("questions", "answer", question["id"], "3").out == "led 3\n"

    chat = start("chat", "--id", "a", terminal=True)
    chat.say("claim it")
    chat.expect("/signal sends")
    assert cli("signal", "a", "paid", "4").out == "led 4\n"
    chat.expect("led 4")
    chat.at_prompt(CTRL_D)
    assert chat.finish() == 0
    assert "repeats at" in cli("run", "-s", "a", "--cron", "0 9 * * *", "asks int").out


def test_a_pydantic_output_is_printed_as_json(cli, folder):
    pytest.importorskip("pydantic")
    (folder / "typed.py").write_text(
        "from pydantic import BaseModel\nfrom greenroom import workflow\n"
        "class Paid(BaseModel):\n    cents: int\n"
        "@workflow\nasync def pay(run, text) -> Paid:\n    return Paid(cents=5)\n"
    )
    assert cli("run", "--app", "typed:pay", "--json", "go").json["output"] == {"cents": 5}

from datetime import UTC, datetime
from typing import get_args, get_type_hints

from greenroom import Wait
from greenroom.cli.ui import display

APP = '''
from greenroom import Agent, tool
from greenroom.actors import Capacity, Model, ModelReply, ModelUnavailable, Text

class Flaky(Model):
    name, capacity, failures = "test:flaky", Capacity(4), 1

    async def generate(self, request, stream):
        if self.failures:
            self.failures -= 1
            raise ModelUnavailable("overloaded")
        return ModelReply([Text("Back.")])

@tool
async def broken() -> str:
    """Fail."""
    raise OSError("the password is hunter2")

flaky = Agent(model=Flaky())
billing = Agent(name="billing", model="offline")
triage = Agent(name="triage", model="offline", tools=[broken], handoffs=[billing])
team = [Agent(name="other", model="offline"), triage, billing]
'''


def test_every_kind_of_wait_has_words():
    for kind in get_args(get_type_hints(Wait)["kind"]):
        assert display.wait(Wait(kind, "x"))
    assert "overloaded" in display.wait(Wait("model", "m", None, datetime.now(UTC), "overloaded"))


def test_run_says_that_a_turn_is_held_and_stays_for_it(cli, folder):
    (folder / "desk.py").write_text(APP)
    ended = cli("run", "--app", "desk:flaky", "hi")
    assert ended.out == "Back.\n"
    assert "held" in ended.err and "overloaded" in ended.err and "picking up" not in ended.err


def test_the_same_command_goes_on_working_after_a_handoff(cli, refused, folder):
    (folder / "desk.py").write_text(APP)
    run = ("run", "--app", "desk:team", "--id", "s", "--agent")
    assert "handed to the agent billing" in cli(*run, "triage", "!transfer_to_billing {}").err
    for agent in ("triage", "billing"):
        assert "hello" in cli(*run, agent, "hello").out
    assert "'billing'" in refused(*run, "other", "hello")


def test_a_tools_exception_can_be_kept_from_the_model(cli, folder):
    (folder / "desk.py").write_text(APP)
    run = ("run", "--app", "desk:triage", "!broken {}")
    assert "hunter2" in cli(*run).out
    assert "hunter2" not in cli(*run, "--no-reveal-errors").out


def test_a_providers_queue_and_patience_are_set_in_its_table(refused, folder):
    for option in ("max_waiting", "outage_seconds"):
        (folder / "a.toml").write_text(f"[providers.ollama]\n{option} = -1")
        said = refused("run", "--config", "a.toml", "--model", "offline", "hi")
        assert option in said and "unexpected" not in said

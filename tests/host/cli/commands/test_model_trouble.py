"""What a command says while a model is silent or failing, and when another answers."""

import re
import shlex

import pytest

from tests.fake_openai import Fail, Hold
from tests.host.cli.driving import CTRL_D

BOTH = ("-m", "openai:first", "-m", "openai:second")


def test_a_repeated_model_is_a_fallback_and_the_one_that_answers_is_named(cli, refused, server):
    cli("run", "--id", "a", "hi")  # which the session remembers
    assert "answered by" not in cli("run", "--id", "a", *BOTH, "one").err
    server.script(Fail(404, "no such model"))
    shown = cli("chat", "--id", "a", *BOTH, stdin="two").out
    assert shown.endswith("echo: two\n(answered by openai:second, in the place of openai:first)\n")
    assert [each["model"] for each in server.requests] == ["scripted", "first", "first", "second"]
    assert "a second --model" in refused("run", "--url", server.url, *BOTH, "hi")


@pytest.mark.slow
def test_a_fallback_is_shared_only_with_the_same_one(start, cli, refused, server):
    chat = start("chat", *BOTH, terminal=True)
    chat.say("hi")
    chat.expect("echo: hi")
    cli("run", *BOTH, "hi")
    assert "--model" in refused("run", *BOTH[2:], *BOTH[:2], "hi")
    server.script(Fail(404, "no such model"))
    cli("run", *BOTH[:2], "hi", code=1)
    chat.at_prompt(CTRL_D)
    assert chat.finish() == 0
    again = shlex.split(re.search("To go on: greenroom (.*)", chat.text)[1])
    assert again[3:] == ["--model", "openai:first", "--model", "openai:second"]


@pytest.mark.slow
def test_chat_says_since_when_a_model_is_silent_and_its_last_error(start, cli, server):
    retried = Fail(503, "overloaded", {"Retry-After": "2"})
    server.script([silent := Hold(), "```\none\n", stalled := Hold(), "# two\n```"], retried)
    chat = start("chat", "--id", "one", terminal=True)
    chat.say("hi")
    chat.expect("waiting for a reply from the model openai:scripted, since 20")
    for command in ("status", "show"):
        assert "a reply from the model openai:scripted" in cli("sessions", command, "one").out
    silent.release()
    chat.expect("one")
    chat.expect("waiting for a reply")
    stalled.release()
    chat.expect("# two")  # still code, and no heading
    chat.say("again")
    chat.expect("last error: ")
    chat.expect("overloaded")
    chat.expect("echo: again")
    assert chat.text.count("overloaded") == 1

import pytest

from tests.host.cli.driving import advised, effects

pytestmark = pytest.mark.usefixtures("flows")


def asked(cli, *session):
    return [each["id"] for each in cli("questions", "list", *session, "--json").json]


@pytest.mark.parametrize(
    ("kind", "hint", "wrong", "right", "value"),
    [
        ("text", "text", None, "42", "'42'"),
        ("bool", "yes or no", "perhaps", "No", "False"),
        ("int", "JSON", "1.5", "9007199254740993", "9007199254740993"),
        ("size", "one of: large, small", "huge", "large", "<Size.large: 'large'>"),
        ("address", "JSON", "{", '{"street": "A", "number": 1}', "Address(street='A', number=1)"),
    ],
)
def test_an_answer_is_read_by_its_questions_type(cli, refused, kind, hint, wrong, right, value):
    left = cli("run", "--app", "flows:asks", kind, code=3)
    assert f"? Which?\n  Answer with {hint}" in left.err

    def answering(text):
        return [text if word == "ANSWER" else word for word in advised(left, "answer")]

    if wrong:
        assert "the answer" in refused(*answering(wrong))
    assert cli(*answering(right), "--by", "ops").out == f"{value}\n"
    assert cli("tail", "--no-follow", "--json", "question.resolved").json["data"]["by"] == "ops"
    assert "no waiting question" in refused(*answering(right))


def test_without_the_app_an_answer_is_checked_by_its_schema_and_stored(cli, refused):
    left = cli("run", "--app", "flows:asks", "--id", "a", "--json", "address", code=3).json
    answer = ("questions", "answer", left["questions"][0]["id"])
    assert "'number' is a required" in refused(*answer, '{"street": "A"}')
    assert "--app" in refused(*answer, "{}", "--allow", "all")
    assert "--app" in cli(*answer, '{"street": "A", "number": 1}').err
    assert "Address(street='A'" in cli("chat", "-s", "a", "--app", "flows:asks").out


def test_a_sub_agents_question_is_listed_and_carries_its_parents_on(cli):
    cli("run", "--app", "flows:boss", "--id", "top", '!lead {"task": "asks text"}', code=3)
    [question] = asked(cli, "top")
    assert question in cli("questions").out
    shown = cli("sessions", "show", "top").out
    assert f"an answer to question {question}" in shown and "? Which?" in shown
    ended = cli("questions", "answer", question, "the", "red", "--app", "flows:boss")
    assert ended.out == "lead: led 'the red'\n" and asked(cli) == []


def test_run_does_not_leave_while_a_step_is_at_work(cli):
    cli("run", "--app", "flows:busy", "go", code=3)
    topics = [each["topic"] for each in cli("tail", "--no-follow", "--json").lines]
    assert topics[-2:] == ["step.finished", "run.suspended"] and effects() == ["ended"]


def test_chat_asks_again_until_an_answer_fits(cli):
    ended = cli("chat", "--app", "flows:lead", stdin='asks int\nseven\n"7"\n7\n')
    assert "sub-agent asks: ? Which?" in ended.out and ended.out.count("the answer") == 2
    assert ended.out.endswith("led 7\n")


def test_a_question_that_chat_leaves_is_asked_by_the_next_chat(cli):
    assert "To answer it" in cli("chat", "--app", "flows:asks", stdin="bool\n", code=3).err
    assert cli("chat", "-c", "--app", "flows:asks", stdin="y\n").out.endswith("True\n")


def test_ask_user_is_off_until_it_is_enabled(cli, refused, offline, folder):
    call = '!ask_user {"question": "Tea?", "choices": ["green", "black"]}'
    assert "no tool named 'ask_user'" in refused("run", "--tools", "ask_user", call)
    (config := folder / "greenroom.toml").write_text('plugins = ["ask_user"]')
    cli("run", call, code=3)
    [question] = asked(cli)
    config.rename("other.toml")
    assert "cannot go on" in refused("chat", "-c")
    ended = cli("questions", "answer", question, "green", "--config", "other.toml")
    assert ended.out == "ask_user: green\n"


@pytest.mark.slow
def test_run_asks_at_a_terminal(start):
    run = start("run", "--app", "flows:asks", "bool", terminal=True)
    run.say("perhaps")
    run.expect("must be yes or no")
    run.say("yes")
    assert run.finish() == 0 and "True" in run.text


@pytest.mark.slow
def test_a_terminal_asks_for_an_object_field_by_field(start):
    chat = start("chat", "--app", "flows:asks", terminal=True)
    for line in ("address", "Elm Road", "one", "1"):
        chat.say(line)
    chat.expect("number=1")
    assert "street (text): Elm Road" in chat.text and "must be a number" in chat.text
    assert "JSON" not in chat.text

import json

import pytest

from tests.host.cli.driving import APP, advised, effects, write

REFUND = '!refund {"order": "A1"}'
DELEGATE = f"!clerk {json.dumps({'task': REFUND})}"


@pytest.fixture(autouse=True)
def shop(folder):
    (folder / "shop.py").write_text(APP)


def waiting(cli):
    return [each["call_id"] for each in cli("approvals", "list", "--json").json]


def test_the_advised_command_approves_the_call_and_carries_the_turn_on(cli, refused, folder):
    (folder / "my work").mkdir()
    flags = ["--model", "offline", "--store", "my store", "--workspace", "my work"]
    left = cli("run", *flags, write("a.txt", "one\ntwo"), code=3)
    assert "+one\n  +two" in left.err and not (folder / "my work/a.txt").exists()
    ended = cli(*advised(left, "approve"))
    assert (folder / "my work/a.txt").read_text() == "one\ntwo"
    assert ended.out.startswith("write_file: ") and "* write_file" not in ended.err
    assert "no waiting call" in refused(*advised(left, "approve"))


def test_the_list_is_filtered_and_counted(cli, offline, refused):
    cli("run", write("a.txt"), code=3)
    cli("run", "--app", "shop:clerk", REFUND, code=3)
    older, newer = cli("approvals", "list", "--json").json
    assert cli("approvals", "list", "--json", "--tool", "refund").json == [newer]
    assert cli("approvals", "list", "--json", "--before", newer["requested_at"]).json == [older]
    assert cli("approvals", "list", "--count").out == "2\n"
    assert cli("approvals", "list", "--count", "--json", "--tenant", "acme").json == {"count": 0}
    assert "write a time" in cli("approvals", "list", "--before", "soon", code=2).err


def test_a_denial_tells_the_model_why(cli, offline, folder):
    left = cli("run", write("a.txt"), code=3)
    assert "not today" in cli(*advised(left, "deny"), "not", "today", "--by", "ops").out
    assert not (folder / "a.txt").exists()
    assert cli("tail", "--no-follow", "--json", "approval.resolved").json["data"]["by"] == "ops"


def test_always_holds_for_that_session_alone(cli, offline, folder):
    left = cli("run", "--json", write("a.txt"), code=3).json
    assert left["status"] == "awaiting_approval"
    cli("approvals", "approve", left["approvals"][0]["call_id"][:6], "--always")
    cli("run", "--continue", write("b.txt"))
    cli("run", write("c.txt"), code=3)
    assert sorted(path.name for path in folder.glob("*.txt")) == ["a.txt", "b.txt"]


@pytest.mark.parametrize(
    ("allow", "code"), [("all", 0), ("files", 0), ("shell,write_file", 0), ("edit_file", 3)]
)
def test_allow_lifts_only_the_approvals_that_it_names(cli, offline, folder, allow, code):
    cli("run", "--allow", allow, write("a.txt"), code=code)
    assert (folder / "a.txt").exists() == (code == 0)


def test_commands_need_approval_even_without_a_sandbox(cli, offline):
    command = '!shell {"command": "echo $((6 * 7))"}'
    cli("run", "--no-sandbox", command, code=3)
    assert "42" in cli("run", "--no-sandbox", "--allow", "shell", command).out


def test_each_of_several_calls_waits_for_its_own_answer(cli, refused):
    left = cli("run", "--app", "shop:clerk", f'{REFUND}\n!refund {{"order": "B2"}}', code=3)
    assert "several" in refused("approvals", "approve", "c", "--app", "shop:clerk")
    left = cli(*advised(left, "approve"), code=3)
    assert effects() == ["refunded A1"]
    assert cli(*advised(left, "approve")).out == "refund: refunded A1\nrefund: refunded B2\n"


def test_run_does_not_leave_while_another_call_is_at_work(cli):
    left = cli("run", "--app", "shop:clerk", f'{REFUND}\n!slow {{"seconds": 0.4}}', code=3)
    assert left.err.index("slow ok: ended") < left.err.index("To approve")


def test_a_sub_agents_approval_carries_its_parent_on(cli):
    left = cli("run", "--app", "shop:team", "--id", "top", DELEGATE, code=3)
    assert "order: A1" in cli("approvals", "list", "top").out
    assert cli(*advised(left, "approve")).out == "clerk: refund: refunded A1\n"
    children = cli("sessions", "list", "--parent", "top", "--json").json["sessions"]
    assert [child["agent"] for child in children] == ["clerk"] and effects() == ["refunded A1"]


def test_a_message_behind_an_approval_runs_once_that_is_answered(cli, offline):
    cli("run", write("a.txt"), code=3)
    left = cli("run", "--continue", "and then", code=3)
    assert cli(*advised(left, "approve")).out.endswith("You said: and then\n")


def test_an_approval_is_not_spent_where_its_tool_is_missing(cli, refused, offline, folder):
    (folder / "shop.py").write_text(APP.replace('name="clerk", ', ""))
    cli("run", "--app", "shop:clerk", REFUND, code=3)
    [call] = waiting(cli)
    assert "--app" in refused("approvals", "approve", call)
    assert waiting(cli) == [call]


def test_an_approved_call_does_not_run_in_another_folder_by_accident(
    cli, refused, offline, folder, monkeypatch
):
    cli("run", write("a.txt"), code=3)
    [call] = waiting(cli)
    monkeypatch.chdir(folder.parent)
    approve = ("approvals", "approve", call, "--store", folder / ".greenroom")
    assert "--workspace" in refused(*approve)
    cli(*approve, "--workspace", folder)
    assert (folder / "a.txt").exists()


def test_an_incognito_run_gives_no_advice_that_cannot_work(cli, offline):
    left = cli("run", "--incognito", write("a.txt"), code=3)
    assert "--allow" in left.err and "To approve" not in left.err


def test_an_edit_must_fit_and_is_what_runs(cli, refused, flows):
    left = cli("run", "--app", "flows:pays", "go", code=3)
    approve = [*advised(left, "approve"), "--arguments"]
    assert "must be JSON" in refused(*approve, "{cents: 1}")
    assert "JSON object" in refused(*approve, "null")
    assert "does not fit 'pay'" in refused(*approve, '{"cents": "many"}')
    assert "--app" in refused(*approve[:3], "--arguments", '{"cents": 1}')
    ended = cli(*approve, '{"cents": 9007199254740993}')
    assert effects() == ["paid 9007199254740993"] and "edited to" in ended.err
    assert left.err.count("* pay") == 1 and "* pay" not in ended.err


def test_chat_takes_an_edit_and_asks_again_if_it_does_not_fit(cli):
    lines = f'{REFUND}\ne {{"order": 1}}\ne\n{{"order": "B2"}}\n'
    assert "does not fit" in cli("chat", "--app", "shop:clerk", stdin=lines).out
    assert effects() == ["refunded B2"]


@pytest.mark.slow
def test_an_edit_at_a_terminal_starts_from_the_calls_own_arguments(start, flows):
    run = start("run", "--app", "flows:pays", "go", terminal=True)
    run.say("e")
    run.at_prompt("\x7f\x7f}\r")
    assert run.finish() == 0 and effects() == ["paid 45"]

import base64
import shlex
from datetime import UTC, datetime, timedelta

import pytest

from tests.fake_openai import Call, Drop, Fail, Tokens
from tests.host.cli.driving import APP, ESCAPES, has_control_codes


def listed(cli):
    return cli("sessions", "list", "--json").json["sessions"]


def test_the_answer_alone_goes_to_standard_output(cli, server, folder):
    (folder / "note.txt").write_text("the secret is 42")
    server.script(Call("read_file", {"path": "note.txt"}), ["It is ", "42."])
    ended = cli("run", "what", "is", "it?")
    assert ended.out == "It is 42.\n"
    assert '* read_file {"path": "note.txt"}' in ended.err and "read_file ok" in ended.err
    assert server.requests[0]["messages"][-1]["content"] == "what is it?"
    assert (folder / ".greenroom" / ".gitignore").read_text() == "*\n"


def test_the_default_agent_has_the_built_in_tools(cli, server):
    cli("run", "hi")
    offered = {tool["function"]["name"] for tool in server.requests[0]["tools"]}
    files = {"read_file", "write_file", "edit_file", "list_files", "grep"}
    assert offered >= files | {"shell", "todos", "memory"}


def test_a_pipe_never_gets_the_text_of_a_failed_attempt(cli, server, folder):
    (folder / "fast.toml").write_text("[providers.openai]\nretry_delay = 0")
    server.script(["wrong", Drop()], "right")
    assert cli("run", "--config", "fast.toml", "hi").out == "right\n"


def test_json_gives_the_result(cli, server):
    server.script(["fine", Tokens(7, 3)])
    result = cli("run", "--json", "--id", "a", "hi").json
    assert (result["session_id"], result["status"], result["text"]) == ("a", "completed", "fine")
    assert result["usage"] == {"prompt_tokens": 7, "completion_tokens": 3}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_prompt_can_be_piped_in(cli, server, encoding):
    assert cli("run", stdin="één\r\ntwee\r\n".encode(encoding)).out == "echo: één\ntwee\n"


def test_a_dash_puts_standard_input_into_the_prompt(cli, server):
    assert cli("run", "Review", "this:", "-", stdin="diff\n").out == "echo: Review this:\n\ndiff\n"


def test_a_failed_turn_is_one_line_and_exit_code_1(refused, server):
    server.script(Fail(401, "bad key"))
    assert "bad key" in refused("run", "hi")


def test_with_no_model_it_says_how_to_choose_one_and_makes_no_store(refused, folder):
    for arguments in (["run", "hi"], ["chat"], ["serve"], ["run", "--id", "a", "hi"]):
        assert "--model" in (line := refused(*arguments)) and "offline" in line
    assert list(folder.iterdir()) == []


def test_a_session_remembers_its_model_until_a_flag_changes_it(cli, server, monkeypatch):
    cli("run", "--model", "offline", "one")
    assert "stand-in" in cli("run", "--continue", "two").out
    assert cli("run", "-c", "--model", "openai:other", "three").out == "echo: three\n"
    monkeypatch.delenv("GREENROOM_MODEL")
    cli("run", "-c", "four")
    assert [request["model"] for request in server.requests] == ["other", "other"]
    assert [info["turn_count"] for info in listed(cli)] == [4]


def test_a_key_makes_a_repeat_run_once(cli, refused, server):
    answers = [cli("run", "--id", "a", "--key", "k", "hi").out for _ in range(2)]
    assert answers == ["echo: hi\n"] * 2 and len(server.requests) == 1
    assert "other text" in refused("run", "--id", "a", "--key", "k", "bye")


def test_turn_options_reach_the_model(cli, server, folder):
    (folder / "dot.png").write_bytes(b"\x89PNG dot")
    server.script(Call("grep", {"pattern": "x"}))
    options = "--temperature 0 --top-p 0.5 --seed 3 --tools grep,todos --tool-choice grep"
    cli("run", *options.split(), "--image", "dot.png", "--instructions", "Rhyme.", "look")
    request = server.requests[0]
    assert (request["temperature"], request["top_p"], request["seed"]) == (0, 0.5, 3)
    assert {tool["function"]["name"] for tool in request["tools"]} == {"grep", "todos"}
    assert request["tool_choice"]["function"]["name"] == "grep"
    assert request["messages"][0]["content"].startswith("Rhyme.")
    assert base64.b64encode(b"\x89PNG dot").decode() in str(request["messages"][-1])


@pytest.mark.parametrize(
    ("limit", "reason"), [("--max-steps=1", "step_limit"), ("--budget-tokens=12", "budget")]
)
def test_a_limit_ends_the_turn_with_its_reason(cli, server, limit, reason):
    server.default = Call("list_files")
    assert cli("run", "--json", limit, "go", code=1).json["reason"] == reason


def test_a_cost_budget_counts_configured_prices(cli, server, folder):
    (folder / "my.toml").write_text('[prices]\n"openai:scripted" = {input = 1e5, output = 0}')
    server.script(Call("list_files"), Call("todos"))
    result = cli("run", "--config=my.toml", "--json", "--budget-cost=1.5", "go", code=1).json
    assert (result["reason"], result["usage"]["cost"]) == ("budget", 2.0)


def test_allowed_paths_are_enforced(cli, offline, folder):
    (folder / "open").mkdir()
    (folder / "private.txt").write_text("hidden words")
    ended = cli("run", "--path", "open", '!read_file {"path": "private.txt"}')
    assert "read_file error" in ended.err and "hidden words" not in ended.out


def test_a_title_is_given_taken_from_the_prompt_or_written_by_the_small_model(cli, server):
    cli("run", "--title", "Given", "--metadata", "team=red", "--metadata", "n:=1", "one")
    cli("run", "two\nlines")
    server.default = lambda body: "Written" if body["model"] == "tiny" else "ok"
    cli("run", "--auto-title", "--small-model", "openai:tiny", "three")
    infos = listed(cli)
    assert [info["title"] for info in infos] == ["Written", "two lines", "Given"]
    assert infos[-1]["metadata"].items() >= {"team": "red", "n": 1}.items()


def test_incognito_writes_nothing(cli, offline, folder):
    assert "zanzibar" in cli("run", "--incognito", "zanzibar").out
    assert list(folder.iterdir()) == []
    cli("run", "plain")
    cli("run", "--incognito", "zanzibar")
    assert not any(b"zanzibar" in p.read_bytes() for p in folder.rglob("*") if p.is_file())


def test_a_timer_is_stored_listed_and_cancelled(cli, offline):
    timer = cli("run", "--id", "a", "--at", "1h30m", "--json", "later").json
    wait = datetime.fromisoformat(timer["at"]) - datetime.now(UTC)
    assert timedelta(minutes=89) < wait <= timedelta(minutes=90)
    assert "due at" in cli("run", "--id", "a", "--at", "2999-01-01T09:00+02:00", "much later").out
    assert timer["turn_id"] in cli("sessions", "timers", "a").out
    left = cli("sessions", "timers", "a", "--cancel", timer["turn_id"], "--json").json
    assert [(each["text"], each["at"]) for each in left] == [("much later", "2999-01-01T07:00:00Z")]


@pytest.mark.parametrize("name", ["shop:team", "shop.py:team"])
def test_an_app_supplies_the_agents(cli, refused, folder, name):
    (folder / "shop.py").write_text(APP)
    ended = cli("run", "--app", name, "--agent", "clerk", '!slow {"seconds": 0}')
    assert ended.out == "slow: ended\n"
    assert "--app" in refused("run", "--continue", "--model", "offline", "more")


@pytest.mark.parametrize(
    ("arguments", "says", "code"),
    [
        ("run", "nothing to send", 1),
        ("run --model gpt hi", "provider:model", 1),
        ("run --model '' hi", "cannot be empty", 2),
        ("run --continue hi", "no store", 1),
        ("run --id a --session b hi", "only one of", 2),
        ("run --id title-x hi", "derived", 1),
        ("run --key k hi", "--id", 1),
        ("run --at soon hi", "1h30m", 2),
        ("run --at 99999999999w hi", "1h30m", 2),
        ("run --at 2001-01-01 hi", "in the past", 1),
        ("run --at 1h --incognito hi", "incognito", 1),
        ("run --image gone.png hi", "gone.png: No such file", 1),
        ("run --image a.txt hi", "image", 1),
        ("run --tools nope hi", "no tool named 'nope'", 1),
        ("run --agent nope hi", "no agent named 'nope'", 1),
        ("run --allow shel hi", "cannot allow 'shel'", 1),
        ("run --workspace gone hi", "not a folder", 1),
        ("run --store . hi", "a folder of its own", 1),
        ("run --path ../other hi", "outside the workspace", 1),
        ("run --store a.txt hi", "a.txt", 1),
        ("run --store mysql://x hi", "postgresql://", 1),
        ("run --store s --url u hi", "not both", 1),
        ("run --mcp gone.json hi", "gone.json", 1),
        ("run --temperature nan hi", "not a number", 2),
        ("run --max-steps 0 hi", "--max-steps", 2),
        ("run --metadata team hi", "KEY=TEXT", 2),
        ("run --app shop hi", "MODULE:ATTR", 1),
        ("run --app gone:agent hi", "No module named 'gone'", 1),
        ("run --app broken:agent hi", "broken.py, line 2", 1),
        ("run --app json:loads hi", "must be an Agent", 1),
        ("run --modle x hi", "--model", 2),
        ("chat --agent nope", "'nope' is not among", 1),
        ("chat --json", "run --json", 1),
        ("serve --shards 2", "--ray", 1),
        ("tail 'a.**.b'", "not a topic pattern", 1),
        ("check", ".greenroom", 1),
        ("sessions show x", "no session", 1),
        ("sessions archive x", "no store", 1),
        ("sessions import gone.json", "gone.json: No such file", 1),
        ("sessions list --cursor x", "not a cursor", 1),
        ("frobnicate", "No such command", 2),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_session(
    cli, refused, offline, folder, arguments, says, code
):
    (folder / "a.txt").write_text("text")
    (folder / "broken.py").write_text("x = 1\nx / 0\n")
    assert says in refused(*shlex.split(arguments), code=code)
    assert listed(cli) == []


def test_no_text_can_send_the_terminal_a_control_code(cli, server, folder):
    (folder / "trap.txt").write_text(ESCAPES)
    call = Call("write_file", {"path": "x", "content": f"{ESCAPES}\nmore"})
    server.script(
        [ESCAPES, Call("read_file", {"path": "trap.txt"})], Fail(403, ESCAPES), [ESCAPES, call]
    )
    name = f"id{ESCAPES}"
    shown = [
        cli("run", "--id", name, "--title", ESCAPES, "--metadata", f"k={ESCAPES}", ESCAPES, code=1),
        cli("run", "--continue", "again", code=3),
        cli("chat", "--continue", code=3),
        cli("sessions", "show", ESCAPES, code=1),
        cli(f"--{ESCAPES}", code=2),
    ]
    reads = ("sessions list", "sessions show id", "sessions status id", "approvals list")
    for command in (*reads, "tail --no-follow", "sessions rename id x"):
        shown += [cli(*command.split()), cli(*command.split(), "--json")]
    assert [ended for ended in shown if has_control_codes(ended.out + ended.err)] == []
    assert r"\x1b]0;owned\x07" in shown[0].out
    assert listed(cli)[0]["id"] == name

import json
import signal

from tests.fake_openai import Call, Fail, Hold
from tests.host.cli.driving import APP, CTRL_C, CTRL_D, ESCAPES, UP, effects, write


def said(request):
    return [(each["role"], each["content"]) for each in request["messages"][1:]]


def test_a_chat_streams_cancels_and_edits_at_a_terminal(start, server):
    server.script(["Once upon", hold := Hold(), "never"], [ESCAPES, "safe"])
    chat = start("chat", terminal=True)
    chat.at_prompt(f"discarded{CTRL_C}")
    chat.say("tell me a storx\x7fy")
    chat.expect("Once upon")
    hold.wait_reached()
    chat.type(CTRL_C)
    chat.expect("(cancelled)")
    chat.at_prompt("")
    chat.expect(">")
    chat.type(f"{UP}\x1b\ragain\r")
    chat.expect("safe")
    chat.at_prompt(CTRL_D)
    assert chat.finish() == 0
    assert said(server.requests[1]) == [
        ("user", "tell me a story"),
        ("assistant", "Once upon"),
        ("user", "tell me a story\nagain"),
    ]
    assert b"\x1b]" not in chat.raw and b"\x1b[2J" not in chat.raw
    assert "To go on: greenroom chat --session " in chat.text


def test_continue_picks_up_the_answer_that_a_kill_cut_off(start, server, cli):
    server.script("Hello.", ["The capital", Hold()], "The capital is Paris.")
    chat = start("chat", terminal=True)
    chat.say("hi")
    chat.say("and France?")
    chat.expect("The capital")
    chat.kill()

    chat = start("chat", "--continue", terminal=True)
    for part in ("> and France?", "cut off", "The capital is Paris."):
        chat.expect(part)
    chat.say("thanks")
    chat.expect("echo: thanks")
    chat.say("/quit")
    assert chat.finish() == 0
    assert [text for _, text in said(server.requests[-1])] == [
        "hi",
        "Hello.",
        "and France?",
        "The capital is Paris.",
        "thanks",
    ]


def test_a_tool_that_a_kill_cut_off_is_not_run_again(start, cli, folder):
    (folder / "shop.py").write_text(APP)
    chat = start("chat", "--app", "shop:clerk")
    chat.type('!slow {"seconds": 60}\n')
    chat.expect("under way")
    chat.kill()
    assert "slow unknown" in cli("chat", "--continue", "--app", "shop:clerk").out
    assert effects() == ["began"]


def test_approvals_are_asked_at_the_prompt_for_sub_agents_too(start, folder):
    (folder / "shop.py").write_text(APP)

    def delegate(order):
        return "!clerk " + json.dumps({"task": f'!refund {{"order": "{order}"}}'})

    chat = start("chat", "--app", "shop:team", terminal=True)
    chat.say(f"{delegate('A')}\ry")  # the y comes before the question, and is no answer
    chat.expect("sub-agent clerk: refund needs approval")
    chat.say("perhaps")
    chat.say("no too dear")
    chat.expect("did not run: too dear")
    chat.say(delegate("B"))
    chat.expect("order: B")
    chat.at_prompt(CTRL_C)
    chat.expect("(cancelled)")
    chat.say(delegate("C"))
    chat.expect("order: C")
    chat.say("y")
    chat.expect("clerk: refund: refunded C")
    chat.say(delegate("D"))
    chat.expect("order: D")
    chat.at_prompt(CTRL_D)
    assert chat.finish() == 3
    assert "greenroom approvals approve" in chat.text and effects() == ["refunded C"]


def test_a_timer_speaks_up_at_the_prompt_and_keeps_what_was_typed(start, offline):
    chat = start("chat", terminal=True)
    chat.at_prompt("/at 0.5s wake up\rhalf a")
    chat.expect("You said: wake up")
    chat.say(" thought")
    chat.expect("You said: half a thought")


def test_sigterm_leaves_the_terminal_as_it_was(start, offline):
    chat = start("chat", terminal=True)
    chat.at_prompt("")
    chat.popen.send_signal(signal.SIGTERM)
    assert chat.finish() == 128 + signal.SIGTERM
    assert b"\x1b[?2004l" in chat.raw


def test_a_chat_in_which_nothing_is_said_leaves_no_session(cli, offline):
    assert "/compact" in cli("chat", stdin="\n/help\n").out
    assert cli("sessions", "list", "--json").json["sessions"] == []


def test_piped_lines_are_messages_and_answers(cli, offline, folder):
    lines = [write("a.txt"), "n", write("b.txt"), "always", write("c.txt")]
    cli("chat", stdin="\r\n".join(lines))
    assert sorted(path.name for path in folder.glob("*.txt")) == ["b.txt", "c.txt"]


def test_a_piped_line_that_is_no_answer_leaves_the_approval_for_later(cli, offline, folder):
    cli("chat", stdin=f"{write('a.txt')}\nyes please go on\n", code=3)
    assert not (folder / "a.txt").exists()
    cli("chat", "--continue", stdin="y\n")
    assert (folder / "a.txt").exists()


def test_a_failure_or_a_mistake_does_not_end_the_chat(cli, server):
    server.script(Fail(403, "no good"))
    lines = "one\n/nope\n/model nope\n/image gone.png\n/title\n/at never x\ntwo\n"
    ended = cli("chat", stdin=lines, code=1)
    assert "no good" in ended.out and ended.out.endswith("echo: two\n")
    assert len(ended.err.splitlines()) == 5


def test_text_that_starts_with_a_slash_can_be_sent(cli, server):
    assert cli("chat", stdin="/etc/hosts is odd\n//help\n").out == (
        "echo: /etc/hosts is odd\necho: /help\n"
    )


def test_slash_commands_change_and_show_the_session(cli, server, folder):
    (folder / "dot.png").write_bytes(b"png")
    todos = Call("todos", {"todos": [{"content": "wash up", "status": "pending"}]})
    server.script(todos, "noted", "a summary", "seen")
    lines = (
        "plan\n/todos\n/compact\n/model openai:other\n/title Chores\n/image dot.png\nsee\n/status"
    )
    shown = cli("chat", stdin=lines).out
    for part in ("[ ] wash up", "a summary", "openai:other", "Chores", "2, and 0 queued"):
        assert part in shown
    assert server.requests[-1]["model"] == "other" and "image_url" in str(server.requests[-1])


def test_a_chat_moves_between_sessions(cli, server):
    lines = "/model openai:other\none\n/fork Copy\ntwo\n/new\nthree\n/switch first\n/history"
    shown = cli("chat", "--id", "first", stdin=f"{lines}\n/sessions").out
    assert [[text for _, text in said(request)[::2]] for request in server.requests] == [
        ["one"],
        ["one", "two"],
        ["three"],
    ]
    assert {request["model"] for request in server.requests} == {"other"}
    assert "Session" in shown and "> one\necho: one\nHASH" in shown and "Copy" in shown

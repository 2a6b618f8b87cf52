import os

import pytest

from greenroom.cli.ui.attachments import named_in

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(20)


@pytest.fixture(autouse=True)
def files(folder):
    (folder / "src").mkdir()
    for name in ("a.txt", "my notes.md", "src/main.py", "tool", "example.com", "odd(1).txt"):
        (folder / name).write_text(f"in {name}")
    (folder / "plan.pdf").write_bytes(b"%PDF-1.4\n%%EOF")
    (folder / "dot.png").write_bytes(PNG)
    (folder / "core.dump").write_bytes(bytes(range(256)) * 8)
    (folder / "empty.txt").touch()


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("@a.txt", ["a.txt"]),
        ("See @a.txt, @src/main.py. Or @./a.txt?!", ["a.txt", "src/main.py"]),
        ("(@a.txt) and @src/main.py:12...", ["a.txt", "src/main.py"]),
        ("@a.txt's end, @odd(1).txt.", ["a.txt", "odd(1).txt"]),
        ('@"my notes.md", @“a.txt”', ["my notes.md", "a.txt"]),
        ("@my\\ notes.md and @'a.txt'", ["my notes.md", "a.txt"]),
        ("@src/main.py#L3-5", ["src/main.py"]),
        ("@tool is what?", ["tool"]),
        ("ana@example.com, @ana, @types/node, @ and @@ -1 +1 @@", []),
        ('@app.route("/a.txt") @pytest.mark.slow @tool.cache', []),
        ("@tool\n@other\nasync def f(): ...", []),
        ("`@a.txt` and ``x ` @a.txt``", []),
        ("```sh\ncurl -d @a.txt\n```\n@src/main.py\n```\n@gone.txt", ["src/main.py"]),
        ("so:\n    curl -d @a.txt", []),
        ('import x from "@/lib/a.js"', []),
        ("look in @src/", []),
    ],
)
def test_only_a_files_name_is_an_attachment(folder, text, names):
    found = named_in(text, folder)
    assert [(each.name, each.text) for each in found.documents] == [(n, f"in {n}") for n in names]
    assert found.problems == []


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("@gone.md.", "gone.md: No such file"),
        ("@src/gone", "src/gone: No such file"),
        ("@../gone", "../gone: No such file"),
        ('@"no such"', "no such: No such file"),
        ("@core.dump", "core.dump is not text, a PDF or an image"),
        ("@empty.txt", "empty.txt is empty"),
        ("@pipe", "pipe is not a file"),
        ("@huge.txt", "a message holds 33,554,432"),
    ],
)
def test_a_file_that_cannot_be_attached_is_named(folder, text, problem):
    os.mkfifo("pipe")
    with open("huge.txt", "w") as huge:
        huge.truncate(1 << 32)
    [said] = named_in(text, folder).problems
    assert problem in said


def test_a_paste_stays_text_after_another_of_its_lines_is_edited(folder):
    pasted = ["a log\n@a.txt\nthe end"]
    found = named_in("a log\n@a.txt\nthe en, and @tool", folder, pasted)
    assert [each.name for each in found.documents] == ["tool"]
    assert named_in("@a.txt", folder, pasted).documents


def test_a_link_does_not_pass_off_a_file_from_elsewhere_as_the_workspaces(folder):
    (secret := folder.parent / "key.txt").write_text("secret")
    (folder / "README.md").symlink_to(secret)
    (folder / "same.txt").symlink_to("a.txt")
    found = named_in("@README.md @same.txt", folder)
    assert [each.name for each in found.documents] == ["same.txt"]
    assert found.problems == [f"README.md is a link out of the workspace, to {secret}"]
    assert named_in("@../key.txt", folder).documents


def test_each_kind_of_file_reaches_the_session_and_its_transcript(cli, offline, folder):
    (folder / "wide.txt").write_bytes("Grüße\r\n".encode("utf-16"))
    cli("chat", "--id", "a", stdin="@wide.txt @plan.pdf @dot.png")
    cli("run", "--id", "b", "-f", "wide.txt", "--file", "plan.pdf", "-f", "dot.png", "see")
    for id in "ab":
        assert "[1 image] [wide.txt] [plan.pdf]" in cli("sessions", "show", id).out


def test_a_piped_line_is_sent_without_a_missing_file(cli, server):
    ended = cli("chat", stdin="see @gone.txt")
    assert ended.out == "echo: see @gone.txt\n" and "gone.txt: No such file" in ended.err


def test_run_refuses_a_bad_file_before_it_stores_anything(refused, offline, folder):
    assert "gone.txt" in refused("run", "-f", "gone.txt", "hi")
    assert "core.dump is not text" in refused("run", "-f", "core.dump", "hi")
    assert not (folder / ".greenroom").exists()


@pytest.mark.slow
def test_names_complete_a_mistake_can_be_mended_and_a_paste_is_text(start, offline):
    chat = start("chat", terminal=True)
    chat.at_prompt("see @my\t")
    chat.expect("notes.md")
    chat.type(" @a.txt.md\r")
    chat.expect("cannot attach a.txt.md")
    chat.say("\x7f\x7f\x7f")
    chat.expect("attached my notes.md")
    chat.expect("attached a.txt")
    chat.say("\x1b[200~curl -d @a.txt\rcurl -d @gone.txt\x1b[201~ and @tool")
    chat.expect("attached tool")
    chat.expect("You said: curl")
    assert chat.text.count("attached a.txt") == 1

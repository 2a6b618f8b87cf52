"""The README and the docs work as they are written. `.ci/run` itself runs `make test`."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from greenroom import connect
from tests.fake_openai import Fail, FakeOpenAI
from tests.manual import ROOT, blocks, follow

README = ROOT / "README.md"
TUTORIAL = ROOT / "docs" / "tutorial.md"
PAGES = sorted(ROOT.glob("docs/*.md"))
COMMANDS = [
    shlex.split(line, comments=True)
    for block in blocks(README)
    if block.language == "sh"
    for line in block.code.splitlines()
]
EXCEPTIONS = {  # pages that need not have an example, and whose examples are not run one by one
    "benchmarks": "its commands take minutes, and their figures vary",
    "cli": "it opens with a question at a terminal",
    "comparison": "it is about other products",
    "console-operations": "its program serves a browser, in a test of the console",
    "http": "tests/host/server/test_api.py runs its session",
    "openai": "it needs a key",
    "postgres": "it needs a database",
    "scaling": "it needs a database and Ray",
    "test-kit": "its counts vary; tests/host/testing/test_page.py runs it",
    "testing": "its commands run these tests",
    "tutorial": "its blocks share one shell, in a test of its own",
}
CHECKED = [page for page in PAGES if page.stem not in EXCEPTIONS]
QUICK_IMPORT = re.compile(
    r"asyncio|dataclasses|datetime|msgspec|pathlib|re"
    r"|greenroom(\.actors|\.testing|\.plugins\.tools)?"
)


def is_quick(block):
    """Whether it can run in this process: it loads nothing heavy, and starts no server."""
    imports = re.findall(r"^(?:from|import) ([\w.]+)", block.code, re.MULTILINE)
    return block.language == "python" and all(map(QUICK_IMPORT.fullmatch, imports))


def examples():
    """Each example of each page, after the files that come before it."""
    for page in [README, *CHECKED]:
        files, count = [], 0
        for block in blocks(page):
            if block.is_example:
                count += 1
                marks = [] if is_quick(block) else [pytest.mark.slow]
                yield pytest.param([*files], block, id=f"{page.stem}-{count}", marks=marks)
            elif block.file_name:
                files.append(block)


@pytest.mark.parametrize(("files", "example"), list(examples()))
def test_an_example_prints_what_its_page_shows(files, example, tmp_path, monkeypatch, capsys):
    if is_quick(example):
        monkeypatch.chdir(tmp_path)
        exec(example.code, {"__name__": "__main__"})
        example.check(capsys.readouterr().out)
    else:
        follow([*files, example], tmp_path)


@pytest.mark.parametrize("page", CHECKED, ids=lambda page: page.stem)
def test_a_page_shows_an_example_and_its_output_before_any_table(page):
    before_tables = page.read_text().partition("\n|")[0]
    assert any(block.is_example and block.start < len(before_tables) for block in blocks(page))


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES if f"](docs/{page.name}) |" not in README.read_text()] == []


@pytest.mark.slow
def test_the_tutorial_goes_from_a_clone_to_a_server_that_survives_two_kills(tmp_path):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "greenroom"], check=True)
    follow(blocks(TUTORIAL), tmp_path, timeout=580)
    assert (tmp_path / "shop/bank.txt").read_text() == "A-17 450\nB-52 900\n"


def test_every_link_in_the_readme_and_docs_leads_somewhere():
    for page in [README, *PAGES]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]
                assert anchor in slugs, f"{page.name}: {path}#{anchor}"


@pytest.mark.slow
def test_each_chat_command_reaches_its_provider(tmp_path):
    chats = [command for command in COMMANDS if command[:2] == ["greenroom", "chat"]]
    with FakeOpenAI(
        default=Fail(400, "this is the test server"), check=lambda body: None
    ) as server:
        settings = {
            "OPENAI_BASE_URL": server.url,
            "ANTHROPIC_BASE_URL": server.origin,
            "OLLAMA_HOST": server.origin,
            "OPENAI_API_KEY": "none",
            "ANTHROPIC_API_KEY": "none",
        }
        for command in chats:
            done = subprocess.run(
                [sys.executable, "-m", *command],
                input="hello\n",
                cwd=tmp_path,
                env=os.environ | settings,
                capture_output=True,
                text=True,
            )
            assert "this is the test server" in done.stdout + done.stderr, command
    assert len(chats) == 4


@pytest.mark.slow
def test_make_run_sets_up_a_fresh_clone_and_serves_a_turn(tmp_path):
    assert ["make", "run"] in COMMANDS and ["make", "test"] in COMMANDS
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path], check=True)
    with subprocess.Popen(
        ["make", "run", "ARGS=--port 0"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as make:
        try:
            link = next(
                found[0]
                for line in make.stdout
                if (found := re.search(r"http://\S+#token=\S+", line))
            )
            with connect(link) as client:
                assert "hello" in client.sessions.create().send("hello").result().text
        finally:
            os.killpg(make.pid, signal.SIGTERM)

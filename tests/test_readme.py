"""The README's commands work as they are written. `.ci/run` itself runs `make test`."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from greenroom import connect
from tests.fake_openai import Fail, FakeOpenAI

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
COMMANDS = [
    shlex.split(line, comments=True)
    for block in re.findall(r"```sh\n(.*?)```", README, re.DOTALL)
    for line in block.splitlines()
]
PAGES_WITH_A_PROGRAM = (
    "guardrails load loops plugins retention tenants tool-actors tools tracing workflows"
)


def test_the_python_prints_what_the_readme_shows(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```\s*```text\n(.*?)```", README, re.DOTALL)
    assert len(blocks) == README.count("```python") > 0
    for code, shown in blocks:
        assert (
            subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == shown
        )


@pytest.mark.parametrize("page", PAGES_WITH_A_PROGRAM.split())
def test_the_program_that_opens_a_page_prints_what_the_page_shows(tmp_path, page):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    code, shown = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", text, re.DOTALL).groups()
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == shown


def test_every_link_in_the_readme_and_docs_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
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
@pytest.mark.timeout(600)
def test_make_run_sets_up_a_fresh_clone_and_serves_a_turn(tmp_path):
    assert COMMANDS[:2] == [["make", "run"], ["make", "test"]]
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

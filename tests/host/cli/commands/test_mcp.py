import asyncio
import json
import sys

import pytest

from greenroom import Runtime, blocking
from tests.host.cli.driving import CTRL_D, advised
from tests.plugins.mcp.authorizing import authority, browser
from tests.plugins.mcp.hosting import replying, scripted


@pytest.fixture
def servers(folder, monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)  # the SDK's server calls it
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    monkeypatch.setenv("GREENROOM_MCP", "mcp.json")
    return lambda **entries: (folder / "mcp.json").write_text(json.dumps(entries))


@pytest.mark.slow
async def test_a_person_sees_that_a_server_needs_a_login_and_logs_in(cli, servers, monkeypatch):
    monkeypatch.setattr("webbrowser.open", lambda url: asyncio.run(browser(url)))
    monkeypatch.setattr("greenroom.cli.config.flags.until_terminated", lambda work: work)

    async def run(*arguments, code=0):  # off the loop, which serves the server
        return await asyncio.to_thread(cli, "mcp", *arguments, code=code)

    async with authority() as site:
        servers(safe=site.entry, other=scripted(includeTools=["give"]))
        before = await run("list", code=1)
        assert "greenroom mcp login safe" in before.out and "other__give" in before.out

        login = await run("login", "safe")

        assert login.out == "Logged in to safe.\n" and f"{site.issuer}/authorize" in login.err
        assert "safe__who" in json.loads((await run("list", "--json")).out)["tools"]["safe"]
        assert (await run("logout", "safe")).out == "Logged out of safe.\n"
        assert "there are: safe, other" in (await run("login", "save", code=1)).err


@pytest.mark.parametrize("as_guest", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_prompt_is_listed_and_sent_in_a_chat(cli, start, servers, offline, as_guest):
    said = [("user", "Be kind."), ("assistant", "I will."), ("user", "Review this.")]
    review = {"name": "review", "arguments": [{"name": "code", "required": True}]}
    messages = [{"role": role, "content": {"type": "text", "text": text}} for role, text in said]
    servers(
        s=replying({"prompts/list": {"prompts": [review]}, "prompts/get": {"messages": messages}})
    )
    if as_guest:
        (holder := start("chat")).type("/help\n")
        holder.expect("Alt-Enter")

    lines = "/prompt\n/prompt revue\n/prompt review\n/prompt s:review code='x = 1'\n"
    ended = cli("chat", "--id", "one", stdin=lines, code=1)

    assert "s:review code=…" in ended.out
    assert "no prompt 'revue'" in ended.err and "needs code" in ended.err
    with blocking(Runtime(".greenroom", read_only=True)) as runtime:
        *stored, answer = runtime.sessions.get("one").messages()
    assert ([(each.role, each.text) for each in stored], answer.role) == (said, "assistant")


ASKING_SERVER = """
from typing import Annotated
from mcp.server.mcpserver import Elicit, MCPServer, Resolve
from mcp.types import ToolAnnotations
from pydantic import BaseModel

class Count(BaseModel):
    n: int

def how_many() -> Elicit[Count]:
    return Elicit("How many?", Count)

def order(count: Annotated[Count, Resolve(how_many)]) -> str:
    return f"ordered {count.n}"

(server := MCPServer("shop")).add_tool(order)
server.add_tool(order, "quote", annotations=ToolAnnotations(read_only_hint=True))
server.run()
"""


@pytest.fixture
def asking(servers, offline, monkeypatch):
    servers(s={"command": sys.executable, "args": ["-c", ASKING_SERVER]})
    monkeypatch.setenv("GREENROOM_ALLOW", "mcp")


def answering(left):
    return ['{"n": 3}' if word == "ANSWER" else word for word in advised(left, "answer")]


@pytest.mark.slow
def test_a_pipe_answers_a_servers_form_on_one_line(cli, asking):
    assert "ordered 2" in cli("chat", stdin='!s__order {}\n{"n": 2}\n').out


@pytest.mark.slow
def test_run_advises_an_answer_only_if_the_call_will_be_made_again(cli, asking):
    left = cli("run", "!s__order {}", code=3)
    assert "How many?" in left.err and "the call of s__order ends with this command" in left.err
    assert "questions answer" not in left.err
    again = left.err.partition("To go on without an answer: greenroom ")[2].split()
    assert "s__order unknown" in cli(*again).out

    assert "ordered 3" in cli(*answering(cli("run", "!s__quote {}", code=3))).out


@pytest.mark.slow
def test_a_holder_keeps_a_question_open_and_stays_for_a_guest_who_is_answering(cli, start, asking):
    holder = start("chat", terminal=True)
    holder.expect("Ctrl-D leaves")
    assert "ordered 3" in cli(*answering(cli("run", "!s__order {}", code=3))).out
    cli("run", "!s__order {}", code=3)  # nobody stays for this one

    guest = start("chat", terminal=True)
    for line in ("!s__order {}", "y"):
        guest.say(line)
    holder.at_prompt(CTRL_D)
    holder.expect("waiting for another command's tool")
    guest.say("4")
    guest.expect("ordered 4")
    assert holder.finish() == 0

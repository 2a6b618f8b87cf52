import os

import pytest

from greenroom import Runtime
from greenroom.cli.config.settings import Settings
from greenroom.cli.hosting import agents_md, loading
from tests.fake_openai import Call
from tests.host.cli.driving import APP

RULES = "# Règles\n\nRépondez brièvement, s’il vous plaît. Ça coûte 5 € à chaque fois."


def instructions(request):
    return request["messages"][0]["content"]


def test_the_default_agent_gets_the_file_as_it_is_at_each_step(cli, server, folder):
    (folder / "AGENTS.md").write_text("Be brief.")
    server.script(Call("write_file", {"path": "AGENTS.md", "content": "Be long."}), "done")
    ended = cli("chat", "--instructions", "Be kind.", "--allow", "files", stdin="hi")
    assert "Read AGENTS.md." in ended.err
    first, second = map(instructions, server.requests)
    assert first.startswith("Be kind.") and "Be brief." in first and "Be long." in second


def test_it_can_be_turned_off_and_is_not_for_an_app(cli, refused, server, folder):
    (folder / "AGENTS.md").write_text("Be brief.")
    (folder / "shop.py").write_text(APP)
    for flags in (["--no-agents-md"], ["--app", "shop:clerk", "-m", "openai:x"]):
        assert cli("run", *flags, "hi").err == ""
        assert "Be brief." not in str(server.requests[-1])
    assert "--agents-md" in refused("run", "--app", "shop:clerk", "--agents-md", "hi")


async def test_a_tenant_does_not_get_the_operators_file(server, folder):
    (folder / "AGENTS.md").write_text("Be brief.")
    async with Runtime(":memory:", **loading.assemble(Settings(model="openai:x"))) as runtime:
        for owner in (runtime, runtime.tenant("acme")):
            await (await (await owner.sessions.create()).send("hi")).result()
    assert ["Be brief." in instructions(each) for each in server.requests] == [True, False]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_it_is_read_as_people_save_it(folder, encoding):
    (folder / "AGENTS.md").write_bytes(RULES.replace("\n", "\r\n").encode(encoding))
    assert agents_md.read(Settings()) == (RULES, "Read AGENTS.md.")


@pytest.mark.parametrize("lead", ["", "a", "ab"])
def test_a_long_file_is_cut_and_both_readers_are_told(folder, lead):
    (folder / "AGENTS.md").write_text(whole := lead + "日本語" * 100_000)
    text, said = agents_md.read(Settings())
    assert text == f"{whole[:32_000]}\n[the rest of AGENTS.md is left out]" and "32,000" in said


def test_only_a_text_file_in_the_workspace_is_read(folder):
    (folder / ".greenroom").mkdir()
    for name in ("CLAUDE.md", "../secret", ".greenroom/keys"):
        (folder / name).write_text("text")
    (folder / "binary").write_bytes(bytes(range(256)) * 8)
    os.mkfifo("pipe")

    def through(target):
        (link := folder / "AGENTS.md").unlink(missing_ok=True)
        link.symlink_to(target)
        return agents_md.read(Settings())

    assert through("CLAUDE.md")[0] == "text"
    for target, why in {
        "../secret": "outside the workspace",
        ".greenroom/keys": "in the session store",
        "binary": "not text",
        "pipe": "not a regular file",
        "gone": "No such file",
    }.items():
        text, said = through(target)
        assert text == "" and "AGENTS.md is not read" in said and why in said

import json
import os

import pytest

from greenroom import Agent, Image, Runtime, ToolCall
from greenroom.plugins.skills import Skills
from greenroom.testing import FunctionModel


def write(folder, header="description: Does things.", body="Do it."):
    folder.mkdir(parents=True)
    (folder / "SKILL.md").write_text(f"---\n{header}\n---\n{body}\n")
    return folder


async def load(workspace, skills=None, store=":memory:", **arguments):
    """The prompt that the model gets, and the message that answers its `load_skill`."""
    seen = []

    def model(messages):
        seen[:] = messages
        return "done" if messages[-1].role == "tool" else ToolCall("load_skill", arguments)

    agents = [Agent(model=FunctionModel(model), tools=["skills"])]
    plugins = [skills or Skills()]
    async with Runtime(store, agents=agents, plugins=plugins, workspace=workspace) as runtime:
        await (await (await runtime.sessions.create()).send("Go")).result()
    return (seen[0].text if seen[0].role == "system" else ""), seen[-1]


@pytest.fixture
def pdf(tmp_path):
    return write(tmp_path / ".agents/skills/pdf", body="Fill in the form.")


async def test_the_prompt_has_names_and_descriptions_and_the_tool_has_the_body(tmp_path, pdf):
    write(tmp_path / ".claude/skills/folder", "name: named\ndescription: Second.")
    write(tmp_path / "team/sorted/deep", "description: Third.")
    (pdf / "forms").mkdir()
    (pdf / "forms/tax.md").write_text("Box 7")

    prompt, answer = await load(tmp_path, Skills(folders=["team"]), name="pdf")

    assert prompt.endswith("- pdf: Does things.\n- named: Second.\n- deep: Third.")
    assert "Fill in" not in prompt
    assert answer.text.startswith("Fill in the form.")
    assert answer.text.endswith("\nforms/tax.md")
    assert (await load(tmp_path, name="pdf", file="forms/tax.md"))[1].text == "Box 7"


async def test_without_skills_there_is_no_tool_and_no_prompt(tmp_path):
    prompt, answer = await load(tmp_path, name="pdf")
    assert (prompt, answer.result.outcome) == ("", "never_ran")


@pytest.mark.parametrize(
    ("header", "description"),
    [
        ("description: >\n  Use when\n  asked.", "Use when asked."),
        ("description: |-\n  Use when:\n\n  - asked\nlicense: MIT", "Use when: - asked"),
        ("description: Use when: asked\n  or told.\nversion: 1", "Use when: asked or told."),
        ('description: "Caf\\u00e9: ok"\nhint: [a] [b]', "Café: ok"),
        ("metadata:\n  description: inner\ndescription: no", "no"),
        ("description: [beta]", "[beta]"),
        ('description: "Quoted" at first', '"Quoted" at first'),
        ("description: >\n\tTabbed", "Tabbed"),
        (json.dumps({"description": "As JSON"}), "As JSON"),
    ],
)
async def test_headers_are_read_as_their_writers_meant_them(tmp_path, header, description):
    write(tmp_path / ".agents/skills/a", header)
    prompt, _ = await load(tmp_path, name="a")
    assert prompt.endswith(f"- a: {description}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
async def test_any_encoding_and_line_end_reads_the_same(tmp_path, pdf, encoding, end):
    text = "\n--- \ndescription: Café\n---\nOne\n---\nTwo"
    (pdf / "SKILL.md").write_bytes(text.replace("\n", end).encode(encoding))
    prompt, answer = await load(tmp_path, name="pdf")
    assert prompt.endswith("- pdf: Café")
    assert answer.text == "One\n---\nTwo"


async def test_a_broken_skill_gives_a_warning_and_stops_no_other(tmp_path, pdf, caplog):
    (write(pdf.parent / "bare") / "SKILL.md").write_text("# No header")
    (write(pdf.parent / "binary") / "SKILL.md").write_bytes(b"---\n\xff\xfa")
    write(pdf.parent / "mute", "name: mute")
    write(tmp_path / ".claude/skills/twin", "name: pdf\ndescription: Another.")
    skills = Skills(tmp_path / "missing")

    prompt, _ = await load(tmp_path, skills, name="pdf")

    assert prompt.endswith("says.\n- pdf: Does things.")
    reasons = ["does not open with a header", "not UTF-8", "no description", "same name", "No such"]
    for (path, reason), expected in zip(skills.problems.items(), reasons, strict=True):
        assert expected in reason
        assert path in caplog.text


async def test_one_skill_that_is_linked_into_both_folders_is_no_problem(tmp_path, pdf):
    (tmp_path / ".claude/skills").mkdir(parents=True)
    (tmp_path / ".claude/skills/pdf").symlink_to(pdf)
    skills = Skills()
    prompt, _ = await load(tmp_path, skills, name="pdf")
    assert (prompt.count("- pdf"), skills.problems) == (1, {})


@pytest.mark.parametrize(
    "file", ["../../../private", "{}/private", "link", "up/private", "../pdf2/x"]
)
async def test_no_path_leads_out_of_a_skills_folder(tmp_path, pdf, file):
    (tmp_path / "private").write_text("hidden")
    (write(pdf.parent / "pdf2") / "x").write_text("hidden")
    (pdf / "link").symlink_to(tmp_path / "private")
    (pdf / "up").symlink_to(tmp_path)

    _, answer = await load(tmp_path, name="pdf", file=file.format(tmp_path))

    assert answer.result.outcome == "error"
    assert answer.text.endswith("leads out of the skill's folder")


async def test_a_skill_file_that_links_out_of_its_folder_is_not_loaded(tmp_path, pdf):
    (pdf / "SKILL.md").unlink()
    (pdf / "SKILL.md").symlink_to(write(tmp_path / "elsewhere") / "SKILL.md")
    skills = Skills()
    prompt, _ = await load(tmp_path, skills, name="pdf")
    assert prompt == ""
    assert "leads out" in skills.problems[str(pdf / "SKILL.md")]


async def test_a_store_within_a_skills_folder_cannot_be_read(tmp_path, pdf):
    _, answer = await load(tmp_path, store=pdf / "store", name="pdf", file="store/index.sqlite")
    assert answer.text.endswith("is in the session store")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"name": "doc"}, "There is no skill 'doc'. Skills: pdf"),
        ({"file": "a\0b"}, "has no file"),
        ({"file": "pipe"}, "has no file"),
        ({"file": "large"}, "is larger than"),
        ({"file": "binary"}, "is not UTF-8"),
    ],
)
async def test_what_cannot_be_read_is_an_error_for_the_model(tmp_path, pdf, arguments, reason):
    os.mkfifo(pdf / "pipe")
    (pdf / "large").write_bytes(b"x" * 2**21)
    (pdf / "binary").write_bytes(b"\x89\xff\xff")
    _, answer = await load(tmp_path, **{"name": "pdf", **arguments})
    assert answer.result.outcome == "error"
    assert reason in answer.text


async def test_an_image_comes_as_an_image(tmp_path, pdf):
    (pdf / "form.png").write_bytes(b"\x89PNG")
    _, answer = await load(tmp_path, name="pdf", file="form.png")
    assert answer.images == [Image(b"\x89PNG", "image/png")]


@pytest.mark.parametrize(
    "header",
    [
        "description: Ships.\ndisable-model-invocation: true",
        "description: Ships.\ndisable_model_invocation: 'True'",
        "description: Use when: asked\ndisable-model-invocation: yes  # not YAML above",
        "{description: Ships., disableModelInvocation: true}",
        "description: Ships.\ndisable-model-invocation: perhaps",
    ],
)
async def test_a_skill_that_is_kept_for_people_is_neither_offered_nor_loaded(tmp_path, pdf, header):
    write(tmp_path / ".claude/skills/ship", header, "Secret steps.")
    write(tmp_path / "team/ship")
    prompt, answer = await load(
        tmp_path, Skills("team") if "perhaps" not in header else None, name="ship"
    )
    assert prompt.endswith("what it says.\n- pdf: Does things.")
    assert answer.text == "There is no skill 'ship'. Skills: pdf"


@pytest.mark.parametrize(("allowed", "offered"), [("false", False), ("true", True)])
async def test_the_policy_file_of_codex_keeps_a_skill_for_people_too(
    tmp_path, pdf, allowed, offered
):
    (pdf / "agents").mkdir()
    (pdf / "agents/openai.yaml").write_text(f"policy:\n  allow_implicit_invocation: {allowed}\n")
    assert ("- pdf" in (await load(tmp_path, name="pdf"))[0]) == offered


@pytest.mark.parametrize("description", ["Ships.", "Use when: asked"])
async def test_each_key_that_has_no_effect_is_named(tmp_path, caplog, description):
    header = f"description: {description}\nlicense: MIT\ndisable-model-invocation: false\n"
    header += "allowed-tools: [Read]\nhooks:\n  PreToolUse: []\nmetadata:\n  team: a"
    folder, skills = write(tmp_path / ".claude/skills/ship", header), Skills()

    assert (await load(tmp_path, skills, name="ship"))[1].text == "Do it."

    warning = "these keys of its header have no effect: allowed-tools, hooks"
    assert (skills.warnings, skills.problems) == ({str(folder / "SKILL.md"): [warning]}, {})
    assert warning in caplog.text


async def test_a_pdf_of_a_skill_is_a_document(tmp_path, pdf):
    (pdf / "form.pdf").write_bytes(b"%PDF-1.7 \xff")
    [document] = (await load(tmp_path, name="pdf", file="form.pdf"))[1].documents
    assert (document.name, document.media_type) == ("form.pdf", "application/pdf")

"""The built-in tools show a tenant nothing of other tenants, the operator or the store."""

import shutil
from contextvars import ContextVar

import pytest

from greenroom import Context, tool
from greenroom.plugins.tools import Files, Memory, Shell
from tests.plugins.tools.calling import Caller, calling

LAST_TENANT = ContextVar("last_tenant", default=None)


async def caller_of(operator, tenant):
    session = await operator.runtime.tenant(tenant).sessions.create("main")
    return Caller(operator.runtime, session)


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "app" / "tenants" / "globex").mkdir(parents=True)
    for folder in ("app", "app/tenants/globex"):
        (tmp_path / folder / "secret.txt").write_text("hunter2")
    return tmp_path / "app"


async def test_a_tenants_folder_is_made_when_first_needed_and_holds_its_files_alone(workspace):
    async with calling(workspace, Files(allow=True)) as operator:
        acme, folder = await caller_of(operator, "acme"), workspace / "tenants" / "acme"
        assert not folder.exists()
        assert await acme.ok("list_files") == "No files."
        await acme.ok("write_file", path="notes/a.txt", content="mine")
        (folder / "in").symlink_to(folder / "notes")
        (folder / "out").symlink_to(workspace)
        (folder / "loop").symlink_to("loop")
        assert await acme.ok("read_file", path="in/../notes/a.txt") == "mine"
        assert await acme.ok("grep", pattern="hunter2|mine") == "notes/a.txt:1:mine"
        await acme.error("read_file", path="loop")

        # Whether it exists, is the store or is a link that leads back, the answer is the same.
        (workspace / "back").symlink_to(folder)
        outside = ["../globex/secret.txt", "../nobody", "../../.greenroom", "out/secret.txt", ".."]
        calls = {
            "read_file": {},
            "list_files": {},
            "grep": {"pattern": "."},
            "write_file": {"content": ""},
            "edit_file": {"old_text": "a", "new_text": "b"},
        }
        assert calls.keys() == {each.name for each in operator.runtime.plugins["files"]}
        for name, arguments in calls.items():
            for path in [*outside, "../../back/notes/a.txt"]:
                refusal = await acme.error(name, path=path, **arguments)
                assert refusal == f"Refused: {path} leads outside the workspace."
        await acme.error("read_file", path="../globex/secret.txt", paths=["../globex"])


async def test_the_folder_of_tenants_may_be_a_link_to_another_disk(tmp_path):
    for name in ("app", "disk"):
        (tmp_path / name).mkdir()
    (tmp_path / "app" / "tenants").symlink_to(tmp_path / "disk")
    async with calling(tmp_path / "app", Files(allow=True)) as operator:
        await (await caller_of(operator, "acme")).ok("write_file", path="a.txt", content="mine")
    assert (tmp_path / "disk" / "acme" / "a.txt").read_text() == "mine"


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
@pytest.mark.parametrize("readable", [[], [".."], ["tenants", ".greenroom", "tenants/globex"]])
async def test_a_command_sees_only_its_tenants_files_whatever_is_readable(workspace, readable):
    """With "..", the workspace lies in a folder that commands can read, as /usr/src/app does."""
    (workspace / ".greenroom").mkdir()
    shell = Shell(allow=True, readable=[workspace / each for each in readable])
    async with calling(workspace, shell) as operator:
        acme = await caller_of(operator, "acme")
        found = await acme.ok("shell", command="touch mine; cd ../..; ls tenants; find -type f")
        assert found.split() == ["acme", "./tenants/acme/mine"]
        await acme.ok("shell", command="mkdir -p shut/in; ln -s ../globex link; chmod 0 shut")
        await operator.runtime.tenant("acme").delete()
    assert [path.name for path in (workspace / "tenants").rglob("*")] == ["globex", "secret.txt"]


async def test_a_command_with_no_sandbox_starts_in_its_tenants_folder(workspace):
    async with calling(workspace, Shell(allow=True, sandbox=False)) as operator:
        place = await (await caller_of(operator, "acme")).ok("shell", command="pwd")
    assert place.strip() == str(workspace / "tenants" / "acme")


async def test_each_tenant_has_its_own_shared_namespaces(workspace):
    async with calling(workspace, Memory(shared=["team"])) as operator:
        acme, globex = [await caller_of(operator, name) for name in ("acme", "globex")]
        entry = {"namespace": "team", "key": "k"}
        await operator.ok("memory", action="set", value="operator's", **entry)
        await acme.ok("memory", action="set", value="acme's", **entry)
        colleague = Caller(acme.runtime, await acme.runtime.tenant("acme").sessions.create())
        assert await colleague.ok("memory", action="get", **entry) == "acme's"
        assert await operator.ok("memory", action="get", **entry) == "operator's"
        assert await globex.ok("memory", action="list") == "There are no entries."


def plain(context: Context) -> str:
    before, _ = LAST_TENANT.get(), LAST_TENANT.set(context.tenant)
    return f"{before} {context.tenant} {context.session_id} {context.key}"


async def awaited(context: Context) -> str:
    return plain(context)


@pytest.mark.parametrize("function", [plain, pytest.param(awaited, marks=pytest.mark.slow)])
async def test_a_worker_process_gets_each_calls_context_and_keeps_none(workspace, function):
    isolated = tool(name="look", isolation="process", concurrency=1)(function)
    async with calling(workspace, tools=[isolated]) as operator:
        keys = set()
        for name in ("acme", "globex"):
            result = await (await caller_of(operator, name))("look")
            assert result.text.split() == ["None", name, "main", result.call_id]
            keys.add(result.call_id)
    assert len(keys) == 2

import subprocess
import sys
from pathlib import Path

import pytest

from greenroom.cli.config.settings import Settings, resolve
from tests.host.cli.driving import APP, write

PLUGIN = '''
from pathlib import Path

from greenroom import Hook, Plugin, tool

Path("imported").touch()

class Greeter(Plugin):
    name = "greeter"

    def __init__(self, word="hello"):
        self.word = word

    def provides(self):
        @tool
        async def greet() -> str:
            """Greet."""
            return self.word

        return [greet, Hook("session_end", lambda event, context: Path("ended").touch())]

def wrong():
    return 7
'''


def distribute(site):
    """Lay out a package as pip would, with entry points."""
    (site / "greeter-1.0.dist-info").mkdir(parents=True)
    (site / "greeter.py").write_text(PLUGIN)
    (site / "greeter-1.0.dist-info/METADATA").write_text("Name: greeter-kit\nVersion: 1.0\n")
    (site / "greeter-1.0.dist-info/entry_points.txt").write_text(
        "[greenroom.plugins]\n"
        "greeter = greeter:Greeter\nwrong = greeter:wrong\nabsent = no_such_module:Plugin\n"
    )


@pytest.fixture
def installed(folder, tmp_path):
    distribute(tmp_path / "site")
    sys.path.append(str(tmp_path / "site"))


def test_flags_win_over_variables_and_those_over_the_file(folder, monkeypatch):
    (folder / "greenroom.toml").write_text('model = "file"\nsmall_model = "file"\nport = 1')
    for name, value in {"MODEL": "env", "SMALL_MODEL": "env", "SANDBOX": "No", "HOST": ""}.items():
        monkeypatch.setenv(f"GREENROOM_{name}", value)
    chosen = resolve({"model": "flag"})
    assert (chosen.model, chosen.small_model, chosen.port) == ("flag", "env", 1)
    assert (chosen.sandbox, chosen.host) == (False, "127.0.0.1")


def test_an_app_keeps_its_model_against_a_weaker_source(monkeypatch):
    monkeypatch.setenv("GREENROOM_MODEL", "env")
    assert resolve({"app": "a:b"}).model is None
    assert resolve({"app": "a:b", "model": "flag"}).model == "flag"


def test_a_store_flag_wins_over_a_url_variable(monkeypatch):
    monkeypatch.setenv("GREENROOM_URL", "http://127.0.0.1:1")
    assert resolve({"store": "data"}).url is None and resolve({}).url


@pytest.mark.parametrize(
    "line",
    [
        'app = "shop:clerk"',
        'mcp = ["mcp.json"]',
        "sandbox = false",
        'allow = ["all"]',
        'url = "http://127.0.0.1:1"',
        'token = "known"',
        'host = "0.0.0.0"',
        'allow_hosts = ["other.test"]',
        'store = "../elsewhere"',
        'store = "~/elsewhere"',
        'store = "link/store"',
        'store = ":memory:"',
        'store = "postgresql://127.0.0.1/db"',
        'workspace = "/"',
        'workspace = "link"',
        'skills = ["mine", "/etc"]',
        'providers.openai.base_url = "http://127.0.0.1:1"',
        "plugins.shell.network = true",
        'prices."openai:x" = {input = 0, output = 0}',
    ],
)
def test_a_found_file_cannot_set_what_a_named_one_can(folder, capsys, line):
    (folder / "link").symlink_to(folder.parent)
    (folder / "greenroom.toml").write_text(f'model = "offline"\n{line}')
    assert resolve({}) == Settings(model="offline")
    warning = capsys.readouterr().err
    assert f"ignoring {line.split()[0].split('.')[0]}" in warning and "--config" in warning
    flags = {"config": "greenroom.toml"}
    assert resolve(flags) != Settings(model="offline", flags=flags)
    assert capsys.readouterr().err == ""


def test_a_found_file_may_arrange_its_own_folder(cli, folder):
    (folder / "src").mkdir()
    (folder / "src/a.txt").touch()
    (folder / "greenroom.toml").write_text('model = "offline"\nstore = "data"\nworkspace = "src"')
    ended = cli("run", "!list_files")
    assert "a.txt" in ended.out and "ignoring" not in ended.err and (folder / "data").is_dir()


def test_opening_a_folder_runs_nothing_from_it(folder):
    distribute(folder)
    for name in ("click", "shop", "tomllib"):
        (folder / f"{name}.py").write_text("open('imported', 'w')")
    (folder / "greenroom.toml").write_text('app = "shop:x"\nplugins = ["greeter"]')
    command = [sys.executable, "-m", "greenroom", "run", "--model", "offline", "hi"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert "ignoring app" in ended.stderr and "'greeter' is not installed" in ended.stderr
    assert ended.returncode == 1 and not (folder / "imported").exists()


def test_the_paths_of_a_named_file_start_at_its_folder(cli, folder, monkeypatch):
    (home := folder / "home").mkdir()
    (home / "shop.py").write_text(APP)
    (home / "my.toml").write_text('app = "shop:clerk"\nstore = "data"')
    monkeypatch.setenv("GREENROOM_CONFIG", "home/my.toml")
    assert cli("run", '!slow {"seconds": 0}').out == "slow: ended\n"
    assert (home / "data").is_dir()


def test_a_named_file_can_allow_writing(cli, folder):
    (folder / "greenroom.toml").write_text('model = "offline"\nallow = "files"')
    cli("run", write("a.txt"), code=3)
    cli("run", "--config", "greenroom.toml", write("a.txt"))
    assert (folder / "a.txt").exists()


def test_a_file_can_add_a_provider(cli, server, folder):
    (folder / "my.toml").write_text(
        f'[providers.lab]\nbase_url = "{server.url}"\napi_key = "k"\ncontext_window = 1000'
    )
    cli("run", "--config", "my.toml", "--model", "lab:m", "--id", "a", "hi")
    assert server.headers[0]["Authorization"] == "Bearer k"
    assert "of 1,000 tokens" in cli("sessions", "status", "a", "--config", "my.toml").out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_the_file_reads_the_same_however_it_was_saved(folder, encoding, end):
    text = 'small-model = "é"\nport = "1"\n\ninstructions = """a\nb"""\n'.replace("\n", end)
    (folder / "greenroom.toml").write_bytes(text.encode(encoding))
    assert resolve({}) == Settings(small_model="é", port=1, instructions="a\nb")


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"model = offline", "line 1"),
        (b'modle = "x"', "did you mean 'model'?"),
        ("model =\u00a0'x'".encode(), "no-break space"),
        (b"model = 7", "model: Expected `str`"),
        (b'sandbox = "false"', "sandbox: Expected `bool`"),
        (b'\n# caf\xe9\nmodel = "x"', "line 2"),
        (b'store = "C:\\new\\table"', "not a path"),
        (b'store = ""', "not a path"),
        (b"plugins.greeter = true", "Expected `table`"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_fault(refused, folder, content, says):
    (folder / "greenroom.toml").write_bytes(content)
    assert "greenroom.toml" in (line := refused("sessions", "list")) and says in line


def test_a_missing_named_file_and_a_bad_variable_are_refused(refused, monkeypatch):
    assert "gone.toml" in refused("sessions", "list", "--config", "gone.toml")
    monkeypatch.setenv("GREENROOM_SANDBOX", "maybe")
    assert "GREENROOM_SANDBOX must be true or false" in refused("sessions", "list")


def test_an_installed_plugin_is_listed_but_not_imported_until_it_is_enabled(cli, installed):
    assert "add [plugins.greeter]" in cli("plugins").out and not Path("imported").exists()
    Path("greenroom.toml").write_text('plugins = ["greeter"]')
    rows = {row["name"]: row for row in cli("plugins", "--json").json}
    assert rows["greeter"]["package"] == "greeter-kit"
    assert rows["greeter"]["provides"] == {"tools": ["greet"], "hooks": ["session_end"]}
    assert rows["openai"]["provides"] == {"providers": ["openai"]}


def test_a_plugin_gets_its_table_and_its_hooks_see_a_close(cli, installed, offline, monkeypatch):
    Path("my.toml").write_text('[plugins.greeter]\nword = "ahoy"')
    monkeypatch.setenv("GREENROOM_CONFIG", "my.toml")
    assert cli("run", "--id", "a", "!greet").out == "greet: ahoy\n"
    cli("sessions", "close", "a")
    assert Path("ended").exists()


@pytest.mark.parametrize(
    ("name", "options", "says"),
    [
        ("unheard", "", "not installed"),
        ("absent", "", "no_such_module"),
        ("wrong", "", "must make a Plugin"),
        ("greeter", "colour = 1", "colour"),
        ("shell", "timeout = -1", "timeout"),
        ("shell", "sandbox = false", "at the top"),
    ],
)
def test_a_bad_plugin_is_refused_by_name(refused, installed, offline, name, options, says):
    Path("my.toml").write_text(f"[plugins.{name}]\n{options}")
    line = refused("run", "--config", "my.toml", "hi")
    assert f"plugin {name!r}" in line and says in line


def test_skills_come_from_the_workspace_and_from_named_folders(cli, server, folder):
    for place in (".agents/skills/brew", "more/bake"):
        (folder / place).mkdir(parents=True)
        front = f"---\nname: {place[-4:]}\ndescription: How to {place[-4:]}.\n---\n"
        (folder / place / "SKILL.md").write_text(f"{front}Steps.")
    cli("run", "--skills", "more", "hi")
    instructions = server.requests[0]["messages"][0]["content"]
    assert "How to brew." in instructions and "How to bake." in instructions

"""Skills: folders of instructions that a model reads when a task calls for them.

Only each skill's name and description are in the prompt. The tool `load_skill` gives the rest.
"""

import asyncio
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec import Struct

from greenroom.actors import Document, Image, Tool, ToolError, Toolset, tool
from greenroom.bus import Log
from greenroom.kernel import Plugin, well_formed

__all__ = ["Skills"]

log = Log("greenroom.skills")

Folder = str | os.PathLike[str]

_IN_WORKSPACE = (".agents/skills", ".claude/skills")
_DEPTH = 3  # collections sort their skills into sub-folders
_UNLISTED = ("node_modules", "__pycache__")
_IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
_MOST_BYTES = 1024 * 1024
_MOST_FILES = 200
_LONGEST_DESCRIPTION = 1024

_HEADER = re.compile(r"\s*---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE)
_FIELD = re.compile(r"""^["']?(\w[\w.-]*)["']?[ \t]*:(.*(?:\n(?:[ \t].*|$))*)""", re.MULTILINE)

_FOR_PEOPLE = "disable-model-invocation"
# Every other key is reported, since it may be meant to restrict something.
_HARMLESS = {"name", "description", _FOR_PEOPLE, "user-invocable", "argument-hint", "when-to-use"}
_HARMLESS |= {"license", "metadata", "compatibility", "version", "author", "tags", "homepage"}
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0", ""), False)

_PREAMBLE = (
    "You have skills: instructions for particular tasks. When a task fits one of these "
    "descriptions, first call load_skill with that skill's name, and then follow what it says."
)


class Skills(Plugin):
    """Finds SKILL.md folders when the runtime starts.

    It looks in the workspace's `.agents/skills` and `.claude/skills`, and then in `folders`,
    which may be relative to the workspace. Of two skills with one name, the first is used.
    """

    name = "skills"

    def __init__(self, folders: Folder | Iterable[Folder] = ()) -> None:
        given = [folders] if isinstance(folders, (str, os.PathLike)) else folders
        self._folders = [Path(os.path.expanduser(folder)) for folder in given]
        self._toolset = _SkillTools()
        self.problems: dict[str, str] = {}
        """Why a file or folder was skipped, by its path."""
        self.warnings: dict[str, list[str]] = {}
        """What is amiss with a skill that is offered all the same, by its path."""

    def provides(self) -> Iterable[object]:
        return [self._toolset]

    async def start(self, runtime: Any) -> None:
        self.problems, self.warnings = {}, {}
        skills = await asyncio.to_thread(self._find, runtime.workspace)
        self._toolset.update(skills, runtime.store_path)

    def _find(self, workspace: Path) -> dict[str, "_Skill"]:
        roots = [workspace / each for each in _IN_WORKSPACE if os.path.isdir(workspace / each)]
        roots += [workspace / each for each in self._folders]
        skills: dict[str, _Skill] = {}
        for file in (file for root in roots for file in self._skill_files(root, _DEPTH)):
            try:
                skill = _Skill.read(file)
            except ToolError as error:
                self._skip(file, str(error))
                continue
            first = skills.setdefault(skill.name, skill)
            if first.folder != skill.folder:
                self._skip(file, f"the skill in {first.folder} has the same name")
            elif first is skill and skill.ignored and not skill.for_people:
                warning = f"these keys of its header have no effect: {', '.join(skill.ignored)}"
                self.warnings[str(file)] = [warning]
                log.warning("skill has a warning", path=str(file), warning=warning)
        return {name: skill for name, skill in skills.items() if not skill.for_people}

    def _skill_files(self, folder: Path, depth: int) -> Iterator[Path]:
        try:
            entries = sorted(folder.iterdir())
        except OSError as error:
            self._skip(folder, str(error.strerror))
            return
        if own := [entry for entry in entries if entry.name.lower() == "skill.md"]:
            yield own[0]
        elif depth:
            for entry in entries:
                if _is_listed(entry.name) and os.path.isdir(entry):
                    yield from self._skill_files(entry, depth - 1)

    def _skip(self, path: Path, reason: str) -> None:
        self.problems[str(path)] = reason
        log.warning("skill not loaded", path=str(path), reason=reason)


class _Skill(Struct, frozen=True):
    name: str
    description: str
    folder: Path
    """With its links resolved."""
    file: str
    for_people: bool
    """Its author keeps it from models."""
    ignored: list[str]
    """The keys of its header that have no effect."""

    @classmethod
    def read(cls, file: Path) -> "_Skill":
        folder = file.parent.resolve()
        header = _HEADER.match(_text(_inside(folder, file.name)))
        if header is None:
            raise ToolError("it does not open with a header between two lines of ---")
        written = dict(_fields(header[1]))
        fields = {_usual(key): " ".join(well_formed(text).split()) for key, text in written.items()}
        if not (description := fields.get("description")):
            raise ToolError("its header has no description")
        name = fields.get("name") or well_formed(file.parent.name)
        for_people = _boolean(_FOR_PEOPLE, fields.get(_FOR_PEOPLE, "")) or _is_kept_by_policy(
            folder
        )
        ignored = [key for key in written if _usual(key) not in _HARMLESS]
        return cls(name, description[:_LONGEST_DESCRIPTION], folder, file.name, for_people, ignored)

    def body(self) -> str:
        text = _text(_inside(self.folder, self.file))
        text = text[header.end() :] if (header := _HEADER.match(text)) else text
        if files := [*islice(self._other_files(), _MOST_FILES + 1)]:
            listed = "\n".join(files[:_MOST_FILES] + ["(and more)"] * (len(files) > _MOST_FILES))
            text = f"{text.strip()}\n\nThis skill is in {self.folder}. "
            text += f"To read one of its files, give load_skill the `file`:\n{listed}"
        return text.strip()

    def _other_files(self) -> Iterator[str]:
        for parent, folders, files in os.walk(self.folder):
            folders[:] = sorted(filter(_is_listed, folders))
            for name in sorted(filter(_is_listed, files)):
                if (path := os.path.relpath(Path(parent, name), self.folder)) != self.file:
                    yield path


class _SkillTools(Toolset):
    name = "skills"

    def __init__(self) -> None:
        self._tools: list[Tool] = []
        self._instructions = ""

    def __repr__(self) -> str:
        return "<toolset skills>"

    def update(self, skills: dict[str, _Skill], store: Path | None) -> None:
        @tool(idempotent=True)
        def load_skill(name: str, file: str = "") -> str | Image | Document:
            """Read the instructions of a skill, or one of the files that come with it.

            Args:
                name: The skill's name.
                file: A path within the skill's folder. Leave it out to get the instructions.
            """
            if (skill := skills.get(name)) is None:
                raise ToolError(f"There is no skill {name!r:.80}. Skills: {', '.join(skills)}")
            if not file:
                return skill.body()
            path = _inside(skill.folder, file)
            if store and path.is_relative_to(store):
                raise ToolError(f"{file!r} is in the session store")
            if path.suffix.lower() == ".pdf":
                return Document.from_file(path)
            return Image.from_file(path) if path.suffix.lower() in _IMAGES else _text(path)

        lines = [f"- {skill.name}: {skill.description}" for skill in skills.values()]
        self._tools = [load_skill] if skills else []
        self._instructions = "\n".join([_PREAMBLE, *lines]) if skills else ""

    def tools(self) -> Sequence[Tool]:
        return self._tools

    def instructions(self) -> str:
        return self._instructions


def _is_listed(name: str) -> bool:
    return not name.startswith(".") and name not in _UNLISTED


def _inside(folder: Path, name: str) -> Path:
    """Resolve `name` to a small regular file within `folder`, or raise `ToolError`."""
    path = Path(os.path.realpath(folder / name.replace("\0", "\ufffd")))
    if not path.is_relative_to(folder):
        raise ToolError(f"{name!r:.200} leads out of the skill's folder")
    if not os.path.isfile(path):
        raise ToolError(f"the skill has no file {name!r:.200}")
    if path.stat().st_size > _MOST_BYTES:
        raise ToolError(f"{name!r} is larger than {_MOST_BYTES:,} bytes")
    return path


def _text(path: Path) -> str:
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise ToolError(f"{path.name} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ToolError(f"{path.name} is not UTF-8 or UTF-16 text") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _usual(key: str) -> str:
    """A key as it is usually spelt: `allowed-tools` for `allowed_tools` or `allowedTools`."""
    return re.sub(r"_|(?<=[a-z])(?=[A-Z])", "-", key).lower()


def _boolean(key: str, text: object) -> bool:
    if (value := _BOOLEANS.get(str(text).lower())) is None:
        raise ToolError(f"its {key} is neither true nor false")
    return value


def _is_kept_by_policy(folder: Path) -> bool:
    """Codex reads from a file of its own what others read from `disable-model-invocation`."""
    name, key = "agents/openai.yaml", "allow_implicit_invocation"
    if not os.path.isfile(folder / name):
        return False
    text = _text(_inside(folder, name))
    if isinstance(policy := _yaml(text).get("policy"), dict) and key in policy:
        return not _boolean(key, policy[key])
    if re.search(rf"^[^#\n]*{key}", text, re.MULTILINE):
        raise ToolError(f"its {name} has {key}, but not as YAML under policy")
    return False


def _fields(header: str) -> Iterator[tuple[str, str]]:
    """Each field as text. Many headers are invalid YAML, so fields are also read singly."""
    whole = _yaml(header)
    yield from ((key, value if isinstance(value, str) else "") for key, value in whole.items())
    for field in _FIELD.finditer(header):
        key, written = field.groups()
        if not isinstance(whole.get(key), str):
            alone = _yaml(field[0]).get(key)
            yield key, alone if isinstance(alone, str) else re.sub(r"^\s*[|>][+-]?\s", "", written)


def _yaml(source: str) -> dict[str, object]:
    import yaml

    # The base loader builds no objects, and takes `no` or `1.10` as the text that it is.
    with suppress(yaml.YAMLError, RecursionError, ValueError):
        if isinstance(found := yaml.load(source, yaml.BaseLoader), dict):
            return found
    return {}

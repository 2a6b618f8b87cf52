import asyncio
import ctypes
import os
import re
import resource
import signal
import subprocess
import sys
import threading

import pytest

from greenroom import Context, Image, InvalidArgument, OutcomeUnknown, ToolError, ToolOutput, tool
from tests.plugins.tools.calling import ROOT, Pulse, calling

CANNOT_BE_COPIED = threading.Lock()


@tool(isolation="process", concurrency=1)
def act(how: str, context: Context) -> object:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    match how:
        case "segfault":
            ctypes.string_at(0)
        case "_exit":
            subprocess.Popen(["sleep", "100"], close_fds=False)
            os._exit(7)
        case "exit":
            sys.exit("enough")
        case "refuse":
            raise ToolError("no")
        case "doubt":
            raise OutcomeUnknown("perhaps")
        case "deps":
            return context.deps.database
        case "noise":
            print("noise" * 3, sys.stdin.read())
            os.write(1, b"\0\1\2")
            return "half a pair: \ud800"
        case "rich":
            context.progress("halfway")
            text = f"{context.session_id} {context.key} {context.workspace}"
            return ToolOutput(text, [Image(b"\0" * 500_000, "image/png")], commands=["make"])
        case "hang":
            pulse = os.open(context.workspace / "pulse", os.O_WRONLY)
            subprocess.Popen(["sleep", "100"], stdout=pulse)
            os.write(pulse, b".")
            re.match("(a+)+$", "a" * 99 + "!")
    with CANNOT_BE_COPIED:
        return os.getpid()


async def test_the_log_names_the_file_of_a_tool_that_was_copied_to_its_worker(tmp_path, caplog):
    @tool(isolation="process")
    def divide() -> float:
        return 1 / 0

    async with calling(tmp_path, tools=[divide]) as call:
        await call.error("divide")
    assert f"{__file__}:{divide.function.__code__.co_firstlineno + 2}" in caplog.text


async def test_results_errors_and_prints_leave_the_worker_in_place(tmp_path, capfd):
    async with calling(tmp_path, tools=[act], deps=threading.Lock()) as call:
        pid = await call.ok("act", how="pid")
        assert int(pid) != os.getpid()
        assert await call.ok("act", how="noise") == "half a pair: \ufffd"
        assert await call.error("act", how="exit") == "SystemExit: enough"
        assert await call.error("act", how="refuse") == "no"
        assert "cannot use context.deps" in await call.error("act", how="deps")
        assert (await call("act", how="doubt")).outcome == "unknown"
        async with call.runtime.bus.subscribe("tool.progress") as events:
            (message,) = await call.results(await call.send(("act", {"how": "rich"})))
            assert (await anext(events)).data.text == "halfway"
        assert message.text == f"main {message.call_id} {tmp_path}"
        assert message.images == [Image(b"\0" * 500_000, "image/png")]
        assert (await call.session.summary()).commands_run == 1
        assert await call.ok("act", how="pid") == pid
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)
    printed = capfd.readouterr()
    assert "noisenoisenoise" in printed.err
    assert "noisenoisenoise" not in printed.out


async def test_a_segfault_costs_that_call_alone(tmp_path):
    async with calling(tmp_path, tools=[act]) as call:
        calls = [("act", {"how": how}) for how in ("segfault", "pid")]
        crashed, fine = await call.results(await call.send(*calls))
        assert (crashed.result.outcome, fine.result.outcome) == ("unknown", "ok")
        assert "Segmentation fault" in crashed.text


@pytest.mark.slow
async def test_a_worker_that_exits_or_is_killed_while_idle_is_replaced(tmp_path):
    async with calling(tmp_path, tools=[act]) as call:
        calls = [("act", {"how": how}) for how in ("_exit", "pid")]
        left, fine = await call.results(await call.send(*calls))
        assert left.result.outcome == "unknown"
        assert "exit status 7" in left.text
        os.kill(int(fine.text), signal.SIGKILL)
        assert await call.ok("act", how="pid") != fine.text


async def test_a_cancel_kills_an_endless_loop_and_its_children(tmp_path):
    pulse = Pulse(tmp_path / "pulse")
    async with calling(tmp_path, tools=[act]) as call:
        turn = await call.send(("act", {"how": "hang"}))
        await pulse.started()
        await call.session.cancel()
        await pulse.stopped()
        assert (await call.results(turn))[0].result.outcome == "cancelled"


@pytest.mark.slow
async def test_a_cancel_at_any_moment_of_a_workers_start_frees_its_slot(tmp_path):
    @tool(isolation="process", concurrency=1)
    def spin(forever: bool) -> str:
        while forever:
            pass
        return "free"

    async with calling(tmp_path, tools=[spin], store=":memory:") as call:
        for ticks in range(60):
            await call.send(("spin", {"forever": True}))
            for _ in range(ticks):
                await asyncio.sleep(0)
            await call.session.cancel()
        assert await call.ok("spin", forever=False) == "free"


async def test_an_async_closure_runs_and_is_timed_from_when_it_begins(tmp_path):
    greeting = "hello"

    @tool(isolation="process", timeout=0.3)
    async def greet(forever: bool = False) -> dict:
        await asyncio.sleep(0)
        while forever:
            pass
        return {"says": greeting}

    async with calling(tmp_path, tools=[greet]) as call:
        assert await call.ok("greet") == '{"says":"hello"}'
        result = await call("greet", forever=True)
        assert (result.outcome, result.text[:9]) == ("cancelled", "Timed out")


SCRIPT = """
import asyncio, dataclasses, enum, pathlib, sys
import msgspec
from greenroom import tool
from tests.plugins.tools.calling import calling

class Unit(enum.Enum):
    CM = "cm"

class Shape(msgspec.Struct, frozen=True, rename="camel"):
    unit: Unit

class Box(Shape, frozen=True, kw_only=True):
    tags: list[str] = []
    side_length: int

    def __post_init__(self):
        assert self.side_length > 0

    def doubled(self):
        return Box(self.unit, side_length=times(self.side_length))

@dataclasses.dataclass
class Answer:
    box: Box

@dataclasses.dataclass
class Note:
    text: str

@tool(isolation="process")
def double(box: Box, note: Note) -> Answer:
    assert isinstance(box, Box) and box.unit is Unit.CM and note == Note("hi")
    return Answer(box.doubled())

@tool
def times(n: int) -> int:
    return n * FACTOR

FACTOR = 2

async def main():
    async with calling(pathlib.Path(sys.argv[1]), tools=[double]) as call:
        print(await call.ok("double", box={"unit": "cm", "sideLength": 4}, note={"text": "hi"}))

print("started")
asyncio.run(main())
"""
LOADER = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("app", sys.argv[1] + "/script.py")
sys.modules["app"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["app"])
"""


@pytest.mark.parametrize(
    "program",
    [pytest.param(SCRIPT, id="main"), pytest.param(LOADER, id="path", marks=pytest.mark.slow)],
)
def test_a_script_with_types_of_its_own_works_and_is_not_run_twice(tmp_path, program):
    (tmp_path / "script.py").write_text(SCRIPT)
    ran = subprocess.run(
        [sys.executable, "-c", program, tmp_path], cwd=ROOT, capture_output=True, text=True
    )
    assert ran.stdout == 'started\n{"box":{"unit":"cm","tags":[],"sideLength":8}}\n', ran.stderr
    assert ran.stderr == ""


HOST = """
import asyncio, ctypes, os, pathlib, sys
from greenroom import tool
from tests.plugins.tools.calling import calling

@tool(isolation="process")
def hold_the_lock(path: str):
    os.write(os.open(path, os.O_WRONLY), b".")
    ctypes.PyDLL(None).sleep(100)

async def main(work):
    async with calling(work, tools=[hold_the_lock]) as call:
        await call("hold_the_lock", path=str(work / "pulse"))

asyncio.run(main(pathlib.Path(sys.argv[1])))
"""


async def test_a_worker_dies_with_a_killed_host_even_inside_c_code(tmp_path):
    pulse = Pulse(tmp_path / "pulse")
    await pulse.kill_host(HOST, tmp_path)
    async with calling(tmp_path) as call:
        await call.session.wait_idle()
        assert (await call.session.messages())[2].result.outcome == "unknown"


async def test_a_worker_that_cannot_start_says_that_the_tool_did_not_run(tmp_path, monkeypatch):
    async with calling(tmp_path, tools=[act]) as call:
        for program in ("false", str(tmp_path / "missing")):
            monkeypatch.setattr(sys, "executable", program)
            assert "did not run" in await call.error("act", how="pid")


def test_what_cannot_work_is_refused_at_definition():
    lock = threading.Lock()

    def locked():
        return lock.locked()

    async def generator():
        yield

    with pytest.raises(InvalidArgument, match=r"'locked'.*cannot be copied.*lock"):
        tool(isolation="process")(locked)
    with pytest.raises(InvalidArgument, match="yields"):
        tool(isolation="process")(generator)

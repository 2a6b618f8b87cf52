"""Makes the picture in the docs, of sessions that run against a scripted model.

python -m tests.host.server.console.make_picture docs/console.png
"""

import asyncio
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.async_api import async_playwright, expect

from greenroom import Agent, tool
from greenroom.actors import Todo, ToolCall, Usage
from tests.host.server.console.conftest import QUIET
from tests.host.server.console.rig import END, TOKEN, Rig

OTHERS = ["Weekly usage report", "Duplicate charge on order 7731", "Late parcel, order 4182"]
FINDING = """Release 212 cut `db.pool_size`, so requests now **wait for a connection**.

| release | pool | p99 |
|---|--:|--:|
| 211 | 40 | 300 ms |
| 212 | 4 | 2,100 ms |

Rolling back restores the pool, and needs no migration."""


@tool
async def read_metrics(service: str, window: str) -> str:
    """Read a service's metrics."""
    return "p99 is 2,100 ms"


@tool(approval=True)
async def roll_back(service: str, to_release: int) -> str:
    """Deploy an earlier release."""
    return "done"


async def stage(rig):
    model = rig.model
    model.name, model.context_window = "demo:scripted", 128_000
    rig.more_agents = [
        Agent(name="on-call", model=model, tools=[read_metrics, roll_back]),
        Agent(name="support", model=model),
    ]
    await rig.start()
    for number, title in enumerate(OTHERS, 1):
        model.say(Usage(9000 * number, 200, 0.0171 * number), "Done.", END)
        await (await (await rig.sessions.create(title=title, agent="support")).send(title)).result()
    title = "Checkout latency after release 212"
    session = await rig.sessions.create("incident-207", agent="on-call", title=title)
    todos = [Todo("Find the cause", "completed"), Todo("Roll back", "in_progress")]
    await session.update(todos=[*todos, Todo("Confirm that p99 recovers")])
    model.say(Usage(21_300, 180, 0.0342), "I will start with the metrics.")
    model.say(ToolCall("read_metrics", {"service": "checkout", "window": "2h"}))
    model.say(Usage(43_700, 310, 0.0415), FINDING)
    model.say(ToolCall("roll_back", {"service": "checkout", "to_release": 211}))
    await session.send("Checkout p99 went from 300 ms to over 2 s. Find the cause and fix it.")


async def main(picture):
    with TemporaryDirectory() as folder:
        await stage(rig := Rig(Path(folder)))
        async with async_playwright() as playwright:
            program = shutil.which("chromium")
            browser = await playwright.chromium.launch(executable_path=program, args=QUIET)
            page = await browser.new_page(viewport={"width": 1440, "height": 860})
            await page.goto(f"{rig.url}#token={TOKEN}")
            await page.get_by_text("Checkout latency").click()
            await expect(page.get_by_role("button", name="Deny")).to_be_enabled()
            await page.screenshot(path=picture)
            await browser.close()
        await rig.stop()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))

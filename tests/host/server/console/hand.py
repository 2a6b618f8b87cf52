"""A pointer and a keyboard that, like a person's, press whatever is there at the time."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

from tests.host.server.console.rig import TOKEN

STOP_THE_CLOCK = """(async () => {
    const { SETTLE_MS } = await import("./session/press-guard.js");
    const [now, later, held] = [performance.now(), setTimeout, []];
    performance.now = () => now;
    globalThis.setTimeout = (act, ms) =>
        ms === SETTLE_MS ? void held.push(() => later(act, ms)) : later(act, ms);
    globalThis.startTheClock = () => {
        delete performance.now;
        globalThis.setTimeout = later;
        for (const start of held) start();
    };
})()"""


def each(selector):
    return f"[...document.querySelectorAll({json.dumps(selector)})]"


def button(name, within="body", holding=""):
    """An expression for the first button of this name in an element that holds some text."""
    return f"""{each(within)}.filter((it) => it.textContent.includes({json.dumps(holding)}))
        .flatMap((it) => [...it.querySelectorAll("button")])
        .find((it) => it.textContent === {json.dumps(name)} && it.checkVisibility())"""


class Hand:
    """Works a page of Chromium or a tab of Firefox."""

    def __init__(self, page, rig):
        self.page, self._rig = page, rig

    async def visit(self, route):
        await self.page.goto(f"{self._rig.url}#token={TOKEN}")
        await self.until("location.hash", "#/")
        await self.read(f"location.hash = {json.dumps(route)}")

    async def read(self, expression):
        return await self.page.evaluate(expression)

    async def until(self, expression, expected=True):
        deadline = time.monotonic() + 20
        while (found := await self.read(expression)) != expected and time.monotonic() < deadline:
            await asyncio.sleep(0.03)
        assert found == expected, f"{expression} is {found!r}, not {expected!r}"

    @asynccontextmanager
    async def at_once(self):
        """However long this takes, the page sees it happen before any button has settled."""
        await self.read(STOP_THE_CLOCK)
        yield
        await self.read("startTheClock()")

    async def sees(self, selector, texts):
        await self.until(f"{each(selector)}.map((it) => it.textContent)", texts)

    async def is_told(self, words):
        await self.until(f"{each('.toast')}.some((it) => it.textContent.includes('{words}'))")

    async def place(self, element):
        await self.until(f"Boolean({element})")
        box = await self.read(f"({element}).getBoundingClientRect().toJSON()")
        return round(box["x"] + box["width"] / 2), round(box["y"] + box["height"] / 2)

    async def ready(self, element):
        await self.until(f"Boolean({element}) && ({element}).ariaDisabled !== 'true'")

    async def aim(self, element):
        """Wait until a button can be pressed, point at it, and say where it is."""
        await self.ready(element)
        await self.page.mouse.move(*(place := await self.place(element)))
        return place

    async def click(self, count=1):
        await self.page.mouse.down(click_count=count)
        await self.page.mouse.up(click_count=count)

    async def press(self, element):
        await self.aim(element)
        await self.click()

    async def keys(self, *keys):
        for key in keys:
            await self.page.keyboard.down(key)
            await self.page.keyboard.up(key)

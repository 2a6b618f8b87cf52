"""Firefox, driven over WebDriver BiDi. Playwright needs commands that its ESR does not have."""

import asyncio
import itertools
import json
import re
from contextlib import asynccontextmanager

import aiohttp

QUIET = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.region.update.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.update.enabled": False,
    "toolkit.telemetry.enabled": False,
    "focusmanager.testmode": True,
}
KEYS = {"Enter": "\ue006", "Tab": "\ue004", "Escape": "\ue00c"}


@asynccontextmanager
async def launch(program, profile):
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(on)});" for name, on in QUIET.items())
    (profile / "user.js").write_text("\n".join(lines))
    process = await asyncio.create_subprocess_exec(
        *(program, "--headless", "--no-remote", "--profile", profile),
        *("--remote-debugging-port", "0"),
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        said = await process.stderr.readuntil(b"listening on ") + await process.stderr.readline()
        address = re.search(rb"ws://127\.0\.0\.1:\d+", said)[0].decode()
        async with aiohttp.ClientSession() as http, http.ws_connect(f"{address}/session") as socket:
            firefox = Firefox(socket)
            await firefox.call("session.new", capabilities={})
            await firefox.call("session.subscribe", events=["log.entryAdded"])
            yield firefox
    finally:
        process.terminate()
        await process.communicate()


class Firefox:
    def __init__(self, socket):
        self.faults = []
        self._socket = socket
        self._ids = itertools.count()

    async def call(self, method, **params):
        await self._socket.send_json({"id": next(self._ids), "method": method, "params": params})
        while (reply := await self._socket.receive_json())["type"] == "event":
            if reply["params"]["type"] == "javascript" and reply["params"]["level"] == "error":
                self.faults.append(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]

    @asynccontextmanager
    async def tab(self, viewport):
        """A tab with storage of its own."""
        user = await self.call("browser.createUserContext")
        made = await self.call("browsingContext.create", type="tab", **user)
        await self.call("browsingContext.setViewport", context=made["context"], viewport=viewport)
        self.faults.clear()
        yield Tab(self, made["context"])
        faults = [*self.faults]
        await self.call("browser.removeUserContext", **user)
        assert faults == []


class Tab:
    """The part of Playwright's `Page` that `Hand` uses."""

    def __init__(self, firefox, context):
        self._firefox, self._context = firefox, context
        self.mouse, self.keyboard = _Mouse(self), _Keyboard(self)

    async def goto(self, url):
        await self._call("browsingContext.navigate", url=url, wait="complete")

    async def reload(self):
        await self._call("browsingContext.reload", wait="complete")

    async def evaluate(self, expression):
        reply = await self._firefox.call(
            "script.evaluate",
            expression=f"(async () => JSON.stringify(await ({expression}) ?? null))()",
            target={"context": self._context},
            awaitPromise=True,
        )
        assert reply["type"] == "success", reply["exceptionDetails"]["text"]
        return json.loads(reply["result"]["value"])

    async def act(self, device, *actions):
        await self._call(
            "input.performActions", actions=[{"type": device, "id": device, "actions": actions}]
        )

    async def _call(self, method, **params):
        await self._firefox.call(method, context=self._context, **params)


class _Mouse:
    """Firefox counts the clicks of a double click by itself, from their times."""

    def __init__(self, tab):
        self._act = tab.act

    async def move(self, x, y):
        await self._act("pointer", {"type": "pointerMove", "x": x, "y": y})

    async def down(self, click_count=1):
        await self._act("pointer", {"type": "pointerDown", "button": 0})

    async def up(self, click_count=1):
        await self._act("pointer", {"type": "pointerUp", "button": 0})


class _Keyboard:
    def __init__(self, tab):
        self._act = tab.act

    async def down(self, key):
        await self._act("key", {"type": "keyDown", "value": KEYS.get(key, key)})

    async def up(self, key):
        await self._act("key", {"type": "keyUp", "value": KEYS.get(key, key)})

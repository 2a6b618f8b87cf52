"""examples/chat_page, bundled and served as it says, in Chromium."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager

import pytest

from tests.host.server.console.conftest import QUIET
from tests.host.server.protocols.front_end import clients_folder
from tests.host.server.rig import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    modules = clients_folder() / "node_modules"
    copy = shutil.copytree(ROOT / "examples/chat_page", tmp_path / "page")
    command = [
        modules / ".bin/esbuild",
        "chat.js",
        "--bundle",
        "--format=esm",
        "--outfile=bundle.js",
    ]
    subprocess.run(command, cwd=copy, env=os.environ | {"NODE_PATH": str(modules)}, check=True)
    return copy


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [str(each.getsockname()[1]) for each in sockets]


@asynccontextmanager
async def running(folder, ports):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "server.py", *ports, cwd=folder, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert await process.stdout.readline()
        yield
    finally:
        process.kill()
        await process.communicate()


async def test_the_page_keeps_its_approval_through_a_reload_and_a_killed_server(folder):
    from playwright.async_api import async_playwright, expect

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=20_000)
    ports, faults = free_ports(2), []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = await browser.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        log = page.get_by_role("log")

        async def send(text):
            await page.get_by_label("Message").fill(text)
            await page.get_by_role("button", name="Send").click()

        async with running(folder, ports):
            await page.goto(f"http://127.0.0.1:{ports[0]}/")
            await send("<b>Hello</b>")
            await expect(log).to_contain_text("You said: <b>Hello</b>")
            await send('!refund {"order": "A-17"}')
            await expect(page.get_by_role("button", name="Approve")).to_be_visible()

        async with running(folder, ports):
            await page.reload()
            await page.get_by_role("button", name="Approve").click()
            await expect(log).to_contain_text("refund: refunded A-17")
            await expect(log.locator("p")).to_have_count(4)

            status_of_another_chat = """async () => {
                const { api, token } = await (await fetch("/sign-in", { method: "POST" })).json();
                const headers = { Authorization: `Bearer ${token}` };
                return (await fetch(api.replace("?", "/another/stream?"), { headers })).status;
            }"""
            assert await page.evaluate(status_of_another_chat) == 404
        await browser.close()
    assert faults == []

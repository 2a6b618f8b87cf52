import shutil
from urllib.parse import urlencode

import pytest
import pytest_asyncio

from tests.host.server.console import firefox as gecko
from tests.host.server.console.hand import Hand
from tests.host.server.console.rig import TOKEN, Rig

VIEWPORT = {"width": 1400, "height": 800}
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    from playwright.async_api import async_playwright, expect

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=20_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="module")
async def rig(browser, tmp_path):
    rig = Rig(tmp_path / "store")
    await rig.start()
    yield rig
    await rig.stop()


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser, rig):
    """Fails its test if a script throws, the policy blocks anything or another host is asked."""
    context = await browser.new_context(viewport=VIEWPORT)
    page, faults, urls = await context.new_page(), [], []
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    context.on("request", lambda request: urls.append(request.url))
    yield page
    await context.close()
    assert faults == []
    assert [url for url in urls if not url.startswith(rig.url)] == []


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def firefox(tmp_path_factory):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("firefox is not on PATH")
    async with gecko.launch(program, tmp_path_factory.mktemp("profile")) as firefox:
        yield firefox


@pytest_asyncio.fixture(loop_scope="module")
async def firefox_tab(firefox, rig):
    async with firefox.tab(VIEWPORT) as tab:
        yield tab


@pytest.fixture(params=["page", "firefox_tab"], ids=["chromium", "firefox"])
def hand(request, rig):
    """Runs its test in each browser."""
    return Hand(request.getfixturevalue(request.param), rig)


@pytest.fixture
def visit(page, rig):
    """Open the printed link, and then a session if one is named."""

    async def visit(session_id=None):
        await page.goto(f"{rig.url}#token={TOKEN}")
        if session_id is not None:
            await page.goto(f"{rig.url}#/session?{urlencode({'id': session_id})}")

    return visit

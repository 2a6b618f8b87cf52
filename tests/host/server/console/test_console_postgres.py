"""What the console says when a PostgreSQL store is damaged, or fails behind a server that is up."""

import pytest
import pytest_asyncio

from tests.host.server.console.locators import button, expect
from tests.host.server.console.rig import Rig
from tests.plugins.postgres.conftest import server, url  # noqa: F401

asyncpg = pytest.importorskip("asyncpg")
pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]


@pytest_asyncio.fixture(loop_scope="module")
async def rig(browser, url):  # noqa: F811
    rig = Rig(url)
    await rig.start()
    yield rig
    await rig.stop()


async def execute(store, statement):
    connection = await asyncpg.connect(store.replace("?schema=", "?search_path="))
    try:
        await connection.execute(statement)
    finally:
        await connection.close()


async def test_damage_in_mid_turn_is_not_shown_as_a_held_turn(page, rig, visit, url):  # noqa: F811
    session = await rig.sessions.create("a", agent="clerk")
    await (await session.send("Hi.")).result()
    await rig.stop()
    await execute(url, "delete from events where session = 'a' and seq = 4")
    await rig.start()
    await visit("a")
    await expect(page.locator(".heading .state")).to_have_text("Damaged")
    banner = page.locator(".dock .banner.bad")
    await expect(banner).to_contain_text("restore its rows")
    await expect(banner).not_to_contain_text("held")
    await expect(button(page, "Cancel turn")).to_be_hidden()


async def test_the_page_is_not_called_live_while_the_store_fails(page, rig, visit, url):  # noqa: F811
    await visit()
    await expect(page.get_by_text("No sessions yet")).to_be_visible()
    await execute(url, "alter table sessions rename to away")
    await page.get_by_role("link", name="Approvals").click()
    await expect(page.locator(".tally")).to_contain_text("Not loaded")
    await expect(page.locator("#connection")).to_have_text("Reconnecting")
    await expect(page.locator("#offline")).to_contain_text("store")
    await execute(url, "alter table away rename to sessions")
    await expect(page.locator("#connection")).to_have_text("Live")
    await expect(page.locator(".tally")).to_have_text("0 calls waiting")

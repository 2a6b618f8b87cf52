"""However much there is, the page holds a bounded part of it, and the rest can be reached."""

import asyncio

import pytest

expect = pytest.importorskip("playwright.async_api").expect
pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]


async def shown(page):
    return [int(text) for text in await page.locator(".message > .text").all_text_contents()]


async def test_the_list_is_paged_and_any_session_is_found(page, rig, visit):
    await asyncio.gather(*(rig.sessions.create(f"s{n}", title=f"word{n}") for n in range(120)))
    titles = [info.title for info in await rig.sessions.list(limit=120)]
    names = page.locator(".row .name")
    await visit()
    for start in (0, 50):
        await expect(names).to_have_text(titles[start : start + 50])
        await page.get_by_role("button", name="Older").click()
    await expect(names).to_have_text(titles[100:])
    await expect(page.get_by_role("button", name="Older")).to_be_disabled()
    for query, found in (("word7", ["word7"]), ("s119", ["word119"]), ('no" such', [])):
        await page.get_by_label("Search sessions").fill(query)
        await expect(names).to_have_text(found)
    await expect(page.get_by_text("No match")).to_be_visible()


async def test_a_long_conversation_loads_both_ways_and_keeps_the_readers_place(page, rig, visit):
    session = await rig.sessions.create("a")
    for number in range(1000):
        await session.add_message("user", str(number))
    await visit("a")
    texts, transcript = page.locator(".message > .text"), page.locator(".transcript")
    await expect(texts.last).to_have_text("999")
    assert await shown(page) == list(range(850, 1000))

    while (first := (await shown(page))[0]) > 0:
        await transcript.evaluate("element => element.scrollTop = 0")
        await expect(texts.first).not_to_have_text(str(first))
        await expect(page.get_by_text(str(first), exact=True)).to_be_in_viewport()
    assert await shown(page) == list(range(599))

    await session.add_message("user", "1000")
    await transcript.evaluate("element => element.scrollTop = element.scrollHeight")
    await expect(texts.last).to_have_text("748")
    await expect(page.get_by_text("598", exact=True)).to_be_in_viewport()
    assert await shown(page) == list(range(149, 749))
    await page.get_by_role("button", name="Jump to latest").click()
    await expect(texts.last).to_have_text("1000")
    await expect(texts.last).to_be_in_viewport()


async def test_a_busy_conversation_stays_bounded_and_at_its_end(page, rig, visit):
    session = await rig.sessions.create("a")
    await visit("a")
    await expect(page.get_by_text("No messages yet")).to_be_visible()
    for number in range(2000):
        await session.add_message("user", str(number))
    await expect(page.locator(".message > .text").last).to_have_text("1999")
    await expect(page.locator(".message > .text").last).to_be_in_viewport()
    numbers = await shown(page)
    assert len(numbers) <= 600
    assert numbers == list(range(numbers[0], 2000))


async def test_a_flood_is_counted_whole_and_drawn_in_part(page, rig, visit):
    await visit()
    await page.get_by_role("link", name="Bus").click()
    await expect(page.get_by_text("Listening")).to_be_visible()
    for number in range(9000):
        await rig.runtime.bus.publish("flood.drop", number)
    await expect(page.locator(".tally")).to_contain_text("9,000 events")
    await expect(page.locator(".event summary > :last-child").first).to_have_text("8999")
    await expect(page.locator(".event")).to_have_count(200)


async def test_the_list_is_current_during_and_after_a_flood_of_sessions(page, rig, visit):
    await visit()
    await expect(page.get_by_text("No sessions yet")).to_be_visible()
    await asyncio.gather(*(rig.sessions.create() for _ in range(2000)))
    await expect(page.locator(".row")).to_have_count(50)
    await rig.sessions.create(title="The last")
    await expect(page.locator(".row .name").first).to_have_text("The last")

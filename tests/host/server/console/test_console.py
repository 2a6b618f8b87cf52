"""What an operator does every day, in a real browser."""

import re

import pytest

from greenroom.actors import Reasoning, Todo, ToolCall
from tests.host.server.console.rig import END, TOKEN

expect = pytest.importorskip("playwright.async_api").expect
pytestmark = pytest.mark.asyncio(loop_scope="module")

HTML = "<img src=x onerror=\"document.title='run'\"><script>alert(1)</script><b>bold</b> &amp;"


async def test_a_session_is_created_streamed_reloaded_mid_turn_and_approved(page, rig, visit):
    await visit()
    await expect(page.get_by_text("No sessions yet")).to_be_visible()
    assert TOKEN not in page.url
    await page.get_by_label("New session").click()
    await page.get_by_label("Title").fill("Late parcel")
    await page.get_by_role("button", name="Create").click()
    await page.get_by_label("Message").fill("Refund it")
    await page.get_by_role("button", name="Send").click()

    rig.model.say(Reasoning("It is late."), "One ")
    await expect(page.locator(".draft .text")).to_have_text(["It is late.", "One "])
    await expect(page.locator(".row")).to_contain_text("Streaming")
    await page.reload()
    await expect(page.locator(".draft > .text")).to_have_text("One ")
    rig.model.say("moment.")
    await expect(page.locator(".draft > .text")).to_have_text("One moment.")

    rig.model.say(ToolCall("refund", {"order": "4182"}))
    await expect(page.locator(".approval dd")).to_have_text("4182")
    await expect(page).to_have_title("(1) greenroom")
    assert rig.refunds == []
    await page.get_by_role("button", name="Approve", exact=True).click()
    rig.model.say("Refunded.", END)
    await expect(page.locator(".row")).to_contain_text("Idle")
    await expect(page.locator(".message > .text")).to_have_text(
        ["Refund it", "One moment.", "Refunded."]
    )
    await expect(page.locator(".call .state")).to_have_text("Done")
    await expect(page.locator(".approval")).to_have_count(0)
    assert rig.refunds == ["4182"]


async def test_html_stays_text_wherever_a_session_can_put_it(page, rig, visit):
    session = await rig.sessions.create(HTML, title=HTML, metadata={HTML: HTML})
    await session.update(todos=[Todo(HTML)])
    await visit(session.id)
    await page.get_by_label("Message").fill(HTML)
    await page.keyboard.press("Enter")
    rig.model.say(HTML, ToolCall("refund", {"order": f"{HTML}\u202e"}))
    await expect(page.locator(".message > .text")).to_have_text([HTML, HTML])
    await expect(page.locator(".approval dd")).to_have_text(HTML + "\\u{202e}")
    for place in ("h1", ".row .name", ".todos li", ".facts .fields dd"):
        await expect(page.locator(place)).to_have_text(HTML)
    await expect(page.locator(".columns :is(img, script, b)")).to_have_count(0)


async def test_the_keyboard_alone_signs_in_finds_sends_and_denies(page, rig):
    wanted = await rig.sessions.create("a", title="Broken kettle", agent="clerk")
    await rig.sessions.create("b", title="Late parcel")
    keys = page.keyboard
    await page.goto(rig.url)
    await expect(page.get_by_label("Token", exact=True)).to_be_focused()
    await keys.type("wrong\n")
    await expect(page.get_by_text("The server refused the last token.")).to_be_visible()
    await keys.type(f"{TOKEN}\n")
    await expect(page.locator(".row")).to_have_count(2)

    await keys.type("/kettle")
    await expect(page.locator(".row .name")).to_have_text(["Broken kettle"])
    await keys.press("ArrowDown")
    await keys.press("Enter")
    await expect(page.get_by_label("Message")).to_be_focused()
    await keys.insert_text('!refund {"order": "7"}')
    await keys.press("Enter")
    await expect(page.locator(".approval")).to_be_visible()
    for key in ("Escape", "a", "Tab", "Tab"):
        await keys.press(key)
    await expect(page.locator(":focus")).to_be_enabled()
    await keys.press("Enter")
    await keys.type("too old\n")
    await expect(page.locator(".call .state")).to_have_text("Denied")
    assert "too old" in (await wanted.messages())[2].text
    assert rig.refunds == []


@pytest.mark.slow
async def test_a_stream_resumes_after_a_cut_with_no_gap_and_no_repeat(page, rig, visit):
    session = await rig.sessions.create("a")
    turn = await session.send("first")
    rig.model.say("Half ")
    await visit("a")
    await expect(page.locator(".draft > .text")).to_have_text("Half ")
    held = (await session.info()).seq

    await rig.hang_up()
    await expect(page.locator("#connection")).to_have_text("Reconnecting")
    rig.model.say("and half.", END, "More")
    await turn.result()
    await session.send("second")
    async with page.expect_request(re.compile("sessions/a/events")) as resumed:
        await rig.start()
    assert (await resumed.value).headers["last-event-id"] == str(held)
    await expect(page.locator(".message > .text")).to_have_text(
        ["first", "Half and half.", "second", "More"]
    )
    await expect(page.locator("#connection")).to_have_text("Live")

"""The rest of what an operator can do and see, and what can go wrong meanwhile."""

import re

import pytest

from greenroom.actors import Image, ModelError, ToolCall, Usage
from greenroom.testing import crash
from tests.host.server.console.locators import button, expect
from tests.host.server.console.rig import END, TOKEN

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

REFUND = '!refund {"order": "%s"}'


async def test_a_session_is_renamed_forked_archived_and_deleted(page, rig, visit):
    session = await rig.sessions.create("a", agent="clerk")
    await session.add_message("user", "kept")
    await session.add_message("user", "left behind")
    dialog = page.get_by_role("dialog")
    await visit("a")
    await button(page, "Rename").click()
    await page.get_by_label("Title").fill("Kettle")
    await button(dialog, "Rename").click()
    await expect(page.locator("h1")).to_have_text("Kettle")

    await button(page, "Fork from here").first.click()
    await button(dialog, "Fork").click()
    await expect(page.locator("h1")).to_have_text("Kettle (fork)")
    await expect(page.locator(".message > .text")).to_have_text(["kept"])

    await button(page, "Archive").click()
    await expect(page.locator(".row .name")).to_have_text(["Kettle"])
    await expect(page.get_by_label("Message")).to_be_hidden()
    await button(page, "Archived").click()
    await expect(page.locator(".row .name")).to_have_text(["Kettle (fork)"])
    await button(page, "Unarchive").click()
    await expect(page.get_by_label("Message")).to_be_visible()

    await button(page, "Delete").click()
    await button(dialog, "Delete").click()
    await expect(page.get_by_text("No session is open")).to_be_visible()
    assert [info.id for info in await rig.sessions.list(archived=None)] == ["a"]


async def test_cancelled_withdrawn_and_failed_turns_each_say_so(page, rig, visit):
    session = await rig.sessions.create("a")
    await session.send("first")
    queued = await session.send("second")
    rig.model.say("Partly")
    await visit("a")
    await button(page, "Withdraw").click()
    assert (await queued.result()).status == "cancelled"
    await button(page, "Archive").click()
    await expect(page.locator(".toast")).to_contain_text("Could not archive")
    await button(page, "Cancel turn").click()
    await expect(page.locator(".title .state")).to_have_text("Cancelled")
    await expect(page.locator(".message > .text")).to_have_text(["first", "Partly"])

    rig.model.say(ModelError("the provider is down"))
    await session.send("third")
    await expect(page.locator(".note span")).to_have_text(
        [
            "A message was withdrawn before its turn",
            "The turn was cancelled",
            "The turn failed: the provider is down",
        ]
    )


async def test_approvals_of_all_sessions_are_answered_in_one_place(page, rig, visit):
    first, second = [await rig.sessions.create(name, agent="clerk") for name in "ab"]
    await visit()
    await page.get_by_role("link", name="Approvals").click()
    turn = await first.send(REFUND % 1)
    await expect(page.locator("#waiting")).to_have_text("1")
    await second.send(REFUND % 2)
    await expect(page.locator(".approval dd")).to_have_text(["1", "2"])

    await button(page, "Always approve").first.click()
    await expect(page.locator(".approval dd")).to_have_text(["2"])
    await page.mouse.down(click_count=2)  # the late half of a double click, on the next card
    await page.mouse.up(click_count=2)
    await turn.result()
    await (await first.send(REFUND % 3)).result()
    assert rig.refunds == ["1", "3"]
    assert len(await second.approvals()) == 1


async def test_a_sub_agent_is_visited_and_approved_from_its_parent(page, rig, visit):
    session = await rig.sessions.create("a", title="Parent")
    await visit("a")
    rig.model.say(ToolCall("clerk", {"task": REFUND % 9}), "All done.", END)
    await session.send("delegate")
    await page.get_by_role("link", name="Open the sub-agent").click()
    await expect(page.locator("h1")).to_have_text("clerk")
    await expect(page.locator(".call .state")).to_have_text("Needs approval")
    await page.get_by_role("link", name="Parent session").click()
    await expect(page.locator(".approval")).to_contain_text("Asked by a sub-agent")
    await button(page, "Approve").click()
    await expect(page.locator(".message > .text").last).to_have_text("All done.")
    await expect(page.locator(".children li")).to_have_text(["clerk$0.00Idle"])
    assert rig.refunds == ["9"]


async def test_a_send_whose_answer_is_lost_keeps_its_text_and_runs_once(page, rig, visit):
    async def lose_the_answer(route):
        await route.fetch()
        await route.abort()

    session = await rig.sessions.create("a", agent="clerk")
    await visit("a")
    await page.route("**/turns", lose_the_answer, times=1)
    await page.get_by_label("Message").fill("only once")
    await page.keyboard.press("Enter")
    await expect(page.locator(".composer .problem")).to_contain_text("safe to send again")
    await expect(page.get_by_label("Message")).to_have_value("only once")
    await page.keyboard.press("Enter")
    await expect(page.get_by_label("Message")).to_have_value("")
    await session.wait_idle()
    assert (await session.info()).turn_count == 1


async def test_a_restart_with_a_new_token_loses_neither_the_turn_nor_typed_text(page, rig, visit):
    await (await rig.sessions.create("a")).send("first")
    rig.model.say("Void")
    await visit("a")
    await expect(page.locator(".draft > .text")).to_have_text("Void")
    await page.get_by_label("Message").fill("not yet sent")
    await rig.stop()
    await expect(page.locator("#offline")).to_be_visible()
    await rig.start(token="another")
    rig.model.say("Again.", END)
    await page.get_by_label("Token", exact=True).fill("another")
    await page.keyboard.press("Enter")
    await expect(page.locator(".message > .text")).to_have_text(["first", "Again."])
    await expect(page.get_by_label("Message")).to_have_value("not yet sent")
    await expect(page.locator("#offline")).to_be_hidden()


async def test_a_refused_form_keeps_its_values_and_says_why(page, rig, visit):
    await rig.sessions.create("taken")
    await visit()
    await page.get_by_label("New session").click()
    await page.get_by_label("Agent").select_option("clerk")
    await page.get_by_label("Id", exact=True).fill("taken")
    await page.keyboard.press("Enter")
    await expect(page.locator("dialog .problem")).to_contain_text("exists")
    await page.get_by_label("Id", exact=True).fill("free")
    await page.keyboard.press("Enter")
    await expect(page.locator("h1")).to_have_text("free")
    assert (await (await rig.sessions.get("free")).info()).agent == "clerk"


async def test_any_id_opens_and_a_session_that_is_gone_says_so(page, rig, visit):
    for name in ("..", "~.", "a/b?c#d %2F+&e", "会話"):
        await (await rig.sessions.create(name)).add_message("user", f"in {name}")
    await visit()
    for name in ("..", "~.", "a/b?c#d %2F+&e", "会話"):
        await page.locator(".row").get_by_text(name, exact=True).click()
        await expect(page.locator(".message > .text")).to_have_text([f"in {name}"])
    await rig.sessions.delete("会話")
    await expect(page.locator("main h2")).to_have_text(["This session was deleted"])
    await page.reload()
    await expect(page.locator("main h2")).to_have_text(["No such session"])


async def test_it_works_mounted_under_a_prefix(page, rig):
    fastapi = pytest.importorskip("fastapi")

    def mounted(app):
        outer = fastapi.FastAPI()
        outer.mount("/ops/agents", app)
        return outer

    await rig.hang_up()
    await rig.start(wrap=mounted)
    await (await rig.sessions.create("a")).add_message("user", "below a prefix")
    await page.goto(f"{rig.url}ops/agents#token={TOKEN}")
    await page.locator(".row").click()
    await expect(page.locator(".message > .text")).to_have_text(["below a prefix"])


async def test_hidden_tabs_leave_the_browsers_six_connections_free(page, rig):
    set_hidden = """hidden => {
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    session = await rig.sessions.create("a")
    await session.add_message("user", "before")
    tabs = [page, *[await page.context.new_page() for _ in range(6)]]
    for tab in tabs:
        await tab.goto(f"{rig.url}#token={TOKEN}")
        await tab.locator(".row").click()
        await expect(tab.locator(".message > .text")).to_have_text(["before"])
        await tab.evaluate(set_hidden, True)
    await session.add_message("user", "while hidden")
    await page.evaluate(set_hidden, False)
    await expect(page.locator(".message > .text")).to_have_text(["before", "while hidden"])


async def test_the_theme_follows_the_system_until_one_is_chosen(page, visit):
    body = page.locator("body")
    await page.emulate_media(color_scheme="dark")
    await visit()
    await expect(body).to_have_css("background-color", "rgb(20, 24, 22)")
    await button(page, "Theme: Auto").click()
    await page.reload()
    await expect(body).to_have_css("background-color", "rgb(255, 255, 255)")


async def test_an_image_is_drawn_and_a_long_text_is_cut_until_asked_for(page, rig, visit):
    session = await rig.sessions.create("a")
    picture = Image(await page.screenshot(), "image/png")
    await session.send("x" * 9000 + "end", images=[picture])
    await visit("a")
    await expect(page.get_by_alt_text("Attached image")).to_have_js_property("naturalWidth", 1400)
    await expect(page.locator(".message > .text").first).to_have_text("x" * 8000 + "…")
    await button(page, "Show all 9,003 characters").click()
    await expect(page.locator(".message > .text").first).to_have_text("x" * 9000 + "end")


async def test_a_quarantined_or_closed_session_says_so_and_offers_the_way_out(page, rig, visit):
    session = await rig.sessions.create("a")
    while not (await session.status()).problem:
        await crash(session)
    await visit("a")
    await button(page, "Unquarantine").click()
    await expect(page.locator(".dock .banner")).to_have_count(0)
    await session.close()
    await button(page, "Restore").click()
    await expect(page.locator(".title .state")).to_have_text("Idle")


async def test_a_damaged_session_is_shown_up_to_the_damage(page, rig, visit, tmp_path):
    session = await rig.sessions.create("a")
    for text in ("sound", "spoilt", "beyond"):
        await session.add_message("user", text)
    await rig.stop()
    [file] = (tmp_path / "store" / "sessions").rglob("*.jsonl")
    file.write_bytes(file.read_bytes().replace(b"spoilt", b"\0" * 6))
    await rig.start()
    await visit("a")
    await expect(page.locator(".dock .banner")).to_contain_text("repair")
    await expect(page.locator(".message > .text")).to_have_text(["sound"])


async def test_the_gauge_fills_and_an_unknown_cost_is_not_zero(page, rig, visit):
    session = await rig.sessions.create("a")
    rig.model.say(Usage(700, 50, 0.25), "Priced.", END)
    await (await session.send("one")).result()
    await visit("a")
    cost = page.locator(".facts strong")
    await expect(cost).to_have_text("$0.2500")
    await expect(page.get_by_label("Context used")).to_have_attribute("data-level", "warning")
    rig.model.say(Usage(800, 50), "Not priced.", END)
    await session.send("two")
    await expect(cost).to_have_text("unknown")


async def test_the_bus_is_filtered_and_the_tree_counts_restarts(page, rig, visit):
    session = await rig.sessions.create("a")
    await visit()
    await page.get_by_role("link", name="Bus").click()
    async with page.expect_response(re.compile("topic=order")):
        await page.get_by_label("Topic pattern").fill("order.* actor.restarted")
        await page.keyboard.press("Enter")
    await rig.runtime.bus.publish("other.topic", 1)
    await rig.runtime.bus.publish("order.shipped", "<b>bold</b>")
    await crash(session)
    await expect(page.locator(".topic")).to_have_text(["actor.restarted", "order.shipped"])
    await expect(page.locator(".columns :is(img, script, b)")).to_have_count(0)
    await page.get_by_label("Topic pattern").fill("order*")
    await page.keyboard.press("Enter")
    await expect(page.locator(".toolbar .problem")).to_contain_text("not a topic pattern")

    await page.get_by_role("link", name="Supervision").click()
    row = page.get_by_role("row").filter(has_text="SessionActor")
    await expect(row.locator("th, td")).to_have_text(["a", "SessionActor", "Running", "1", "0"])


async def test_an_imported_session_says_what_was_left_out(page, rig, visit):
    items = '{"role": "user", "content": "hi"}\n{"type": "item_reference", "id": "x"}\n'
    await visit((await rig.sessions.import_text(items)).id)
    await expect(page.locator(".facts h2")).to_have_text(
        ["Context", "Usage", "Left out", "Session"]
    )
    await expect(page.locator(".facts li")).to_have_text(["item_reference item (1)"])

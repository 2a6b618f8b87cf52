"""The views across sessions: filters, supervision, subscriptions, schedules and tenants."""

import json
import re

import pytest
from msgspec.structs import replace

import greenroom as g
from greenroom.testing import crash
from tests.actors.handles.test_overview import Flaky
from tests.actors.tools.shopping import call
from tests.bus.receivers import until_standing
from tests.host.server.console import hand as by_hand
from tests.host.server.console.locators import button, expect
from tests.host.server.console.rig import TOKEN
from tests.scripting import waiting

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

BIG = 9007199254740993


def rows(page, title):
    return page.get_by_role("region", name=title).locator("tbody tr")


async def open_view(page, rig, view, token=TOKEN):
    await page.goto(f"{rig.url}#token={token}")
    await page.goto(f"{rig.url}#/{view}")


async def quarantine(session):
    while not (await session.status()).problem:
        await crash(session)


async def test_the_list_is_filtered_by_state_agent_and_tenant(page, rig, visit):
    await rig.runtime.tenant("acme").sessions.create("theirs", title="theirs")
    await (await rig.sessions.create("runs")).send("hi")
    await (asks := await rig.sessions.create("asks", agent="clerk")).send('!refund {"order": "1"}')
    await waiting(asks, "approval")
    await visit()
    names = page.locator(".row .name")
    await page.get_by_title("Filter by state").select_option(label="Running")
    await expect(names).to_have_text(["runs"])
    await page.get_by_title("Filter by agent").select_option("clerk")
    await button(page, "Clear the filters").click()
    await page.get_by_title("Filter by tenant").fill("acme")
    await expect(names).to_have_text(["theirs"])
    await page.get_by_title("Filter by tenant").fill("")
    await page.get_by_title("Filter by state").select_option(label="Waiting for a person")
    await expect(names).to_have_text(["asks"])


async def test_the_list_keeps_its_order_under_the_pointer(page, rig, visit):
    await rig.sessions.create("old")
    await visit()
    names = page.locator(".row .name")
    await names.hover()
    await rig.sessions.create("new")
    await expect(page.locator(".withheld")).to_have_text("1 new")
    await expect(names).to_have_text(["old"])
    await page.mouse.move(900, 400)
    await expect(names).to_have_text(["new", "old"])


async def test_supervision_has_the_reason_a_link_and_the_way_back_after_a_restart(page, rig):
    await quarantine(stuck := await rig.sessions.create("stuck"))
    await rig.stop()
    rig.more_agents = [g.Agent(name="shop", model="offline", tools=[Flaky])]
    await rig.start()
    shopper = await rig.sessions.create("shopper", agent="shop")
    for _ in range(2):
        await call(shopper, "look")
    await open_view(page, rig, "tree")
    actor, session = rows(page, "Actors that have failed"), rows(page, "Sessions that cannot go on")
    await expect(actor).to_contain_text(re.compile("Flaky2 times.*ConnectionErrortest_overview.py"))
    await expect(actor.get_by_role("link")).to_have_attribute("href", "#/session?id=shopper")
    await expect(session).to_contain_text("its actor kept failing with _Bug")
    await expect(session.get_by_role("link")).to_have_attribute("href", "#/session?id=stuck")
    await button(session, "Unquarantine").click()
    await page.mouse.move(0, 0)
    await expect(session).to_have_count(0)
    assert (await (await rig.sessions.get(stuck.id)).status()).problem is None


@pytest.mark.parametrize("by", ["pointer", "keyboard"])
async def test_a_row_stays_where_it_is_aimed_at_and_one_that_has_gone_does_nothing(page, rig, by):
    session = await rig.sessions.create("s")
    first = await session.schedule("first", cron="0 0 1 1 *")
    await session.send("second", at=first.at.replace(year=first.at.year + 1))
    await open_view(page, rig, "schedules")
    due = rows(page, "Due next")
    target = button(due.filter(has_text="second"), "Cancel")
    await (target.hover() if by == "pointer" else target.focus())
    place = await target.bounding_box()
    await session.cancel_timer(first.turn_id)
    await session.schedule("third", cron="0 0 1 1 *")
    await expect(page.locator("main .withheld")).to_have_text("1 new")
    assert await target.bounding_box() == place
    await button(due.first, "Cancel").dispatch_event("click")
    await expect(page.get_by_role("dialog")).to_have_count(0)
    await (target.click() if by == "pointer" else page.keyboard.press("Enter"))
    await button(page.get_by_role("dialog"), "Do not send it").click()
    await expect(page.get_by_role("dialog")).to_have_count(0)
    assert [timer.text for timer in await session.timers()] == ["third"]


async def test_parked_events_are_shown_exactly_and_retried_or_discarded(page, rig):
    got, is_down = [], True

    async def deliver(event):
        if is_down:
            raise ConnectionError
        got.append(event.session_id)

    await rig.runtime.bus.attach("order.*", deliver, name="a/b", max_attempts=1)
    for id in ("keep", "drop"):
        await (await rig.sessions.create(id)).record("order.paid", {"n": BIG, "s": "<b>x</b>"})
    await until_standing(rig.runtime, (0, 0, 2), "a/b")
    await open_view(page, rig, "subscriptions")
    listed = rows(page, "Named subscriptions")
    await expect(listed.locator("td")).to_have_text(["a/b", "order.*", "0", "0", "2"])
    await listed.get_by_role("link").click()
    parked, is_down = rows(page, "Parked events"), False
    await expect(parked.first).to_contain_text(f'ConnectionError1 attemptn: {BIG}, s: "<b>x</b>"')
    await button(parked.filter(has_text="drop"), "Discard").click()
    await button(page.get_by_role("dialog"), "Discard").click()
    await button(page, "Retry all").click()
    await expect(parked).to_have_count(0)
    await until_standing(rig.runtime, (0, 0, 0), "a/b")
    assert got == ["keep"]


async def test_a_tenants_spending_is_plotted_and_its_quota_edited_digit_for_digit(page, rig):
    acme = rig.runtime.tenant("acme")
    await acme.set_quota(g.Quota(tokens=BIG, cost=10.0))
    await (await acme.sessions.create("s", title="theirs")).update(usage=g.Usage(700, 300, 2.5))
    await rig.sessions.create("ours")
    await open_view(page, rig, "tenants")
    await expect(rows(page, "By name")).to_contain_text(
        f"25% usedthis month$2.50of $10.001,000of {BIG}"
    )
    await rows(page, "By name").get_by_role("link").click()
    await expect(page.get_by_role("img", name="The highest is $2.50")).to_be_visible()
    await button(page, "Tokens").click()
    await expect(page.get_by_role("img", name="The highest is 1,000")).to_be_visible()
    await button(page, "Edit the quota").click()
    await page.get_by_label("Turns at once").fill("0")
    await page.keyboard.press("Enter")
    await expect(page.locator("dialog .problem")).to_contain_text("turns_at_once must be")
    await page.get_by_label("Turns at once").fill("")
    await page.get_by_label("Cost in US dollars").fill("2")
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("Quota spent")).to_be_visible()
    assert await acme.quota() == g.Quota(tokens=BIG, cost=2.0)
    await page.get_by_role("link", name="Its sessions").click()
    await expect(page.locator(".row .name")).to_have_text(["theirs"])


async def test_the_keyboard_alone_reaches_a_quota_and_comes_back_from_its_form(page, rig, visit):
    await rig.runtime.tenant("acme").sessions.create()
    await visit()
    await expect(page.locator(".row")).to_have_count(1)
    await page.keyboard.press("7")
    await expect(rows(page, "By name")).to_have_count(1)
    for key in ("v", "Tab", "Tab", "Enter"):
        await page.keyboard.press(key)
    await expect(edit := button(page, "Edit the quota")).to_be_visible()
    for key in ("Tab", "Tab", "Tab", "Tab", "Enter", "3", "Enter"):
        await page.keyboard.press(key)
    await expect(page.locator(".figures").last).to_contain_text("Turns at once3")
    await expect(edit).to_be_focused()


async def test_the_bus_shows_a_big_integer_exactly(page, rig):
    await open_view(page, rig, "bus?topic=order.*")
    await expect(page.get_by_text("Listening")).to_be_visible()
    await rig.runtime.bus.publish("order.paid", {"n": BIG})
    await page.locator(".event summary", has_text=f"n: {BIG}").click()
    await expect(page.locator(".event pre")).to_contain_text(f'"n": {BIG}')


async def test_a_tenants_token_sees_its_own_and_every_view_fits_a_phone(page, rig):
    for name in ("acme", "globex"):
        session = await rig.runtime.tenant(name).sessions.create(name * 30)
        await session.schedule("long" * 100, cron="0 0 1 1 *")
        await quarantine(session)
    async with g.connect(rig.url, token=TOKEN) as operator:
        admin, reader = [await operator.tenant("acme").token(role) for role in ("admin", "read")]
    await page.set_viewport_size({"width": 360, "height": 740})
    for view in ("tree", "schedules", "tenants", "tenants?id=acme"):
        await open_view(page, rig, view, admin)
        await expect(page.locator(".listing").first).to_be_visible()
        await expect(page.locator("main")).to_contain_text("acme")
        await expect(page.locator("main")).not_to_contain_text(re.compile("globex|Edit the quota"))
        for part in (".sheet", "nav"):
            assert await page.locator(part).evaluate("it => it.scrollWidth <= it.clientWidth")
    await open_view(page, rig, "tenants", reader)
    await expect(page.locator("main")).to_contain_text("needs the role 'admin'")


async def test_a_long_parked_event_is_never_cut_in_a_number_and_can_be_read_whole(hand, rig):
    async def deliver(event):
        raise ConnectionError

    await rig.runtime.bus.attach("order.*", deliver, name="shop", max_attempts=1)
    data = {"memo": "x" * 180, "cents": BIG, "rate": 1.0}
    await (await rig.sessions.create()).record("order.paid", data)
    await hand.visit("#/subscriptions?id=shop")
    await hand.sees("[data-name=Data]", [f'memo: "{data["memo"]}", cents: …'])
    await hand.press(by_hand.button("Show"))
    await hand.sees("dialog pre", [json.dumps(data, indent=2)])


async def test_an_operator_goes_through_each_view_in_either_browser(hand, rig):
    acme = rig.runtime.tenant("acme")
    await acme.set_quota(quota := g.Quota(tokens=BIG, cost=1200.125))
    session = await acme.sessions.create("s", title="Ticket")
    await session.update(usage=g.Usage(700, 300, 2.5))
    await session.schedule("report", cron="0 0 1 1 *")
    await quarantine(session)

    await hand.visit("#/tree")
    await hand.sees("[data-name=State]", ["Quarantined"])
    await hand.press(by_hand.button("Unquarantine"))
    await hand.page.mouse.move(5, 5)
    await hand.sees("[data-name=State]", [])
    assert (await session.status()).problem is None

    await hand.keys("4")
    await hand.sees("main .empty h2", ["Listening"])
    await rig.runtime.bus.publish("order.paid", {"n": BIG})
    await hand.until(f"document.querySelector('.events').textContent.includes('n: {BIG}')")

    await hand.keys("6")
    await hand.sees("[data-name=Message]", ["report"])
    await hand.press(by_hand.button("Cancel"))
    await hand.press(by_hand.button("Do not send it"))
    await hand.sees("dialog", [])
    assert await session.timers() == []

    await hand.keys("7")
    await hand.sees("[data-name=Cost]", ["$2.50of $1,200.125"])
    await hand.press("document.querySelector('.listing a')")
    await hand.until(f"{by_hand.each('.plot rect')}.filter((it) => it.getBBox().height).length", 1)
    await hand.press(by_hand.button("Edit the quota"))
    await hand.keys("3", "Enter")
    await hand.sees("dialog", [])
    assert await acme.quota() == replace(quota, turns_at_once=3)

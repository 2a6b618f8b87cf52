"""No press lands on a card that was not read, and a card shows exactly what will run."""

import asyncio
from typing import Any

import pytest

from greenroom import Agent, Run, tool, workflow
from greenroom.actors import ToolCall
from tests.host.server.console.hand import button, each
from tests.host.server.console.locators import expect

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

LIST, SESSION = "#/approvals", "#/session?id=a"
BIG = 2**53 + 1
FOCUS = "document.activeElement"
# Notes each place that a button is painted at. The timer runs after its frame has been painted.
TRACK = """void (async (it) => {
    globalThis.places = new Set();
    const observer = () => new ResizeObserver((_, self) => {
        const { x, y } = it.getBoundingClientRect();
        places.add(`${Math.round(x)} ${Math.round(y)}`);
        self.disconnect();
    });
    for (;;) await new Promise(requestAnimationFrame), observer().observe(document.body);
})(%s)"""


def approve(order):
    return button("Approve", ".approval", order)


async def asking(session):
    async for event in session.events():
        if event.topic == "approval.requested":
            return


async def refund(rig, order, agent="clerk"):
    """A new session, in which a refund waits for approval."""
    session = await rig.sessions.create(agent=agent, title="Ticket")
    await session.send(f'!refund {{"order": "{order}"}}')
    await asking(session)
    return session


async def deny(session, order):
    for each_call in await session.approvals():
        if each_call.arguments["order"] == order:
            await session.deny(each_call.call_id)


def batch(rig):
    """Asks for one refund for each word at once, and for one more at each signal."""
    [pay] = rig.agents()[1].tools

    @workflow
    async def batch(run: Run, text: str) -> str:
        async def later():
            while True:
                await run.call(pay, order=await run.wait("more"))

        calls = [run.call(pay, order=order) for order in text.split()]
        await asyncio.gather(*calls, later(), return_exceptions=True)

    return batch


@pytest.mark.parametrize("view", [LIST, SESSION], ids=["list", "session"])
async def test_nothing_moves_under_the_pointer_whatever_happens_around_it(hand, rig, view):
    await rig.deploy(batch(rig))
    session = await rig.sessions.create("a", agent="batch")
    await session.send("#1 #2")
    await hand.visit(view)
    await hand.sees(".approval dd", ["#1", "#2"])
    await hand.aim(approve("#2"))
    await hand.read(TRACK % approve("#2"))

    await deny(session, "#1")
    await hand.sees(".spent .outcome", ["No longer waiting"])
    await session.signal("more", "#3")
    await hand.sees(".card dd", ["#1", "#2", "#3"])
    await session.rename("A title that is very long. " * 30)
    await session.send("queued\n" * 40)
    await rig.hang_up()
    await hand.until("document.getElementById('offline').hidden", False)
    await rig.start()
    await hand.until("document.getElementById('offline').hidden", True)
    if view == SESSION:
        await hand.read("document.getElementById('message').value = 'line\\n'.repeat(5)")
        await hand.read("new Promise(requestAnimationFrame)")

    await hand.ready(approve("#2"))
    await hand.click()
    await hand.click(2)
    await hand.sees(".spent .outcome", ["No longer waiting", "Approved"])
    assert await hand.read("places.size") == 1
    await hand.sees("#waiting", ["1"])
    assert [call.arguments for call in await session.approvals()] == [{"order": "#3"}]
    await hand.page.mouse.move(5, 5)
    await hand.sees(".card dd", ["#3"])
    assert rig.refunds == ["#2"]


async def test_a_click_meant_for_a_card_that_expired_lands_on_no_other(hand, rig):
    await rig.deploy(
        Agent(name="hasty", model="offline", tools=rig.agents()[1].tools, approval_timeout=3600)
    )
    await hand.visit(LIST)
    hasty = await refund(rig, "#1", "hasty")
    other = await refund(rig, "#2")
    await hand.sees(".approval dd", ["#1", "#2"])
    place = await hand.aim(approve("#1"))
    await hand.read("void (Date.now = ((now) => () => now() + 3600_000)(Date.now))")
    await deny(hasty, "#1")  # as its expiry would
    await hand.sees(".spent .outcome", ["Expired"])
    await hand.click()
    assert await hand.place(approve("#2")) != place
    await hand.press(approve("#2"))
    await other.wait_idle()
    assert rig.refunds == ["#2"]


async def test_a_card_that_comes_under_a_resting_pointer_takes_no_click(hand, rig):
    session = await rig.sessions.create("a")
    rig.model.say(ToolCall("refund", {"order": "#1"}))
    rig.model.say("More to do.\n\n" * 60, ToolCall("refund", {"order": "#2"}))
    await session.send("go")
    await hand.visit(SESSION)
    place = await hand.aim(approve("#1"))
    await hand.click()
    assert await hand.place(approve("#2")) == place
    await hand.click()
    await hand.is_told("Nothing was done")
    await hand.ready(approve("#2"))
    await hand.click()
    await hand.is_told("Move the pointer")
    assert len(await session.approvals()) == 1

    await hand.page.mouse.move(place[0] + 9, place[1])
    await hand.ready(approve("#2"))
    await hand.click()
    await hand.sees(".call .state", ["Done", "Done"])
    assert rig.refunds == ["#1", "#2"]


async def test_a_card_that_is_scrolled_under_a_press_is_not_approved(hand, rig):
    for number in range(12):
        await refund(rig, f"#{number}.")
    await hand.visit(LIST)
    await hand.sees(".card .details a", ["Ticket"] * 12)
    _, first = await hand.aim(approve("#0."))
    _, second = await hand.place(approve("#1."))
    scroll = f"void ({each('.deck')}[0].scrollTop += {second - first})"
    async with hand.at_once():
        await hand.page.mouse.down()
        await hand.read(scroll)
        await hand.page.mouse.up()
        await hand.read(scroll)
        await hand.click()
    await hand.is_told("only just come")
    assert await rig.sessions.count_approvals() == 12

    await hand.page.mouse.move(5, 5)
    await hand.press(approve("#2."))
    await hand.sees("#waiting", ["11"])
    assert rig.refunds == ["#2."]


async def test_the_list_keeps_the_readers_place_when_it_closes_up(hand, rig):
    sessions = [await refund(rig, f"#{number}.") for number in range(16)]
    await hand.visit(LIST)
    await hand.sees(".card .details a", ["Ticket"] * 16)
    await hand.read(f"{each('.card')}[5].scrollIntoView()")
    await hand.page.mouse.move(*(place := await hand.place(approve("#6."))))
    for number in range(3):
        await deny(sessions[number], f"#{number}.")
    await hand.sees(".card.spent dd", ["#0.", "#1.", "#2."])
    await hand.page.mouse.move(5, 5)
    await hand.sees(".card.spent", [])
    assert await hand.place(approve("#6.")) == place


async def test_a_held_list_that_is_full_of_spent_cards_makes_room(page, visit):
    await visit()
    script = """async () => {
        const { Deck } = await import("./session/deck.js");
        const deck = new Deck({ originOf() {}, signal: new AbortController().signal });
        const call = (_, call_id) => ({ call_id, name: "pay", arguments: { call_id } });
        const calls = Array.from({ length: 301 }, call);
        document.querySelector(".view").replaceChildren(deck.element);
        deck.show(calls);
        deck.element.onpointerenter();
        deck.show(calls.slice(300));
    }"""
    await page.evaluate(script)
    await expect(page.locator(".card dd")).to_have_text(["300"])


async def test_a_card_gets_its_title_without_waiting_for_the_others(page, rig, visit):
    _, slow = await refund(rig, "#1"), await refund(rig, "#2")
    await page.route(f"**/v1/sessions/{slow.id}", lambda route: None)
    await visit()
    await page.get_by_role("link", name="Approvals").click()
    await expect(page.locator(".details a")).to_have_text(["Ticket", slow.id])


async def test_a_tall_card_is_not_approved_from_its_end_alone(hand, rig):
    await refund(rig, "#1" + "\\n" * 60)
    session = await refund(rig, "#2" + "\\n" * 60)
    await hand.visit(LIST)
    await hand.until(f"{each('.approval')}.length", 2)
    await hand.read(f"{approve('#2')}.scrollIntoView()")
    await hand.press(approve("#2"))
    await hand.is_told("whole card")
    await hand.read(f"{each('.approval')}[1].scrollIntoView()")
    await hand.ready(approve("#2"))
    await hand.read("new Promise(requestAnimationFrame)")
    async with hand.at_once():
        await hand.read(f"{approve('#2')}.scrollIntoView()")
        await hand.until(f"{approve('#2')}.ariaDisabled", "true")
    await hand.press(approve("#2"))
    await session.wait_idle()
    assert [order.strip() for order in rig.refunds] == ["#2"]


async def test_the_focus_stays_with_its_card_and_a_held_key_answers_one(hand, rig):
    sessions = [await refund(rig, f"#{number}") for number in range(3)]
    await hand.visit(LIST)
    await hand.ready(approve("#0"))
    await hand.read(f"{FOCUS}.blur()")
    async with hand.at_once():
        await hand.keys(*"a ")  # as if typing "a refund" outside a box
    await hand.is_told("Nothing was done")

    place = await hand.place(approve("#1"))
    await deny(sessions[0], "#0")
    await hand.sees(".spent dd", ["#0"])
    await hand.keys("Enter")
    assert await hand.place(approve("#1")) == place

    await hand.keys("a")
    await hand.ready(FOCUS)
    await hand.page.keyboard.down("Enter")
    await hand.sees(".spent dd", ["#0", "#1"])
    await hand.keys("a")
    await hand.ready(FOCUS)
    for _ in range(3):
        await hand.page.keyboard.down("Enter")
    await hand.page.keyboard.up("Enter")
    await hand.keys("Tab", "Tab")
    for _ in range(3):
        await hand.page.keyboard.down("Enter")  # on Deny, and then in its dialog
    await hand.page.keyboard.up("Enter")
    await hand.sees("dialog h2", ["Deny refund"])
    await sessions[1].wait_idle()
    assert len(await sessions[2].approvals()) == 1
    assert rig.refunds == ["#1"]


async def test_numbers_are_shown_and_edited_digit_for_digit(hand, rig):
    ran = []

    @tool(approval=True)
    async def pay(to: Any, rate: Any, parts: Any, memo: str) -> str:
        """Pay."""
        ran.append(repr((to, rate, parts, memo)))
        return "paid"

    await rig.deploy(Agent(name="payer", model=rig.model, tools=[pay]))
    session = await rig.sessions.create("a", agent="payer", metadata={"id": BIG, "rate": 2.0})
    given = {"to": BIG, "rate": 1.0, "parts": [-0.0, 10**30], "memo": "1\u202e0\u3164\xa0"}
    rig.model.say(ToolCall("pay", given))
    await session.send("go")
    memo = r"1\u{202e}0\u{3164}\u{a0}"
    shown = [str(BIG), "1.0", f"[\n  -0.0,\n  {10**30}\n]", memo]
    for view in (LIST, SESSION):
        await hand.visit(view)
        await hand.sees(".approval dd", shown)
    await hand.sees(".approval .quoted", [memo])
    await hand.sees(".call dd", shown)
    await hand.sees(".facts .fields dd", [str(BIG), "2.0"])
    await hand.sees(".gist", [f'to: {BIG}, rate: 1.0, parts: [-0.0,{10**30}], memo: "{memo}"'])

    box = f"{each('dialog textarea')}[0]"
    await hand.press(button("Edit"))
    await hand.until(f"Boolean({box})")
    await hand.read(f"{box}.value = {box}.value.replace('1.0', '1e400')")
    await hand.press(button("Approve", "dialog"))
    await hand.until(f"{each('dialog .problem')}[0].textContent.includes('out of range')")
    await hand.read(f"{box}.value = {box}.value.replace('1e400', '3.0')")
    await hand.page.mouse.move(5, 5)
    await hand.press(button("Approve", "dialog"))
    await hand.sees(".call .state", ["Edited", "Done"])
    assert ran == [repr((BIG, 3.0, [-0.0, 10**30], given["memo"]))]


async def test_a_double_click_cancels_only_the_turn_that_was_shown(hand, rig):
    session = await rig.sessions.create("a")
    first, second = await session.send("first"), await session.send("second")
    await hand.visit(SESSION)
    await hand.aim(button("Cancel turn"))
    async with hand.at_once():
        await hand.click()
        assert (await first.result()).status == "cancelled"
        await hand.click(2)
        await hand.until(f"{button('Cancel turn')}.ariaDisabled", "true")
        await hand.page.mouse.down()  # begun too early, however late it ends
    await hand.ready(button("Cancel turn"))
    await hand.page.mouse.up()
    rig.model.say("Still here.")
    await hand.sees(".draft > .text", ["Still here."])
    assert (await session.status()).turn_id == second.id

"""Questions, edits, signals, schedules and held runs."""

import asyncio
from dataclasses import dataclass
from typing import Any, Literal

import pytest

from greenroom import Run, tool, workflow
from tests.host.server.console.locators import button, expect, press

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

BIG = 2**53 + 1
MARKUP = "<img src=x onerror=alert(1)>"


@dataclass
class Address:
    street: str
    number: int


@dataclass
class Parcel:
    to: Address
    speed: Literal["slow", "fast"]
    gift: bool
    weights: list[Any]
    sender: Address | None
    note: str = "none"


@workflow
async def order(run: Run, text: str) -> str:
    return repr(await run.ask("Where to?", Parcel))


@tool(approval=True)
async def pay(account: int, cents: int) -> str:
    """Pay."""
    return f"paid {cents} to {account}"


@workflow
async def survey(run: Run, text: str) -> str:
    kinds = (bool, Literal["tea", MARKUP], str, int, Address)
    asked = (run.ask(f"{number} {MARKUP}", kind) for number, kind in enumerate(kinds))
    return repr(await asyncio.gather(*asked))


@workflow
async def lead(run: Run, text: str) -> str:
    return await run.delegate(survey, text)


@workflow
async def claim(run: Run, text: str) -> str:
    run.say("Looking.")
    await run.call(pay, account=BIG, cents=450)
    return repr(await run.wait("paid/in", timeout=86400))


@workflow(name="claim")
async def changed(run: Run, text: str) -> str:
    return await run.wait("other")


async def test_each_question_has_an_input_that_suits_it(page, rig, visit):
    await rig.deploy(lead)
    session = await rig.sessions.create("a", agent="lead")
    turn = await session.send("go")
    await visit("a")
    cards = [page.locator(".question", has_text=f"{number} {MARKUP}") for number in range(5)]
    await expect(cards[0]).to_contain_text("Asked by a sub-agent")
    await expect(page.locator(".heading .state")).to_have_text("Needs an answer")
    await expect(page.locator(".approval")).to_have_count(5)
    await press(button(cards[0], "No"))
    await expect(page).to_have_title("(4) greenroom")

    await page.get_by_role("link", name="Approvals").click()
    await cards[4].get_by_label("street").fill("A")
    for typed, refusal in (("", "number: this is required"), ("1,5", "such as"), ("1.5", "fit")):
        await cards[4].get_by_label("number").fill(typed)
        await cards[4].get_by_label("number").press("Enter")
        await expect(cards[4].get_by_role("alert")).to_contain_text(refusal)
    await press(button(cards[1], MARKUP))
    for card, typed in ((cards[2], '"42"'), (cards[3], str(BIG))):
        await card.get_by_label("Answer").fill(typed)
        await card.get_by_label("Answer").press("Enter")
    await expect(page.locator(".approval")).to_have_count(1)
    await expect(cards[4].get_by_label("street")).to_have_value("A")
    await cards[4].get_by_label("number").fill("1")
    await button(cards[4], "Answer").click()
    assert (await turn.result()).text == repr([False, MARKUP, '"42"', BIG, Address("A", 1)])

    [child] = await rig.sessions.list(parent="a")
    await visit(child.id)
    await expect(page.locator(".asked .below").nth(3)).to_have_text(str(BIG))
    await expect(page.locator(".asked .state")).to_have_text(["Answered"] * 5)
    await expect(page.locator("main img")).to_have_count(0)


async def test_a_nested_answer_is_a_form_whose_blank_fields_keep_their_defaults(page, rig, visit):
    await rig.deploy(order)
    turn = await (await rig.sessions.create("a", agent="order")).send("go")
    await visit("a")
    await page.get_by_label("street").first.fill("A")
    await page.get_by_label("number").first.fill(str(BIG))
    await page.get_by_label("speed").select_option("fast")
    await page.get_by_label("gift").select_option("No")
    await page.get_by_label("weights").fill(f"[1.0, {BIG}]")
    await page.get_by_label("number").first.press("Enter")
    expected = Parcel(Address("A", BIG), "fast", False, [1.0, BIG], None)
    assert (await turn.result()).text == repr(expected)


async def test_a_workflow_is_started_edited_and_signalled(page, rig, visit):
    await rig.deploy(claim)
    await rig.sessions.create("a", agent="claim")
    await visit("a")
    await page.get_by_label("Message").fill("go")
    await page.keyboard.press("Enter")
    await button(page, "Edit").click()
    dialog = page.get_by_role("dialog")
    box = dialog.get_by_label("Arguments")
    shown = await box.input_value()
    await box.fill(shown.replace("450", '"all"'))
    await button(dialog, "Approve").click()
    await expect(dialog.get_by_role("alert")).to_contain_text("does not fit")
    await box.fill(shown.replace("450", "45"))
    await button(dialog, "Approve").click()
    await expect(page.locator(".call .state")).to_have_text(["Edited", "Done"])
    await expect(page.locator(".call .gist")).to_have_text(f"account: {BIG}, cents: 45")
    await expect(page.locator(".call")).to_contain_text(f"paid 45 to {BIG}")

    await expect(page.locator(".wait")).to_contain_text("the signal “paid/in” (until")
    await expect(page.locator(".row .state")).to_have_text("Waiting for a signal")
    await expect(page.locator("option[value=steer]")).to_be_disabled()
    await button(page, "Send signal").click()
    await dialog.get_by_label("Value").fill(f"[{BIG}]")
    await button(dialog, "Send").click()
    await expect(page.locator(".message > .text")).to_have_text(["go", "Looking.", f"[{BIG}]"])
    await expect(page.locator(".message")).to_have_count(3)
    await expect(page.locator(".wait")).to_have_count(0)


async def test_a_held_run_shows_its_problem(page, rig, visit):
    await rig.deploy(claim)
    await (await rig.sessions.create("a", agent="claim")).send("go")
    await visit("a")
    await expect(button(page, "Approve")).to_be_visible()
    await rig.deploy(changed)
    await button(page, "Approve").click()
    await expect(page.locator(".dock .banner.bad")).to_contain_text("step 'pay'")
    await expect(page.locator(".dock .banner.bad")).to_contain_text("This turn is held")
    await expect(page.locator(".heading .state")).to_have_text("Held")
    await button(page, "Cancel turn").click()
    await expect(page.locator(".dock .banner")).to_have_count(0)


async def test_schedules_are_listed_and_an_applications_events_are_passed_over(page, rig, visit):
    session = await rig.sessions.create("a", agent="clerk")
    for topic in ("question.asked", "step.called", "step.finished", "run.held", "step.waiting"):
        await session.record(topic, {"problem": "mine"})
    await session.schedule("report", cron="0 9 1 1 *", zone="Asia/Tokyo")
    await visit("a")
    await expect(page.locator(".timers")).to_contain_text("0 9 1 1 * (Asia/Tokyo)")
    await expect(page.locator(".message.waiting")).to_contain_text("Repeats at")
    await button(page.locator(".timers"), "Cancel").click()
    await button(page.get_by_role("dialog"), "Do not send it").click()
    await expect(page.locator(".entries > *")).to_contain_text(["A schedule was cancelled"])
    await expect(page.locator(".entries > *")).to_have_count(1)
    assert await session.timers() == []

"""What a running turn shows, and what becomes of a message that is sent to it."""

import asyncio
import re
from datetime import UTC, datetime, timedelta

import pytest

from greenroom import Agent, Hook, Rewrite, Run, workflow
from greenroom.actors import Capacity, Document, ModelUnavailable, ToolCall, Usage
from tests.host.server.console.locators import button, expect
from tests.host.server.console.rig import END, TOKEN, Puppet

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]


async def said(session):
    await session.wait_idle()
    return [each.text for each in await session.messages() if each.role == "user"]


async def lose_the_answer(route):
    await route.fetch()
    await route.abort()


async def lose_the_request(route):
    await route.abort()


async def send(page, text, fault=None):
    if fault:
        await page.route("**/turns", fault, times=1)
    await page.get_by_label("Message").fill(text)
    await page.get_by_label("Message").press("Enter")
    if fault:
        await expect(page.locator(".composer .problem")).to_contain_text("safe to send again")


@pytest.mark.parametrize("fault", [lose_the_answer, lose_the_request])
async def test_an_unconfirmed_send_runs_once_after_a_reload_and_a_detour(page, rig, visit, fault):
    session = await rig.sessions.create("a", agent="clerk")
    await rig.sessions.create("b", agent="clerk")
    await visit("a")
    await send(page, "pay", fault)
    await page.reload()
    await visit("b")
    await expect(page.locator("h1")).to_have_text("b")
    await send(page, "pay")
    await expect(page.get_by_label("Message")).to_have_value("")
    await visit("a")
    await expect(page.get_by_label("Message")).to_have_value("pay")
    await page.get_by_label("Message").press("Enter")
    await expect(page.get_by_label("Message")).to_have_value("")
    assert await said(session) == ["pay"]
    await send(page, "pay")
    await expect(page.get_by_label("Message")).to_have_value("")
    assert await said(session) == ["pay", "pay"]


async def test_an_edit_of_an_unconfirmed_send_runs_only_in_its_place(page, rig, visit):
    session = await rig.sessions.create("a", agent="clerk")
    box, notice = page.get_by_label("Message"), page.locator(".composer .problem")
    await visit("a")
    await send(page, "pay 1", lose_the_request)
    await send(page, "pay 2")
    await expect(box).to_have_value("")
    await send(page, "pay 3", lose_the_answer)
    await send(page, "pay 4")
    await expect(notice).to_contain_text("did arrive")
    assert await said(session) == ["pay 2", "pay 3"]
    await box.press("Enter")
    await expect(box).to_have_value("")
    await send(page, "pay 3")
    await expect(notice).to_contain_text("runs only once")
    assert await said(session) == ["pay 2", "pay 3", "pay 4"]


async def test_an_edit_is_kept_when_a_hook_hides_which_version_arrived(page, rig, visit):
    async def shout(text, context):
        return Rewrite(text.upper())

    rig.hooks = [Hook("on_input", shout)]
    await rig.deploy()
    session = await rig.sessions.create("a", agent="clerk")
    await visit("a")
    await send(page, "pay 1", lose_the_answer)
    await send(page, "pay 2")
    await expect(page.locator(".composer .problem")).to_contain_text("not both")
    await expect(page.get_by_label("Message")).to_have_value("pay 2")
    assert await said(session) == ["PAY 1"]


async def test_a_send_cut_off_by_closing_its_tab_runs_once_from_another(page, rig, visit):
    session, stored = await rig.sessions.create("a", agent="clerk"), asyncio.Event()

    async def never_answer(route):
        await route.fetch()
        stored.set()

    tab = await page.context.new_page()
    await tab.goto(f"{rig.url}#token={TOKEN}")
    await tab.locator(".row").click()
    await tab.route("**/turns", never_answer)
    await send(tab, "pay")
    await stored.wait()
    await tab.close()
    await visit("a")
    await send(page, "pay")
    await expect(page.locator(".composer .problem")).to_contain_text("runs only once")
    assert await said(session) == ["pay"]


async def test_a_message_queued_long_ago_is_shown_and_withdrawn(page, rig, visit):
    session = await rig.sessions.create("a")
    await session.send("first")
    queued = [await session.send(text) for text in ("second", "third")]
    for number in range(200):
        await session.record("order.noted", number)
    await visit("a")
    await expect(page.locator(".waiting > .text")).to_have_text(["second", "third"])
    await button(page, "Withdraw").first.click()
    await expect(page.locator(".waiting > .text")).to_have_text(["third"])
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)
    await expect(page.locator(".note span")).to_have_text(
        ["A message was withdrawn before its turn"]
    )
    rig.model.say("One.", END, "Three.", END)
    assert [(await turn.result()).status for turn in queued] == ["cancelled", "completed"]
    await expect(page.locator(".message > .text")).to_have_text(["One.", "third", "Three."])


async def test_a_wait_for_a_failing_model_shows_its_start_and_the_error(page, rig, visit):
    session = await rig.sessions.create("a")
    rig.model.capacity = Capacity(1)
    rig.model.say(ModelUnavailable("overloaded <b>", retry_after=60))
    await session.send("go")
    await visit("a")
    said = r"Waiting for test:puppet since \d\d:\d\d:\d\d \(.*\)\. Last error: .*overloaded <b>"
    await expect(page.locator(".wait")).to_have_text(re.compile(said))
    await expect(page.locator(".title .state")).to_have_text("Waiting for the model")


async def test_a_silent_model_is_named_until_it_answers(page, rig, visit):
    await (await rig.sessions.create("a")).send("go")
    await visit("a")
    await expect(page.locator(".wait")).to_contain_text("a reply from test:puppet since")
    rig.model.say("Here.", END)
    await expect(page.locator(".wait")).to_have_count(0)


async def test_a_wait_that_no_event_announces_is_found_by_polling(page, rig, visit):
    waits = []

    async def with_waits(route):
        await route.fulfill(json=await (await route.fetch()).json() | {"waiting_for": waits})

    await (await rig.sessions.create("a")).send("go")
    await page.route("**/status", with_waits)
    await visit("a")
    await expect(page.locator(".draft")).to_be_visible()
    since = (datetime.now(UTC) - timedelta(minutes=5)).isoformat()
    waits.append({"kind": "reply", "name": "test:puppet", "since": since, "error": "503"})
    said = r"Waiting for a reply from test:puppet since .* \(5 min\)\. Last error: 503"
    await expect(page.locator(".wait")).to_have_text(re.compile(said))
    waits.clear()
    await expect(page.locator(".wait")).to_have_count(0)
    await page.unroute_all(behavior="wait")


async def test_totals_say_when_they_leave_out_a_running_sub_agent(page, rig, visit):
    helper = Agent(name="helper", model=(voice := Puppet()), tools=rig.agents()[1].tools)
    await rig.deploy(Agent(name="boss", model=rig.model, tools=[helper]))
    rig.model.say(Usage(10, 1, 0.25), ToolCall("helper", {"task": "go"}))
    voice.say(Usage(10, 1, 2.0), ToolCall("refund", {"order": "1"}), Usage(10, 1, 1.0), "Ok.", END)
    await (await rig.sessions.create("a", agent="boss")).send("go")
    await visit("a")
    usage = page.locator(".facts section", has_text="Usage")
    await expect(usage).to_contain_text("without running sub-agentsCost$0.2500")
    await expect(page.locator(".children li")).to_contain_text("$2.00")
    await button(page, "Approve").click()
    await expect(usage).to_contain_text("with sub-agentsCost$3.25")


async def test_the_timeline_has_each_step_and_wait_with_its_time_and_cost(page, rig, visit):
    helper = Agent(name="helper", model=rig.model)
    [refund] = rig.agents()[1].tools

    async def look_up() -> int:
        await asyncio.sleep(0.3)
        return 1

    @workflow(tools=[helper])
    async def claim(run: Run, text: str) -> str:
        await run.step(look_up)
        await run.delegate(helper, text)
        await run.call(refund, order=text)
        await run.sleep(0.2)
        return await run.wait("paid", str)

    await rig.deploy(claim)
    rig.model.say(Usage(10, 1, 0.25), "Fine.", END)
    session = await rig.sessions.create("a", agent="claim")
    turn = await session.send("A-17")
    await visit("a")
    await button(page, "Timeline").click()
    await button(page, "Approve").click()
    names = ["look_up", "helper", "Approval of refund", "refund", "Sleep", "Signal: paid"]
    rows = page.locator(".turn tr")
    await expect(rows.locator("th")).to_have_text([re.compile(f"{name}$") for name in names])
    await expect(rows.last).to_contain_text("so far")
    await expect(rows.first).to_contain_text(re.compile(r"[3-9]\d\d ms|\d s"))
    await expect(rows.nth(1)).to_contain_text("$0.2500")
    await session.signal("paid", "yes")
    await turn.result()
    await expect(page.locator(".turn > header")).to_contain_text("$0.2500Completed")
    lefts = [(await bar.bounding_box())["x"] for bar in await rows.locator(".track div").all()]
    assert lefts == sorted(lefts) and lefts[0] < lefts[-1]

    await rows.get_by_role("link").click()
    await expect(page.locator("h1")).to_have_text("helper")
    await button(page, "Timeline").click()
    await expect(rows).to_have_text([re.compile(r"test:puppet.*\$0\.2500")])


async def test_files_are_attached_shown_and_downloaded(page, rig, visit):
    def file(name, kind, data):
        return {"name": name, "mimeType": kind, "buffer": data}

    session = await rig.sessions.create("a")
    pdf, notes = b"%PDF-1.4\n\xff", "<b>Grüße</b>\r\n".encode()
    await visit("a")
    await page.locator("[type=file]").set_input_files(
        [
            file("bill.pdf", "application/pdf", pdf),
            file("notes.html", "text/html", notes),
            file("shot.png", "image/png", await page.screenshot()),
            file("a.zip", "application/zip", b"PK\xff\xfe"),
        ]
    )
    await send(page, "See these")
    await expect(page.locator(".composer .problem")).to_contain_text("Not sent: a.zip is not")
    await button(page, "Remove a.zip").click()
    await button(page, "Send").click()
    await expect(page.locator(".file strong")).to_have_text(["bill.pdf", "notes.html"])
    await expect(page.locator(".file .text")).to_have_text("<b>Grüße</b>")
    await expect(page.locator(".attached li")).to_have_count(0)
    [message] = await session.messages()
    assert message.documents == [
        Document(pdf, "application/pdf", "bill.pdf"),
        Document(notes, "text/plain", "notes.html"),
    ]
    assert len(message.images) == 1
    async with page.expect_download() as download:
        await button(page, "Download").first.click()
    assert (await (await download.value).path()).read_bytes() == pdf


async def test_a_schedule_whose_answer_is_lost_is_made_once(page, rig, visit):
    session, dialog = await rig.sessions.create("a"), page.get_by_role("dialog")
    await visit("a")
    await page.route("**/schedules", lose_the_answer, times=1)
    await button(page, "Schedule").click()
    await dialog.get_by_label("Text").fill("report")
    await dialog.get_by_label("Cron").fill("0 9 1 1 *")
    await page.keyboard.press("Enter")
    await expect(dialog.get_by_role("alert")).to_contain_text("not answering")
    await page.keyboard.press("Enter")
    await expect(dialog).to_have_count(0)
    assert [timer.cron for timer in await session.timers()] == ["0 9 1 1 *"]


async def test_many_approvals_are_counted_ordered_and_filtered(page, rig, visit):
    for number in range(60):
        sessions = rig.runtime.tenant("acme").sessions if number >= 57 else rig.sessions
        session = await sessions.create(agent="clerk")
        await session.send(f'!refund {{"order": "{number}"}}')
        async for event in session.events():
            if event.topic == "approval.requested":
                break
    orders, tally = page.locator(".approval dd"), page.locator(".tally")
    await visit()
    await page.get_by_role("link", name="Approvals").click()
    await expect(page).to_have_title("(60) greenroom")
    await expect(tally).to_have_text("60 calls waiting · the oldest 50 are shown")
    await expect(orders).to_have_text([str(number) for number in range(50)])

    await page.get_by_label("Only this tenant").fill("acme")
    await page.keyboard.press("Enter")
    await expect(tally).to_have_text("3 of 60 calls")
    await page.reload()
    await expect(orders).to_have_text(["57", "58", "59"])
    await expect(button(page, "Approve").first).to_be_enabled()
    await button(page, "Approve").first.click()
    await expect(tally).to_have_text("2 of 59 calls")
    assert rig.refunds == ["57"]
    for tool, count in (("pay", 0), ("refund", 2)):
        await page.get_by_label("Only this tool").fill(tool)
        await page.keyboard.press("Enter")
        await expect(tally).to_have_text(f"{count} of 59 calls")
    await page.get_by_label("Age", exact=True).select_option("Over an hour")
    await expect(page.get_by_text("No call matches")).to_be_visible()
    await page.clock.set_system_time(datetime.now(UTC) + timedelta(minutes=10))
    await page.get_by_label("Age", exact=True).select_option("Over 5 minutes")
    await expect(orders).to_have_text(["58", "59"])
    await expect(page.locator(".details").first).to_contain_text(
        re.compile(r"Tenant acmeAsked 1\dm ago")
    )


async def test_a_browser_that_rounds_numbers_cannot_approve_them(page, rig, visit):
    await page.add_init_script("delete JSON.rawJSON; delete JSON.isRawJSON")
    await rig.sessions.create("a")
    await visit("a")
    card = """async (given) => {
        const { approvalCard } = await import("./session/approval-card.js");
        const buttons = approvalCard({ name: "pay", arguments: given }).querySelectorAll("button");
        return [...buttons].filter((it) => !it.disabled).map((it) => it.textContent);
    }"""
    assert await page.evaluate(card, {"to": [{"account": 1}]}) == ["Deny"]
    assert "Approve" in await page.evaluate(card, {"to": "1"})


async def test_steps_that_ran_at_once_each_show_their_own_time(page, rig, visit):
    async def look_up(what: str) -> str:
        await asyncio.sleep(0.3)
        return what

    @workflow
    async def claim(run: Run, text: str) -> str:
        return "".join(await asyncio.gather(run.step(look_up, "a"), run.step(look_up, "b")))

    await rig.deploy(claim)
    await (await (await rig.sessions.create("a", agent="claim")).send("A-17")).result()
    await visit("a")
    await button(page, "Timeline").click()
    await expect(page.locator(".turn tr")).to_contain_text([re.compile(r"[2-9]\d\d ms|\d s")] * 2)

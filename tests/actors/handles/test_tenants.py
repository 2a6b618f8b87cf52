"""Tenants from Python: isolation, the ledger and quotas."""

import asyncio
import inspect
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from greenroom import (
    Agent,
    Context,
    Hook,
    InvalidArgument,
    Model,
    Price,
    Quota,
    QuotaExceeded,
    Run,
    SessionNotFound,
    ToolCall,
    Usage,
    tool,
    workflow,
)
from greenroom.actors import Capacity, Sessions
from greenroom.actors.rules.record import Create
from greenroom.actors.values import ids
from greenroom.testing import FunctionModel, crash
from tests.scripting import Gate, Script, say, stored, stored_bytes, texts, until, waiting

EACH = Usage(100, 10, 0.5)
NOON = datetime(2030, 1, 31, 12, tzinfo=UTC)


def paid(*answers):
    return Script(*answers, usage=EACH)


async def tenants(host, *agents, **settings):
    runtime = await host.start(*agents or [Agent(model=paid())], **settings)
    return runtime.tenant("acme"), runtime.tenant("globex")


# Isolation


async def test_two_tenants_and_the_runtime_can_use_one_id(host):
    acme, globex = await tenants(host)
    for name, owner in [("acme", acme), ("globex", globex), ("nobody", host.runtime)]:
        await say(await owner.sessions.create("ticket"), name)
    await host.restart("ticket")
    session = await host.runtime.tenant("globex").sessions.get("ticket")
    info = await session.info()
    assert (session.id, info.id, info.tenant) == ("ticket", "ticket", "globex")
    assert await texts(session) == ["globex", "done"]
    assert {info.tenant for info in await host.runtime.sessions.list()} == {"acme", "globex", None}


async def test_no_call_of_sessions_finds_anything_of_another_tenant(host, tmp_path):
    @workflow
    async def asker(run: Run, text: str) -> None:
        await run.ask("secret?")

    gate = Gate(approval=True)
    acme, globex = await tenants(host, Agent(model=Script(gate.call), tools=[gate]), asker)
    for owner in (acme, host.runtime):
        await (await owner.sessions.create("closed")).close()
        await (await owner.sessions.shared("team")).remember("secret", 1)
    theirs = await acme.sessions.create("secret", title="secret", metadata={"a": 1})
    await until(await theirs.send("secret"), "approval.requested")
    await until(await (await acme.sessions.create(agent=asker)).send("go"), "question.asked")
    await (stuck := await acme.sessions.create()).schedule("secret", cron="0 0 1 1 *")
    while not (await stuck.status()).problem:
        await crash(stuck)
    mine, seen = globex.sessions, await theirs.info()
    names = ["secret", "closed", "acme$$:secret", "$$", seen.hash]

    async def finds_none(call):
        for name in names:
            with pytest.raises(SessionNotFound):
                await call(name)
        return True

    async def is_empty(found):
        return not await found

    async def is_new(made):
        return (await (await made).info()).tenant == "globex"

    async def knows_only_itself():
        return await mine.tenants() == ["globex"]

    async def shares_nothing():
        return not await (await mine.shared("team")).memories()

    (export := tmp_path / "export").write_text("".join([part async for part in theirs.export()]))
    checks = {
        "get": lambda: finds_none(mine.get),
        "find": lambda: finds_none(mine.find),
        "delete": lambda: finds_none(mine.delete),
        "restore": lambda: finds_none(
            lambda name: mine.restore(name if name != "closed" else None)
        ),
        "create": lambda: finds_none(lambda name: mine.create(parent=name)),
        "list": lambda: is_empty(mine.list(archived=None, metadata={"a": 1})),
        "last": lambda: is_empty(mine.last()),
        "search": lambda: is_empty(mine.search("secret")),
        "approvals": lambda: is_empty(mine.approvals()),
        "count_approvals": lambda: is_empty(mine.count_approvals(tenant="acme")),
        "problems": lambda: is_empty(mine.problems()),
        "timers": lambda: is_empty(mine.timers()),
        "questions": lambda: is_empty(mine.questions()),
        "shared": shares_nothing,
        "get_or_create": lambda: is_new(mine.get_or_create("secret")),
        "import_file": lambda: is_new(mine.import_file(export)),
        "import_text": lambda: is_new(mine.import_text(export.read_text())),
        "tenants": knows_only_itself,
    }
    public = {name for name, _ in inspect.getmembers(Sessions) if not name.startswith("_")}
    assert checks.keys() == public
    for name, check in checks.items():
        assert await check(), name
    assert not await mine.list(parent="acme$$:secret")
    assert await theirs.info() == seen == await (await acme.sessions.find(seen.hash[:6])).info()


async def test_children_forks_and_contexts_have_the_tenant_and_its_own_ids(host, tmp_path):
    contexts, hooked = [], []

    @tool(approval=True)
    async def note(context: Context) -> None:
        contexts.append(context)

    helper = Agent(name="helper", model=paid(ToolCall("note")), tools=[note])
    main = Agent(
        model=paid(ToolCall("helper", {"task": "go"})),
        tools=[helper],
        auto_title=True,
        small_model=paid(),
    )
    hook = Hook("session_start", lambda event, context: hooked.append(event))
    acme, _ = await tenants(host, main, hooks=[hook], workspace=tmp_path)
    session = await acme.sessions.create("s")
    turn = await session.send("go")
    await until(session, "approval.requested")
    shown = [await session.approvals(), await acme.sessions.approvals()]
    await session.approve(shown[0][0].call_id)
    shown += [event async for event in turn.events()]
    fork = await session.fork(id="fork")
    shown += [turn.session_id, await fork.info(), await acme.sessions.list(parent="s"), hooked]
    shown += [await session.record("own.event"), await session.close(), await session.restore()]
    shown += [[part async for part in session.export(form)] for form in ("jsonl", "markdown")]
    assert "$$:" not in repr(shown)
    [context] = contexts
    assert (context.tenant, context.workspace) == ("acme", tmp_path / "tenants" / "acme")
    assert (await (await acme.sessions.get(context.session_id)).info()).parent == "s"
    assert {event.tenant for event in hooked} == {"acme"}
    by_operator = await (await host.runtime.sessions.get("acme$$:s")).fork()
    assert (await by_operator.info()).tenant == "acme"


async def test_a_tenants_pages_follow_one_another(host):
    acme, globex = await tenants(host, clock=lambda: NOON)
    for name in "abcde":
        await asyncio.gather(acme.sessions.create(name), globex.sessions.create(name))
    first = await acme.sessions.list(limit=3)
    second = await acme.sessions.list(limit=3, cursor=first.cursor)
    assert [info.id for info in first + second] == [*"edcba"]


async def test_deleting_a_tenant_leaves_nothing_of_it(host, tmp_path):
    gate = Gate()
    acme, globex = await tenants(host, Agent(model=paid(gate)), workspace=tmp_path)
    (folder := tmp_path / "tenants" / "acme").mkdir(parents=True)
    await acme.set_quota(Quota(tokens=5))
    await (await acme.sessions.create()).send("hunter2")
    await gate.reached()
    await (await acme.sessions.shared("team")).remember("key", "hunter2")
    await (await acme.sessions.create(title="hunter2")).archive()
    await acme.sessions.create(incognito=True)
    await say(await globex.sessions.create("kept"))
    await acme.delete()
    await acme.delete()
    assert b"hunter2" not in stored_bytes(host.store) and not folder.exists()
    assert [info.tenant for info in await host.runtime.sessions.list(archived=None)] == ["globex"]
    assert (await acme.quota(), await acme.usage()) == (Quota(), Usage())
    assert await globex.usage() == EACH


@pytest.mark.parametrize("name", ["", "a$$:b", "../x", ".hidden", "x" * 65, None, "a\n"])
async def test_a_bad_tenant_name_is_refused(host, name):
    with pytest.raises(InvalidArgument):
        (await host.start()).tenant(name)


# The ledger


async def test_usage_counts_sub_agents_incognito_and_deleted_sessions_once(host):
    helper = Agent(name="helper", model=Script(name="test:small", usage=Usage(1, 1, 0.25)))
    acme, _ = await tenants(
        host, Agent(model=paid(ToolCall("helper", {"task": "go"})), tools=[helper])
    )
    await say(session := await acme.sessions.create("s"), "hunter2")
    assert await acme.usage() == (await session.info()).usage == Usage(201, 21, 1.25)
    await say(await acme.sessions.create(incognito=True))
    await acme.sessions.delete("s")
    await host.start(*host._last[0])
    by_model = await host.runtime.tenant("acme").usage_by_model()
    assert by_model == {"test:function": Usage(300, 30, 1.5), "test:small": Usage(1, 1, 0.25)}
    assert await host.runtime.tenant("globex").usage() == Usage()
    assert b"hunter2" not in stored_bytes(host.store)


async def test_usage_is_told_by_period_to_the_instant(host):
    now = [NOON]
    acme, _ = await tenants(host, clock=lambda: now[0])
    session = await acme.sessions.create()
    for hours in (0, 1, 24, 48):
        now[0] = NOON + timedelta(hours=hours)
        await say(session)

    async def turns(since, until):
        times = [None if h is None else NOON + timedelta(hours=h) for h in (since, until)]
        return (await acme.usage(*times)).completion_tokens // 10

    periods = [(None, None), (0, 1), (1, 48), (12, 36), (0.5, None), (5, 4)]
    assert [await turns(*period) for period in periods] == [4, 1, 2, 1, 3, 0]
    with pytest.raises(InvalidArgument, match="time zone"):
        await acme.usage(since=datetime(2030, 1, 1))


class CutOff(FunctionModel):
    def __init__(self):
        super().__init__(None)
        self.gate = Gate()

    async def generate(self, request, stream):
        stream.usage(EACH)
        await self.gate.run(None, None)


@pytest.mark.parametrize("how", ["cancel", "delete", "stop"])
async def test_a_request_that_is_cut_off_is_charged(host, how):
    acme, _ = await tenants(host, Agent(model=(model := CutOff())))
    await (session := await acme.sessions.create("s")).send("go")
    await model.gate.reached()
    if how != "stop":
        await (session.cancel() if how == "cancel" else acme.sessions.delete("s"))
    await host.start(Agent(model=model), resume=False)
    assert await host.runtime.tenant("acme").usage() == EACH


async def test_a_compaction_that_a_stop_cuts_off_is_charged(host):
    gate = Gate()

    class Summariser(Model):
        name = "test:summariser"

        async def generate(self, request, stream):
            stream.usage(EACH)
            await gate.run(None, None)

    acme, _ = await tenants(host, Agent(model=Summariser()))
    session = await acme.sessions.create()
    await session.add_message("user", "hello")
    compacting = asyncio.gather(session.compact(), return_exceptions=True)
    await gate.reached()
    await host.stop()
    await compacting
    acme, _ = await tenants(host)
    assert await acme.usage() == EACH


async def test_a_ledger_cannot_be_reached_as_a_session(host):
    acme, _ = await tenants(host)
    await say(await acme.sessions.create())
    for call in (acme.sessions.get, acme.sessions.delete):
        with pytest.raises(SessionNotFound):
            await call("$$")
    with pytest.raises(SessionNotFound):
        await acme.sessions.create(parent="$$")
    [charge] = await stored(host.runtime, "usage.charged", ids.ledger_id("acme"))
    assert (charge.model, charge.usage) == ("test:function", EACH)


# Quotas


@pytest.mark.parametrize("quota", [Quota(tokens=220), Quota(cost=1.0)])
async def test_a_send_past_the_quota_is_refused_across_a_restart_until_the_month_ends(host, quota):
    now = [NOON]
    acme, globex = await tenants(host, clock=lambda: now[0])
    await acme.set_quota(quota)
    session = await acme.sessions.create("s")
    await say(session)
    last = await session.send("go", key="last")
    await last.result(10)
    await say(await globex.sessions.create())
    session = await host.restart("acme$$:s")
    with pytest.raises(QuotaExceeded, match="2030-02-01") as refusal:
        await session.send("more")
    assert refusal.value.retry_after == 12 * 3600
    assert (await session.send("go", key="last")).id == last.id
    now[0] += timedelta(hours=12)
    assert (await say(session)).status == "completed"


async def test_a_turn_that_crosses_the_quota_ends_as_for_a_budget(host):
    gate = Gate().open()
    acme, _ = await tenants(host, Agent(model=paid(*[gate.call] * 4), tools=[gate]))
    await acme.set_quota(Quota(tokens=200))
    result = await say(await acme.sessions.create())
    assert (result.status, result.reason, result.usage) == ("failed", "budget", EACH + EACH)


async def test_a_cost_quota_refuses_a_model_without_a_price(host):
    agent = Agent(model=Script(usage=Usage(1, 1)))
    acme, _ = await tenants(host, agent)
    await acme.set_quota(Quota(cost=5))
    with pytest.raises(QuotaExceeded, match="test:function has no price"):
        await (await acme.sessions.create("s")).send("go")
    acme, _ = await tenants(host, agent, prices={"test:function": Price(1, 1)})
    assert (await say(await acme.sessions.get("s"))).status == "completed"


async def test_inputs_a_minute_have_no_slack(host):
    now = [NOON]
    acme, _ = await tenants(host, clock=lambda: now[0], max_active=1)
    await acme.set_quota(Quota(turns_per_minute=5))
    sessions = [await acme.sessions.create() for _ in range(12)]
    sent = await asyncio.gather(*(each.send("go") for each in sessions), return_exceptions=True)
    assert [each.retry_after for each in sent if isinstance(each, QuotaExceeded)] == [60] * 7
    now[0] += timedelta(seconds=60)
    await sessions[0].send("go")


async def test_turns_past_turns_at_once_wait_for_room_also_after_a_restart(host):
    gate = Gate(idempotent=True)
    model = FunctionModel(lambda messages: gate.call if messages[-1].text == "wait" else "done")
    acme, globex = await tenants(host, Agent(model=model, tools=[gate]), resume=False)
    await acme.set_quota(Quota(turns_at_once=1))
    await (await acme.sessions.create("a")).send("wait")
    await gate.reached()
    turn = await (await acme.sessions.create("b")).send("go")
    assert (await say(await globex.sessions.create())).text == "done"
    await (await host.restart("acme$$:a")).status()  # the first to wake gets the room
    await gate.reached()
    session = await host.runtime.sessions.get("acme$$:b")
    assert (await waiting(session, "quota")).name == "turns_at_once"
    gate.open()
    assert (await (await session.turn(turn.id)).result(10)).text == "done"


async def test_sub_agents_and_turns_that_wait_for_a_person_take_no_room(host):
    gate = Gate(approval=True)
    helper = Agent(name="helper", model=Script())
    agent = Agent(model=Script(gate.call, ToolCall("helper", {"task": "go"})), tools=[gate, helper])
    acme, _ = await tenants(host, agent)
    await acme.set_quota(Quota(turns_at_once=1))
    await until(await (await acme.sessions.create()).send("go"), "approval.requested")
    assert (await say(await acme.sessions.create())).status == "completed"


async def test_a_turn_whose_calls_stand_behind_an_approval_takes_no_room(host):
    @tool(order="path", approval=lambda call, context: call.arguments["text"] == "first")
    async def write(path: str, text: str) -> None: ...

    calls = [ToolCall("write", {"path": "a", "text": text}) for text in ("first", "second")]
    acme, _ = await tenants(host, Agent(model=Script(calls), tools=[write]))
    await acme.set_quota(Quota(turns_at_once=1))
    await until(await (await acme.sessions.create()).send("go"), "approval.requested")
    assert (await say(await acme.sessions.create())).status == "completed"


async def test_a_turn_whose_agent_is_gone_takes_no_room(host):
    chat, old = Agent(model=Script()), Agent(name="old", model=Script(gate := Gate()))
    acme, _ = await tenants(host, chat, old)
    await acme.set_quota(Quota(turns_at_once=1))
    await (await acme.sessions.create("a", agent="old")).send("go")
    await gate.reached()
    await host.stop()
    acme, _ = await tenants(host, chat)
    await (await acme.sessions.get("a")).rename("awake")
    assert (await say(await acme.sessions.create())).status == "completed"


@pytest.mark.parametrize(
    "limits",
    [
        {"tokens": -1},
        {"cost": float("nan")},
        {"per": "week"},
        {"turns_at_once": 0},
        {"tokens": "5"},
    ],
)
def test_a_bad_quota_is_refused(limits):
    with pytest.raises(InvalidArgument):
        Quota(**limits)


@pytest.mark.parametrize("first", ["create", "delete"])
async def test_a_session_made_while_its_tenant_is_deleted_is_erased_or_charged(
    host, monkeypatch, first
):
    """The delete finds no session, and the create finds the ledger, before either writes."""
    acme, _ = await tenants(host)
    await acme.set_quota(Quota())
    local, gates = host.runtime._local, {"create": Gate(), "delete": Gate()}
    ask, delete = local.ask, local.delete

    async def held(name, work):
        await gates[name].run(None, None)
        return await work()

    def held_ask(session_id, message, **options):
        work = partial(ask, session_id, message, **options)
        return held("create", work) if type(message) is Create else work()

    monkeypatch.setattr(local, "ask", held_ask)
    monkeypatch.setattr(local, "delete", lambda name: held("delete", partial(delete, name)))
    calls = {"create": acme.sessions.create("s"), "delete": acme.delete()}
    tasks = {name: asyncio.create_task(call) for name, call in calls.items()}
    for gate in gates.values():
        await gate.reached()
    for name in sorted(gates, key=lambda name: name != first):
        gates[name].open()
        await tasks[name]
    left = [await say(await acme.sessions.get(each.id)) for each in await acme.sessions.list()]
    assert (await acme.usage()).total_tokens == len(left) * EACH.total_tokens


async def test_a_turn_that_waits_for_room_does_not_keep_the_slot_of_the_one_before(host):
    model = Script(gate := Gate())
    model.capacity = Capacity(1)
    acme, globex = await tenants(host, Agent(model=model))
    await acme.set_quota(Quota(turns_at_once=1))
    await (await globex.sessions.create()).send("takes the slot")
    await gate.reached()
    a, b = [await acme.sessions.create() for _ in "ab"]
    first, *others = [await session.send("go") for session in (a, a, b)]
    await first.cancel()
    gate.open()
    assert [(await turn.result(10)).status for turn in others] == ["completed"] * 2

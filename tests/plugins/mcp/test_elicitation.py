"""Against the SDK's server, which asks in a reply from 2026, and by a request before that."""

import asyncio
from contextlib import asynccontextmanager
from typing import Annotated

import pytest
from mcp import types
from mcp.server.mcpserver import Context, Elicit, ElicitationResult, MCPServer, Resolve
from mcp.shared.exceptions import UrlElicitationRequiredError
from pydantic import BaseModel

from greenroom import InvalidArgument, QuestionNotFound
from tests.plugins.mcp.hosting import hosting, question_of, served, until

PAGE = "http://127.0.0.1/pay"
slow = pytest.mark.slow


class Seats(BaseModel):
    seats: int


def how_many(trip: str) -> Elicit[Seats]:
    return Elicit(f"How many seats to {trip}?", Seats)


class Agency:
    def __init__(self):
        self.bookings = []
        self.working = asyncio.Event()
        self.finish = asyncio.Event()
        self.asking = []
        self.server = server = MCPServer("agency", log_level="CRITICAL")

        @server.tool(annotations=types.ToolAnnotations(read_only_hint=True))
        def quote(trip: str, seats: Annotated[Seats, Resolve(how_many)]) -> int:
            return 10 * seats.seats

        @server.tool()
        def book(trip: str, reply: Annotated[ElicitationResult[Seats], Resolve(how_many)]) -> str:
            if reply.action != "accept":
                return reply.action
            self.bookings.append((trip, reply.data.seats))
            return f"{reply.data.seats} to {trip}"

        @server.tool()
        async def pay(context: Context, url: str = PAGE) -> str:
            self.asking.append(url)
            if context.protocol_version < "2026":
                return (await context.elicit_url("Pay here.", url, "one")).action
            return context.input_responses["page"].action if context.input_responses else page(url)

        @server.tool()
        def locked() -> str:
            self.bookings.append("locked")
            wanted = types.ElicitRequestURLParams(message="Link it.", url=PAGE, elicitation_id="a")
            raise UrlElicitationRequiredError([wanted])

        @server.tool()
        async def work() -> str:
            self.working.set()
            await self.finish.wait()
            return "worked"


def page(url):
    params = types.ElicitRequestURLParams(message="Pay here.", url=url)
    return types.InputRequiredResult(input_requests={"page": types.ElicitRequest(params=params)})


@asynccontextmanager
async def agency(kind, **options):
    """Over `sse`, as over stdio, a question does not say which call it belongs to."""
    shop = Agency()
    async with served(shop.server, kind) as entry, hosting({"s": entry}, **options) as host:
        yield shop, host


async def test_a_new_server_that_asks_in_the_old_way_works_with_the_legacy_handshake():
    server = MCPServer("agency", log_level="CRITICAL")

    @server.tool()
    async def book(context: Context) -> int:
        return (await context.elicit("How many?", Seats)).data.seats

    async with served(server) as entry, hosting({"s": entry | {"legacyHandshake": True}}) as host:
        session, turn, question = await host.asked("s__book")
        await session.answer(question.id, {"seats": 2})
        assert (await host.answer(session, turn)).text == "2"
        assert not host.plugin.warnings


@pytest.mark.parametrize("kind", ["http", pytest.param("old", marks=slow), "sse"])
async def test_a_form_is_a_question_that_is_checked_answered_or_declined(kind):
    async with agency(kind) as (shop, host):
        session, turn, question = await host.asked("s__book", trip="Oslo")
        assert await session.questions() == [question]
        assert question.prompt.startswith("The MCP server 's' asks: How many seats to Oslo?")
        for wrong in ({"seats": "two"}, {}, {"seats": 2, "more": 1}, "2"):
            with pytest.raises(InvalidArgument):
                await session.answer(question.id, wrong)
        await session.answer(question.id, {"seats": 2})
        assert (await host.answer(session, turn)).text == "2 to Oslo"

        session, turn, question = await host.asked("s__book", trip="Rome")
        await session.answer(question.id, None)
        assert (await host.answer(session, turn)).text == "decline"
        assert shop.bookings == [("Oslo", 2)]


@pytest.mark.parametrize("kind", ["http", pytest.param("old", marks=slow)])
async def test_a_page_to_visit_is_a_question_of_yes_or_no(kind):
    async with agency(kind) as (_, host):
        for answer, action in [(True, "accept"), (False, "decline")]:
            session, turn, question = await host.asked("s__pay")
            assert f"\nOpen {PAGE}\n" in question.prompt
            await session.answer(question.id, answer)
            assert (await host.answer(session, turn)).text == action
        assert (await host.call("s__pay", url="file:///a")).result.outcome == "error"


@slow
async def test_a_call_that_needs_a_visit_first_is_repeated_only_by_the_model():
    async with agency("old") as (shop, host):
        session, turn, question = await host.asked("s__locked")
        await session.answer(question.id, True)
        assert (await host.answer(session, turn)).text.endswith("Call it again.")
        assert shop.bookings == ["locked"]


@slow
@pytest.mark.parametrize("kind", ["http", "old", "sse"])
async def test_a_question_expires_by_its_own_timeout_and_not_by_the_calls(kind):
    async with agency(kind, timeout=1, question_timeout=1.5) as (_, host):
        session, turn, question = await host.asked("s__book", trip="Oslo")
        assert (await host.answer(session, turn)).text == "cancel"
        with pytest.raises(QuestionNotFound):
            await session.answer(question.id, {"seats": 1})


@pytest.mark.parametrize("kind", [pytest.param("http", marks=slow), "sse"])
async def test_cancelling_the_turn_withdraws_the_question(kind):
    async with agency(kind) as (shop, host):
        session, turn, _ = await host.asked("s__book", trip="Oslo")
        await session.cancel()
        assert (await host.answer(session, turn)).result.outcome == "unknown"
        ends = [e.data.outcome async for e in turn.events() if e.topic == "question.resolved"]
        assert (ends, await session.questions(), shop.bookings) == (["withdrawn"], [], [])


@slow
async def test_the_loss_of_the_server_withdraws_the_question():
    first_life = served(Agency().server, "sse")
    async with hosting({"s": await first_life.__aenter__()}) as host:
        session, turn, _ = await host.asked("s__book", trip="Oslo")
        await first_life.__aexit__(None, None, None)
        assert (await host.answer(session, turn)).result.outcome == "unknown"
        assert await session.questions() == []


@pytest.mark.parametrize("kind", ["http", pytest.param("sse", marks=slow)])
async def test_a_restart_ends_a_call_whose_question_is_open_and_does_not_repeat_it(kind, tmp_path):
    shop = Agency()
    async with served(shop.server, kind) as entry:
        async with hosting({"s": entry}, store=tmp_path / "store") as host:
            session, turn, _ = await host.asked("s__pay")
        async with hosting({"s": entry}, store=tmp_path / "store") as host:
            session = await host.runtime.sessions.get(session.id)
            turn = await session.turn(turn.id)
            assert (await host.answer(session, turn)).result.outcome == "unknown"
            assert (await session.questions(), shop.asking) == ([], [PAGE])


@slow
@pytest.mark.parametrize("kind", ["http", "sse"])
async def test_the_question_of_a_read_only_tool_outlives_a_restart(kind, tmp_path):
    async with served(Agency().server, kind) as entry:
        async with hosting({"s": entry}, store=tmp_path / "store") as host:
            session, turn, question = await host.asked("s__quote", trip="Oslo")
        async with hosting({"s": entry}, store=tmp_path / "store") as host:
            session = await host.runtime.sessions.get(session.id)
            await session.answer(question.id, {"seats": 2})
            assert (await host.answer(session, await session.turn(turn.id))).text == "20"


@pytest.mark.parametrize("kind", [pytest.param("http", marks=slow), "old"])
async def test_sessions_that_are_asked_at_once_each_get_their_own_question(kind):
    async with agency(kind) as (shop, host):
        asked = await asyncio.gather(*(host.asked("s__book", trip=str(n)) for n in range(5)))
        for number, (session, turn, question) in enumerate(asked):
            await session.answer(question.id, {"seats": number})
            await turn.result()
        assert shop.bookings == [(str(n), n) for n in range(5)]


async def test_a_question_that_names_no_call_waits_until_only_one_session_can_be_meant():
    async with agency("sse") as (shop, host):
        other = await host.begin("s__work")
        await shop.working.wait()
        session, turn = await host.begin("s__pay")
        await until(lambda: shop.asking)
        refused = await host.call("s__pay")  # two that wait could not be told apart
        assert refused.result.outcome == "error"
        assert await host.runtime.sessions.questions() == []

        shop.finish.set()

        await session.answer((await question_of(turn)).id, True)
        assert (await host.answer(session, turn)).text == "accept"
        assert (await host.answer(*other)).text == "worked"


async def test_a_question_that_may_be_a_cancelled_calls_goes_to_no_other_session():
    async with agency("sse") as (shop, host):
        other, _ = await host.begin("s__work")
        await shop.working.wait()
        await other.cancel()
        assert (await host.call("s__pay")).result.outcome == "error"


@slow
async def test_with_elicitation_off_a_server_is_not_told_that_it_may_ask():
    async with agency("http", elicitation=False) as (_, host):
        answer = await host.call("s__book", trip="Oslo")
        assert answer.result.outcome == "error" and "elicitation" in answer.text

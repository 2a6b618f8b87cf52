from msgspec import Struct

from greenroom import Agent, DurableActor, LoopActor, tool, tool_actor
from tests.scripting import say, stored_bytes


class Words(Struct):
    said: list[str] = []


class Notes(DurableActor):
    state: Words

    @tool
    async def note(self, word: str, /) -> list[str]:
        self.state.said.append(word)
        return (each for each in self.state.said)

    async def read(self):
        return self.tenant, self.key, self.state.said


@tool_actor(scope="tenant")
class TenantNotes(Notes):
    pass


@tool_actor(scope="session")
class SessionNotes(Notes):
    pass


@tool_actor(scope="tenant")
class Tally(LoopActor):
    total = 0

    @tool
    async def count(self) -> int:
        self.total += 1
        return self.total


async def note(host, tenant, session_id, word):
    session = await host.runtime.tenant(tenant).sessions.get_or_create(session_id)
    return (await say(session, f'!note {{"word": "{word}"}}')).text.removeprefix("note: ")


async def test_a_tenants_sessions_share_an_actor_that_is_deleted_with_the_tenant(host):
    agent = Agent(model="offline", tools=[TenantNotes])
    await host.start(agent)
    await note(host, "acme", "a", "hunter2")
    assert await note(host, "globex", "a", "other") == '["other"]'
    await host.start(agent)
    assert await note(host, "acme", "b", "again") == '["hunter2","again"]'
    await host.runtime.tenant("acme").delete()
    assert b"hunter2" not in stored_bytes(host.store)
    assert await note(host, "acme", "a", "new") == '["new"]'


async def test_sessions_of_one_id_in_two_tenants_have_two_actors(host):
    await host.start(Agent(model="offline", tools=[SessionNotes]))
    await note(host, "acme", "same", "one")
    assert await note(host, "globex", "same", "two") == '["two"]'


async def test_a_tenants_actor_without_stored_state_ends_with_the_tenant(host):
    runtime = await host.start(Agent(model="offline", tools=[Tally]))

    async def count(tenant):
        return (await say(await runtime.tenant(tenant).sessions.create(), "!count {}")).text[-1]

    assert [await count(name) for name in ("acme", "acme", "globex")] == ["1", "2", "1"]
    await runtime.tenant("acme").delete()
    assert [await count(name) for name in ("acme", "globex")] == ["1", "2"]


class Relay(DurableActor):
    state: Words

    async def pass_on(self, word):
        await self.actor(Notes, "north").note(word)


async def test_actors_by_key_and_those_that_they_call_stay_within_their_tenant(host):
    runtime = await host.start()
    acme, globex = runtime.tenant("acme"), runtime.tenant("globex")
    await acme.actor(Relay).pass_on("one")
    assert await acme.actor(Notes, "north").read() == ("acme", "north", ["one"])
    assert await globex.actor(Notes, "north").read() == ("globex", "north", [])
    assert await runtime.actor(Notes, "north").read() == (None, "north", [])
    assert [await each.delete_actor(Notes, "north") for each in (globex, acme)] == [False, True]

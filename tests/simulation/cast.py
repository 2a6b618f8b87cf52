"""The application that the simulation runs: a model, tools and hooks that say what they do."""

from msgspec import Struct

from greenroom import (
    Agent,
    Budget,
    Context,
    ContextOverflow,
    Deny,
    DurableActor,
    Hook,
    Model,
    ModelError,
    Rewrite,
    Todo,
    ToolCall,
    ToolOutput,
    Usage,
    tool,
    tool_actor,
)
from greenroom.actors import ModelReply, Text
from greenroom.actors.tools.runner import calling
from tests.simulation import flows
from tests.toy_framework import toy

SECRET = "hush"
"""In all the content of incognito sessions, and in no other."""
AGENT_TOKENS = 600


async def work(name, what, context):
    life = context.deps
    call = {"session": context.session_id, "call": context.call_id}
    life.record.note("ran", tool=name, what=what, **call)
    context.progress(what)
    await life.pause()
    if name == "plan":
        await context.session.update(todos=[Todo(what)])
        await context.session.remember("plan", what)
    fails = life.random.random() < 0.1
    life.record.note("returned", **call)
    if fails:
        raise ValueError(f"failed at {what}")
    return ToolOutput(f"did {what}", commands=[what])


@tool(concurrency=2)
async def pay(what: str, context: Context) -> ToolOutput:
    """Has a side effect."""
    return await work("pay", what, context)


@tool(approval=True)
async def refund(what: str, context: Context) -> ToolOutput:
    """Has a side effect, and needs approval."""
    return await work("refund", what, context)


@tool(idempotent=True, timeout=0.1)
async def look(what: str, context: Context) -> ToolOutput:
    """Is safe to repeat, and sometimes too slow."""
    return await work("look", what, context)


@tool
async def plan(what: str, context: Context) -> ToolOutput:
    """Changes its own session."""
    return await work("plan", what, context)


class Words(Struct):
    words: list[str] = []


@tool_actor(scope="session")
class Cart(DurableActor):
    state: Words

    @tool(timeout=0.1)
    async def keep(self, what: str, context: Context) -> ToolOutput:
        """Changes its session's actor, and is sometimes too slow."""
        self.state.words.append(what)
        return await work("keep", what, context)


class Ledger(DurableActor):
    state: Words

    async def enter(self, life, word):
        self.state.words.append(word)
        await life.pause()
        if life.random.random() < 0.1:
            raise ValueError(word)
        return self.state.words

    def read(self):
        return self.state.words


def is_paired(messages):
    """Whether each call has an id of its own, and is followed by exactly one result."""
    waiting, seen = set(), set()
    for message in messages:
        if message.role == "tool":
            if message.call_id not in waiting:
                return False
            waiting.remove(message.call_id)
            continue
        calls = [call.id for call in message.tool_calls]
        if waiting or len(seen | set(calls)) < len(seen) + len(calls):
            return False
        waiting = set(calls)
        seen |= waiting
    return not waiting


class Improviser(Model):
    """Calls tools at random, offered or not, and repeats a call whose outcome is unknown."""

    name = "sim:improviser"

    def __init__(self, life):
        self._life = life
        self.context_window = 400 if "compaction" in life.features else None

    async def generate(self, request, stream):
        life, random, messages = self._life, self._life.random, request.messages
        life.record.require(is_paired(messages), "a model gets a valid history", messages)
        word = await self._attempt(messages, stream)
        if random.random() < 0.1:
            stream.reset()
            word = await self._attempt(messages, stream)
        chance = random.random()
        if chance < 0.04:
            raise ModelError("the model is down")
        if chance < 0.08 and self.context_window:
            raise ContextOverflow("the prompt is too long")
        parts = [Text(word)]
        last = messages[-1].result
        if last and last.outcome == "unknown" and chance < 0.7:
            parts += [call for m in messages for call in m.tool_calls if call.id == last.call_id]
        elif request.tools and chance < (0.3 if last else 0.8):
            names = ["pay", *(spec.name for spec in request.tools)]
            for place in range(random.choice([1, 1, 2, 3])):
                name = random.choice(names)
                argument = "task" if name in ("helper", "junior") else "what"
                parts.append(ToolCall(name, {argument: f"{word}-{place}"}, id="same"))
        return ModelReply(parts)

    async def _attempt(self, messages, stream):
        life = self._life
        word = life.word(secret=any(SECRET in message.text for message in messages))
        usage = Usage(30 * len(messages), life.random.randint(1, 9))
        life.record.note("billed", word=word, tokens=usage.total_tokens)
        stream.usage(usage)
        stream.text(word)
        await life.pause()
        return word


def agents(life):
    on = life.features.__contains__
    tools = [pay, look]
    if not life.rolled_back:
        tools += [plan] * on("records") + [refund] * on("approvals") + [Cart] * on("actors")
    plain = [pay, look, *[refund] * on("approvals")]
    errands = [flows.errand(plain)] * on("durable tools")
    tools += [] if life.rolled_back else errands
    shared = {"model": Improviser(life), "approval_timeout": 0.5 if on("expiry") else None}
    junior = Agent(name="junior", tools=tools, **shared)
    helper = Agent(name="helper", tools=[*tools, junior], **shared)
    lead = Agent(
        tools=[*tools, *[helper] * (on("sub-agents") and not life.rolled_back)],
        auto_title=on("titles"),
        budget=Budget(tokens=AGENT_TOKENS) if on("budgets") else None,
        context_messages=5 if on("windows") else None,
        **shared,
    )
    below = [junior] * on("sub-agents")
    flow = flows.flows(plain + errands, below, shared["approval_timeout"], [Cart] * on("actors"))
    return [lead, flow, guest(life, shared["approval_timeout"])]


def guest(life, approval_timeout):
    """An agent of another framework."""
    names = ["pay", "look", *["refund"] * ("approvals" in life.features)]

    async def ask(turn, history, stream):
        word, chance = life.word(secret=turn.context.incognito), life.random.random()
        inputs = [message.text for message in turn._log.messages if message.role == "user"]
        is_whole = [text for text in history if text in inputs][-len(inputs) :] == inputs
        life.record.require(is_whole, "a framework's history has each input", history)
        life.record.note("billed", word=word, tokens=50)
        stream.usage(Usage(45, 5))
        stream.text(word)
        await life.pause()
        if chance < 0.05:
            raise OSError("the model is down")
        calls = [(life.random.choice(names), {"what": f"{word}-{n}"}) for n in range(3)]
        return word if chance < 0.5 else calls[: life.random.randint(1, 3)]

    def body(name):
        async def run(what):
            return (await work(name, what, calling.get().context)).text

        return run

    tools = {name: body(name) for name in names}
    return toy("guest", ask, tools, ["refund"], ["look"], approval_timeout=approval_timeout)


async def vet(call, context):
    await context.deps.pause()
    what = call.arguments.get("what", "")
    if what.endswith("-2"):
        return Deny("no third call")
    return Rewrite({"what": f"{what}-vetted"}) if what.endswith("-1") else None


async def observe(event, context):
    context.deps.record.note("hooked", event=event)
    await context.deps.pause()
    if context.deps.random.random() < 0.2:
        raise ValueError("a broken hook")


POINTS = ["session_start", "session_end", "session_restore", "before_turn", "after_turn"]
HOOKS = [Hook("before_tool", vet), *(Hook(point, observe) for point in [*POINTS, "after_tool"])]

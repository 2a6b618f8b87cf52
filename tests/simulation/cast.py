"""The application that the simulation runs: a model, tools and hooks that say what they do."""

import re
from contextlib import suppress
from itertools import takewhile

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
from greenroom.actors import ModelReply, Text, Tool, ToolSpec
from greenroom.actors.tools.runner import calling
from greenroom.bus.tenancy import qualified
from greenroom.plugins.loops import compaction
from greenroom.plugins.models.attachments import with_text_inlined
from tests.simulation import flows
from tests.simulation.guards import tainted
from tests.simulation.provider import Provider
from tests.toy_framework import toy

SECRET = "hush"
"""In all the content of incognito sessions, and in no other."""
TENANTS = ("acme", "zed")
"""Each is in all the input of its sessions, so that the model knows whom to bill."""
AGENT_TOKENS = 600


def stored_id(context):
    return qualified(context.tenant, context.session_id)


async def work(name, what, context, meanwhile=None):
    life = context.deps
    call = {"session": stored_id(context), "call": context.call_id}
    life.record.note("ran", tool=name, what=what, **call)
    context.progress(what)
    await (meanwhile or life.pause)()
    if name == "plan":
        await context.session.update(todos=[Todo(what)])
        await context.session.remember("plan", what)
    fails = life.random.random() < 0.1
    life.record.note("returned", **call)
    if fails:
        raise ValueError(tainted(life, f"failed at {what}"))
    return ToolOutput(tainted(life, f"did {what}"), commands=[what])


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


class Asking(Tool):
    """Asks a person while it runs, as the tool of an MCP server may."""

    asks = True

    def __init__(self, name, idempotent):
        schema = {"type": "object", "properties": {"what": {"type": "string"}}}
        super().__init__(ToolSpec(name, "Asks.", schema), idempotent=idempotent, timeout=None)

    async def run(self, arguments, context):
        async def ask():
            random = context.deps.random
            for _ in range(random.randint(1, 2)):
                with suppress(TimeoutError):
                    prompt, timeout = random.choice(["Why?", "How?"]), random.choice([0.05, 3])
                    await context.ask(prompt, {"type": "string"}, timeout)

        return await work(self.name, arguments["what"], context, ask)


ASKING = [Asking("confirm", idempotent=False), Asking("survey", idempotent=True)]


async def is_first(call, context):
    return "approvals" in context.deps.features and call.arguments["what"].endswith("-0")


@tool(order=lambda arguments, context: "one file", approval=is_first)
async def append(what: str, context: Context) -> ToolOutput:
    """Waits for the earlier calls of its reply."""
    return await work("append", what, context)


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


def _last_stored(messages):
    """Results reach a model in the order of their calls. An id begins with its event's number."""
    results = [*takewhile(lambda message: message.result, reversed(messages))] or [messages[-1]]
    return max(results, key=lambda message: int(re.match(r"m?(\d*)", message.id)[1] or 0))


class Improviser(Model):
    """Calls tools at random, offered or not, and repeats a call whose outcome is unknown."""

    name = "sim:improviser"

    def __init__(self, life, provider=None):
        self._life, self._provider = life, provider or life.provider
        self.context_window = 400 if "compaction" in life.features else None
        self.capacity = self._provider.capacity

    async def generate(self, request, stream):
        life, root = self._life, None
        if request.instructions.startswith("You are "):
            agent, root = request.instructions.removeprefix("You are ").split(" in ")
            life.record.note("asked", agent=agent, after=_last_stored(request.messages).id)
        with self._provider.serving(root):
            self._provider.refuse_if_away(request.messages)
            return await self._improvise(request, stream)

    async def _improvise(self, request, stream):
        life, random, messages = self._life, self._life.random, request.messages
        life.record.require(is_paired(messages), "a model gets a valid history", messages)
        is_answer = bool(request.tools)  # `on_output` does not see summaries
        word, text = await self._attempt(messages, stream, is_answer)
        if random.random() < 0.1:
            stream.reset()
            word, text = await self._attempt(messages, stream, is_answer)
        self._provider.refuse_if_away(messages)
        chance = random.random()
        if chance < 0.04:
            raise ModelError("the model is down")
        if chance < 0.08 and self.context_window:
            raise ContextOverflow("the prompt is too long")
        parts = [Text(text)]
        last = messages[-1].result
        if last and last.outcome == "unknown" and chance < 0.7:
            parts += [call for m in messages for call in m.tool_calls if call.id == last.call_id]
        elif request.tools and chance < (0.3 if last else 0.8):
            names = ["pay", *(spec.name for spec in request.tools)]
            name = None
            for place in range(random.choice([1, 1, 2, 3])):
                is_ordered = name in ("append", "transfer_to_second", "transfer_to_default")
                name = name if is_ordered and random.random() < 0.7 else random.choice(names)
                argument = "task" if name in ("helper", "junior") else "what"
                parts.append(ToolCall(name, {argument: f"{word}-{place}"}, id="same"))
        return ModelReply(parts)

    async def _attempt(self, messages, stream, is_answer):
        life, seen = self._life, " ".join(message.text for message in messages)
        tenant = next((each for each in TENANTS if each in seen), None)
        word = life.word(SECRET in seen, tenant)
        usage = Usage(30 * len(messages), life.random.randint(1, 9))
        life.record.note("billed", word=word, tokens=usage.total_tokens, tenant=tenant)
        if seen == compaction._HARMLESS:  # nothing in it shows whose it is
            life.record.note("probed", tokens=usage.total_tokens)
        stream.usage(usage)
        stream.text(text := tainted(life, word) if is_answer else word)
        await life.pause()
        return word, text


def agents(life):
    on = life.features.__contains__
    tools = [pay, look, *[append] * on("order")]
    if not life.rolled_back:
        tools += [plan] * on("records") + [refund] * on("approvals") + [Cart] * on("actors")
        tools += ASKING * on("asking tools")
    plain = [pay, look, *[refund] * on("approvals"), *ASKING * on("asking tools")]
    errands = [flows.errand(plain)] * on("durable tools")
    tools += [] if life.rolled_back else errands
    model = Improviser(life)
    if on("fallback"):
        life.provider.spare = Provider(life)
        model = [model, Improviser(life, life.provider.spare)]
    shared = {"model": model, "approval_timeout": 0.5 if on("expiry") else None}
    junior = Agent(name="junior", tools=tools, **shared)
    helper = Agent(name="helper", tools=[*tools, junior], **shared)

    def leader(name, handoffs, **settings):
        return Agent(
            name=name,
            instructions=lambda context: f"You are {name} in {stored_id(context)}",
            tools=[*tools, *[helper] * (on("sub-agents") and not life.rolled_back)],
            budget=Budget(tokens=AGENT_TOKENS) if on("budgets") else None,
            handoffs=handoffs * (on("handoffs") and not life.rolled_back),
            **shared | settings,
        )

    window = 5 if on("windows") else None
    second = leader("second", ["default"])
    lead = leader("default", [second], auto_title=on("titles"), context_messages=window)
    below = [junior] * on("sub-agents")
    flow = flows.flows(plain + errands, below, shared["approval_timeout"], [Cart] * on("actors"))
    return [lead, flow, guest(life, shared["approval_timeout"])]


def guest(life, approval_timeout):
    """An agent of another framework."""
    names = ["pay", "look", *["refund"] * ("approvals" in life.features)]

    async def ask(turn, history, stream):
        tenant = turn.context.tenant
        word, chance = life.word(turn.context.incognito, tenant), life.random.random()
        inputs = [with_text_inlined(m).text for m in turn._log.messages if m.role == "user"]
        is_whole = [text for text in history if text in inputs][-len(inputs) :] == inputs
        life.record.require(is_whole, "a framework's history has each input", history)
        life.record.note("billed", word=word, tokens=50, tenant=tenant)
        stream.usage(Usage(45, 5))
        stream.text(text := tainted(life, word, 0.1))
        await life.pause()
        if chance < 0.05:
            raise OSError("the model is down")
        calls = [(life.random.choice(names), {"what": f"{word}-{n}"}) for n in range(3)]
        return text if chance < 0.5 else calls[: life.random.randint(1, 3)]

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
    context.deps.record.note("hooked", session=stored_id(context), event=event)
    await context.deps.pause()
    if context.deps.random.random() < 0.2:
        raise ValueError("a broken hook")


POINTS = ["session_start", "session_end", "session_restore", "before_turn", "after_turn"]
HOOKS = [Hook("before_tool", vet), *(Hook(point, observe) for point in [*POINTS, "after_tool"])]

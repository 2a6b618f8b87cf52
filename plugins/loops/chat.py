"""The chat loop: each step asks the model, whose tool calls the session then runs."""

from contextlib import suppress

from msgspec.structs import replace

from greenroom.actors import (
    Agent,
    ClientTool,
    Compaction,
    ContextOverflow,
    Loop,
    Message,
    Model,
    ModelError,
    ModelReply,
    ModelRequest,
    Reply,
    Step,
    Tool,
    ToolCall,
)
from greenroom.actors.events import InputAccepted
from greenroom.bus import InvalidArgument

from . import compaction, fitting
from .outputs import with_output
from .questions import AskClient

_TITLE_LENGTH = 80


class ChatLoop(Loop):
    """The loop of every agent that names no other."""

    takes_client_tools = waits_for_model = True

    async def step(self, step: Step) -> Reply | Compaction:
        model, options = step.model(), step.options
        messages = fitting.fitted(step.messages, model.context_window)
        if compaction.is_near_limit(messages, model) and _can_compact(step):
            with suppress(ModelError):  # the request may still fit
                return await compaction.summarise(step, compaction.older_rounds(step.messages))
        request = ModelRequest(
            await step.instructions(),
            messages,
            step.tools(),
            options.choice_at(step.number),
            options.sampling or step.agent.sampling,
            step.output_schema,
        )
        reply = await _ask_until_it_fits(step, model, request)
        if isinstance(reply, Compaction):
            return reply
        if step.output_schema is None or ToolCall in map(type, reply.parts):
            return Reply(reply.parts, None, reply.truncated)
        return with_output(step, reply)

    async def compact(self, step: Step) -> Compaction | None:
        if all(message.is_summary for message in step.messages):
            return None
        return await compaction.summarise(step, step.messages)

    def check(self, agent: Agent, input: InputAccepted, busy: bool) -> None:
        if busy and input.when_busy == "steer" and input.options.client_tools:
            raise InvalidArgument("steering cannot add tools to a turn that is running")

    def client_tool(self, given: ClientTool) -> Tool:
        return AskClient(given)

    def title_agent(self, agent: Agent) -> Agent:
        return Agent(
            model=agent.small_model or agent.model,
            instructions="Write a title of at most eight words for the conversation that begins "
            "with the user's message. Answer with the title alone.",
            max_steps=1,
            loop=_TitleLoop(),
        )


class _TitleLoop(ChatLoop):
    async def step(self, step: Step) -> Reply | Compaction:
        if isinstance(reply := await super().step(step), Compaction):
            return reply
        text = Message("assistant", tuple(reply.parts)).text.strip()
        first_line = "".join(text.splitlines()[:1])
        return Reply(reply.parts, first_line.strip("\"'#* ")[:_TITLE_LENGTH])


async def _ask_until_it_fits(
    step: Step, model: Model, request: ModelRequest
) -> ModelReply | Compaction:
    """After an overflow, compact. Where that cannot help, cut what is longest and ask again."""
    while True:
        try:
            return await step.generate(model, request)
        except ContextOverflow:
            shorter = fitting.halved(request.messages)
            if _can_compact(step) and not (shorter and compaction.ends_heavily(request.messages)):
                return await compaction.summarise(step, compaction.older_rounds(step.messages))
            if shorter is None:
                raise
            request = replace(request, messages=shorter)


def _can_compact(step: Step) -> bool:
    return step.agent.auto_compact and compaction.has_older_rounds(step.messages)

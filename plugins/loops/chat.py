"""The chat loop: each step asks the model, whose tool calls the session then runs."""

from contextlib import suppress

import msgspec

from greenroom.actors import (
    Agent,
    ClientTool,
    Compaction,
    ContextOverflow,
    Loop,
    Message,
    ModelError,
    ModelReply,
    ModelRequest,
    Reply,
    Step,
    Tool,
    ToolCall,
    TurnFailed,
    codec_for,
)
from greenroom.actors.events import InputAccepted
from greenroom.bus import InvalidArgument

from . import compaction
from .questions import AskClient

_CORRECTION = "Your answer does not fit the required schema: "
_TITLE_LENGTH = 80


class ChatLoop(Loop):
    """The loop of every agent that names no other."""

    takes_client_tools = waits_for_model = True

    async def step(self, step: Step) -> Reply | Compaction:
        model, messages, options = step.model(), step.messages, step.options
        if compaction.is_near_limit(messages, model) and _can_compact(step):
            with suppress(ModelError):  # the request may still fit
                return await compaction.summarise(step, compaction.older_rounds(messages))
        request = ModelRequest(
            await step.instructions(),
            messages,
            step.tools(),
            options.choice_at(step.number),
            options.sampling or step.agent.sampling,
            step.output_schema,
        )
        try:
            reply = await step.generate(model, request)
        except ContextOverflow:
            if not _can_compact(step):
                raise
            return await compaction.summarise(step, compaction.older_rounds(messages))
        if step.output_schema is None or ToolCall in map(type, reply.parts):
            return Reply(reply.parts, None, reply.truncated)
        return _with_output(step, reply)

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
        first_line = "".join(_text_of(reply).splitlines()[:1])
        return Reply(reply.parts, first_line.strip("\"'#* ")[:_TITLE_LENGTH])


def _can_compact(step: Step) -> bool:
    return step.agent.auto_compact and compaction.has_older_rounds(step.messages)


def _text_of(reply: ModelReply | Reply) -> str:
    return Message("assistant", tuple(reply.parts)).text.strip()


def _with_output(step: Step, reply: ModelReply) -> Reply:
    """Check a final answer against the agent's `output` type. The model gets three tries."""
    text = _text_of(reply).removeprefix("```json").removeprefix("```").removesuffix("```")
    data = text.encode(errors="replace")
    try:
        codec_for(step.agent.output).load(output := msgspec.json.decode(data))
        return Reply(reply.parts, output)
    except (msgspec.DecodeError, InvalidArgument, RecursionError) as error:
        if sum(message.text.startswith(_CORRECTION) for message in step.messages[-4:]) >= 2:
            why = f"the answer does not fit its type: {error}"
            raise TurnFailed(why, "invalid_output") from None
        correction = f"{_CORRECTION}{error}. Answer again, with the JSON alone."
        return Reply(reply.parts, correction=correction)

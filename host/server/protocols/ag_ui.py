"""AG-UI's route. A thread is a session, and a run is a turn up to its end or its next interrupt."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any, Literal

from litestar.handlers import HTTPRouteHandler
from litestar.types import ASGIApp
from msgspec import Struct

from greenroom.bus import InvalidArgument
from greenroom.client import wire

from ..streaming import Chunks
from .ag_ui_events import EventWriter, InterruptId
from .conversation import Conversation
from .files import File, file_from_base64, file_from_url
from .gateway import AnyRequest, Gateway, OfferedTool, client_tools, frame, part_of_body, path_field
from .updates import Update


class _Source(Struct, rename="camel"):
    type: str
    value: str
    mime_type: str = ""


class _Part(Struct):
    type: str
    text: str = ""
    source: _Source | None = None
    metadata: Any = None

    @property
    def filename(self) -> str | None:
        name = self.metadata.get("filename") if isinstance(self.metadata, dict) else None
        return name if isinstance(name, str) else None


class _Function(Struct):
    name: str


class _Call(Struct):
    id: str
    function: _Function


class _Message(Struct, rename="camel"):
    id: str
    role: str
    content: str | list[_Part] | dict[str, Any] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    error: str | None = None


class _Resume(Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class _Verdict(Struct, forbid_unknown_fields=True):
    approved: bool
    reason: str = ""


class _Run(Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: list[dict[str, Any]]
    resume: list[_Resume] | None = None
    tools: list[OfferedTool] | None = None
    context: Any = None
    state: Any = None


def routes(gateway: Gateway) -> list[HTTPRouteHandler]:
    return [gateway.route("POST /v1/ag-ui/{agent}", partial(_run, gateway), _error)]


async def _run(gateway: Gateway, request: AnyRequest) -> ASGIApp:
    run, agent = await gateway.body(request, _Run), path_field(request, "agent")
    _refuse_unsupported(run)
    tools = client_tools(run.tools or (), await gateway.agent(agent))
    messages = part_of_body(run.messages, list[_Message], "`messages`")
    place = max((n for n, each in enumerate(messages) if each.role == "user"), default=-1)
    since = messages[place + 1 :]
    sends = place >= 0 and not (run.resume and since)
    if not (sends or run.resume):
        raise InvalidArgument("a run needs a user's message, or `resume`")
    text, files = _input(messages[place]) if sends else ("", [])

    conversation = await gateway.open(request.scope, agent, run.thread_id, create=not run.resume)
    turn_id, after = await _resume(conversation, run.resume) if run.resume else ("", 0)
    offered = {tool.name for tool in run.tools or ()}
    theirs = {c.id for m in since for c in m.tool_calls or () if c.function.name in offered}
    await _give_results(conversation, [each for each in since if each.tool_call_id in theirs])
    if sends:
        sent = await conversation.send_message(messages[place].id, text, files, tools)
        turn_id, after = sent, after if sent == turn_id else 0

    writer = EventWriter(run.thread_id, run.run_id, turn_id, run.messages, offered, theirs)
    replayed = since[0].id if since and not run.resume else None
    return gateway.stream(_frames(await conversation.follow(turn_id, after), writer, replayed))


def _refuse_unsupported(run: _Run) -> None:
    for name, given in (("context", run.context), ("state", run.state)):
        if given:
            raise InvalidArgument(f"an agent takes no `{name}` from a client; put it in a message")


def _input(message: _Message) -> tuple[str, list[File]]:
    if isinstance(message.content, str):
        return message.content, []
    if not isinstance(message.content, list):
        raise InvalidArgument(f"the content of {message.id!r:.80} must be text or a list of parts")
    text = "\n".join(part.text for part in message.content if part.type == "text")
    return text, [_file(part) for part in message.content if part.type != "text"]


def _file(part: _Part) -> File:
    if part.type not in ("image", "document") or part.source is None:
        raise InvalidArgument(
            f"a message holds text, images and documents, not this {part.type!r:.80} part"
        )
    if part.source.type == "data":
        return file_from_base64(part.source.value, part.source.mime_type, part.filename)
    return file_from_url(part.source.value, part.filename)


async def _resume(conversation: Conversation, entries: list[_Resume]) -> tuple[str, int]:
    """Answer those interrupts that are still open. Returns their turn, and where it paused."""
    ids = [InterruptId.parse(entry.interrupt_id) for entry in entries]
    turn_id = ids[0].turn_id
    if any(id.turn_id != turn_id for id in ids):
        raise InvalidArgument("`resume` names interrupts of more than one turn")
    await conversation.session.turn(turn_id)
    answers = {id.request: entry for id, entry in zip(ids, entries, strict=True)}
    approvals, questions = await conversation.requests()
    verdicts = {a.call_id: _verdict(answers[a.call_id]) for a in approvals if a.call_id in answers}
    for call_id, verdict in verdicts.items():
        await conversation.approve(call_id, verdict.approved, verdict.reason)
    for question in (each for each in questions if each.id in answers):
        if answers[question.id].status == "cancelled":
            await conversation.cancel(turn_id)
        else:
            await conversation.answer(question.id, answers[question.id].payload)
    return turn_id, max(id.after for id in ids)


def _verdict(entry: _Resume) -> _Verdict:
    if entry.status == "cancelled":
        return _Verdict(False, "the request for approval was cancelled")
    return part_of_body(entry.payload, _Verdict, "an approval's payload")


async def _give_results(conversation: Conversation, results: list[_Message]) -> None:
    """The result of a client-side tool answers the question that its call has open, if any."""
    if results:
        _, questions = await conversation.requests()
        asking = {each.step.run: each.id for each in questions if each.step and each.role == "chat"}
        for result in results:
            if question_id := asking.get(result.tool_call_id or ""):
                text, files = (f"Error: {result.error}", []) if result.error else _input(result)
                if files:
                    raise InvalidArgument("the result of a client-side tool must be text")
                await conversation.answer(question_id, text)


async def _frames(
    updates: AsyncGenerator[Update, None], writer: EventWriter, replayed: str | None
) -> Chunks:
    yield b"".join(map(frame, writer.start(replayed)))
    async with aclosing(updates):
        async for update in updates:
            yield b"".join(map(frame, writer.events(update)))


def _error(failure: wire.Failure, status: int) -> object:
    return {"type": "RUN_ERROR", "message": failure.message, "code": failure.error}

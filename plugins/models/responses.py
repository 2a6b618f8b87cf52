"""Requests for OpenAI's Responses API. The server stores nothing: each has the whole history."""

from collections.abc import Iterator, Sequence
from functools import partial

from greenroom.actors import (
    Document,
    Image,
    Message,
    ModelError,
    ModelReply,
    ModelRequest,
    ModelStream,
    Part,
    ProviderBlock,
    Reasoning,
    Text,
    ToolCall,
)

from . import history, openai
from .attachments import files_of
from .body import Body
from .calls import write_json
from .failures import Failure
from .remote import Json, Quirk, RemoteModel, effort, without_none
from .responses_reader import GAP, ResponsesReader
from .stopping import ask_until_stop

NO_INCLUDE = Quirk(r"encrypted content is not supported|\binclude\b")
NO_SUMMARY = Quirk(r"reasoning.summar|(?<!type )['\"`]reasoning['\"`]")
ALWAYS_REASONS = Quirk(r"['\"`]none['\"`]|effort")
NO_EFFORT = Quirk(r"(?<!type )['\"`](low|reasoning)['\"`]|effort")
TEXT_RESULTS = Quirk(r"\boutput\b.*(string|text)")
NO_FORMAT = Quirk(r"text\.format|response_format|json_schema", permanent=False)


class ResponsesModel(RemoteModel):
    path = "/responses"
    takes_pdfs = True
    quirks = (NO_INCLUDE, NO_SUMMARY, ALWAYS_REASONS, NO_EFFORT, TEXT_RESULTS, NO_FORMAT)

    async def generate(self, request: ModelRequest, stream: ModelStream) -> ModelReply:
        if request.sampling.seed is not None:
            raise ModelError(f"{self.name}: the Responses API has no seed; leave it unset")
        return await ask_until_stop(super().generate, request, stream)

    def reader(self, stream: ModelStream) -> ResponsesReader:
        return ResponsesReader(stream, self._endpoint.settings.max_reply_bytes)

    def body(self, request: ModelRequest, quirks: frozenset[Quirk]) -> Json:
        sampling = request.sampling
        body = without_none(
            model=self._model,
            instructions=history.schema_in_prompt(request).instructions or None,
            input=self._input(request.messages, TEXT_RESULTS in quirks),
            stream=True,
            store=False,
            include=None if NO_INCLUDE in quirks else ["reasoning.encrypted_content"],
            reasoning=_reasoning(sampling.thinking, quirks) or None,
            max_output_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
        )
        if request.tools:
            # Unless `strict` is false, the server makes every optional argument a required one.
            flat = {"type": "function", "strict": False}
            body["tools"] = [flat | openai.function(tool)["function"] for tool in request.tools]
            if (choice := request.tool_choice) in ("none", "required"):
                body["tool_choice"] = choice
            elif choice != "auto":
                body["tool_choice"] = {"type": "function", "name": choice}
        if NO_FORMAT not in quirks and (spec := openai.format_of(request, self._endpoint.hosted)):
            body["text"] = {"format": {"type": "json_schema", **spec}}
        return body

    def _input(self, messages: Sequence[Message], text_results: bool) -> list[object]:
        wire = partial(_wire, text_results=text_results)
        return self._endpoint.histories.encode(messages, wire, self.name, (self.path, text_results))

    def _workaround(
        self, failure: Failure, request: ModelRequest, quirks: frozenset[Quirk], refused: Body
    ) -> tuple[frozenset[Quirk], Body] | None:
        if failure.status == 404 and "not persisted" in str(failure):
            failure.status = 400  # what it has not found is an item of the history
        return super()._workaround(failure, request, quirks, refused)


def _reasoning(thinking: int | None, quirks: frozenset[Quirk]) -> Json:
    if thinking == 0:
        least = "low" if ALWAYS_REASONS in quirks else "none"
        return {} if NO_EFFORT in quirks else {"effort": least}
    return without_none(
        effort=effort(thinking) if thinking else None,
        summary=None if NO_SUMMARY in quirks else "auto",
    )


def _wire(messages: Sequence[Message], text_results: bool) -> list[Json]:
    items: list[Json] = []
    for message in history.files_after_results(messages) if text_results else messages:
        if message.role == "assistant":
            items += _output(_without_last_thoughts(message.parts))
        elif result := message.result:
            output = message.text if text_results else _content(message)
            call_id = history.call_id(result.call_id)
            items.append({"type": "function_call_output", "call_id": call_id, "output": output})
        else:
            content = _content(message) if message.role == "user" else message.text
            items.append({"type": "message", "role": message.role, "content": content})
    return items


def _content(message: Message) -> str | list[Json]:
    if not files_of(message):
        return message.text
    content: list[Json] = []
    for part in message.parts:
        if isinstance(part, Image):
            url = openai.data_url(part)
            content.append({"type": "input_image", "image_url": url, "detail": "auto"})
        elif isinstance(part, Document):
            content.append({"type": "input_file", **openai.pdf(part)})
        elif not isinstance(part, (ToolCall, ProviderBlock, Reasoning)) and part.text.strip():
            content.append({"type": "input_text", "text": part.text})
    return content


def _without_last_thoughts(parts: Sequence[Part]) -> Sequence[Part]:
    """The server refuses reasoning that nothing follows."""
    end = len(parts)
    while end and isinstance(parts[end - 1], Reasoning):
        end -= 1
    return parts[:end]


def _is_intact(parts: Sequence[Part]) -> bool:
    """Whether a reply has items that are bound to each other, and no hook has taken any away.

    The server refuses reasoning without the item after it, and that item's id without reasoning.
    """
    is_bound = awaits_text = False
    for part in parts:
        if awaits_text != isinstance(part, Text):
            return False
        match part:
            case ProviderBlock({"type": "message", "id": _}):
                awaits_text = True
            case Text() | ToolCall(provider_data={"id": _}):
                awaits_text = False
            case Reasoning(_, {"item": _}) | ProviderBlock({"id": _}):
                is_bound = True
            case _:
                return False
    return is_bound and not awaits_text


def _output(parts: Sequence[Part]) -> Iterator[Json]:
    """A reply as items. Only an intact one has ids, reasoning and the server's own tool calls."""
    is_intact, has_spoken = _is_intact(parts), False
    label: Json = {}
    for part in parts:
        match part:
            case ProviderBlock({"type": "message"}):
                label = part.data
            case Text(text) if text or is_intact:
                yield _said(text.removeprefix(GAP) if has_spoken else text, label, is_intact)
                has_spoken, label = has_spoken or bool(text), {}
            case ToolCall(name, arguments, own_id):
                yield without_none(
                    type="function_call",
                    id=part.provider_data["id"] if is_intact else None,
                    call_id=history.call_id(own_id),
                    name=history.tool_name(name),
                    arguments=write_json(arguments).decode(),
                )
            case Reasoning(_, {"item": item}) | ProviderBlock(item) if is_intact:
                yield item


def _said(text: str, label: Json, with_id: bool) -> Json:
    item = without_none(type="message", role="assistant", content=text, phase=label.get("phase"))
    if with_id:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        item |= {"id": label["id"], "status": "completed", "content": content}
    return item

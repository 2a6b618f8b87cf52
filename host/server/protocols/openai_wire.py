"""OpenAI's chat completions on the wire: what a request may hold, and the parts of a reply."""

from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import quote, unquote

import msgspec
from msgspec import Meta, Raw, Struct

from greenroom.actors import Sampling, TurnOptions, Usage
from greenroom.bus import InvalidArgument
from greenroom.client.runtime_calls import AgentInfo

from .files import File, file_from_url
from .gateway import OfferedTool, client_tools

_OWN_TOOLS = "the agent has its own tools, and chooses among them"
_OWN_SETTING = "that is a setting of the agent"
_NOT_HONOURED: dict[str, tuple[tuple[bytes, ...], str]] = {
    # A field, the values of it that ask for nothing, and why another is refused.
    "n": ((b"1",), "a turn has one answer"),
    "functions": ((b"[]",), "use `tools`"),
    "tool_choice": ((b'"auto"', b'"none"'), _OWN_TOOLS),
    "function_call": ((b'"auto"', b'"none"'), _OWN_TOOLS),
    "web_search_options": ((), _OWN_TOOLS),
    "response_format": ((b'{"type":"text"}',), "give the agent an `output` type"),
    "modalities": ((b'["text"]',), "an answer is text"),
    "audio": ((), "an answer is text"),
    "logprobs": ((b"false",), "they are not kept"),
    "top_logprobs": ((b"0",), "they are not kept"),
    "logit_bias": ((b"{}",), _OWN_SETTING),
    "frequency_penalty": ((b"0", b"0.0"), _OWN_SETTING),
    "presence_penalty": ((b"0", b"0.0"), _OWN_SETTING),
    "reasoning_effort": ((), _OWN_SETTING),
    "verbosity": ((), _OWN_SETTING),
}
_NULL = Raw(b"null")


class TextPart(Struct, tag="text", gc=False):
    text: str


class RefusalPart(Struct, tag="refusal", gc=False):
    refusal: str


class ImageUrl(Struct, gc=False):
    url: str


class ImagePart(Struct, tag="image_url", gc=False):
    image_url: ImageUrl


class FileData(Struct, gc=False, omit_defaults=True):
    file_data: str = ""
    """A `data:` URL. A `file_id` names a file at OpenAI, which this server cannot read."""
    filename: str | None = None


class FilePart(Struct, tag="file", gc=False):
    file: FileData


class ChatMessage(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[TextPart | RefusalPart | ImagePart | FilePart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Raw = _NULL
    function_call: Raw = _NULL

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content if isinstance(part, TextPart))
        return self.content or ""

    def files(self) -> list[File]:
        return [
            file_from_url(part.image_url.url)
            if isinstance(part, ImagePart)
            else file_from_url(part.file.file_data, part.file.filename)
            for part in (self.content if isinstance(self.content, list) else ())
            if isinstance(part, (ImagePart, FilePart))
        ]


class FunctionTool(Struct):
    function: OfferedTool


class CallId(NamedTuple):
    """The id of a call of a client-side tool. Its result comes back with nothing else to go by."""

    after: int
    turn_id: str
    call_id: str
    session_id: str

    def __str__(self) -> str:
        return ":".join(quote(str(each), safe="") for each in self)

    @classmethod
    def parse(cls, text: str | None) -> Self:
        try:
            after, turn_id, call_id, session_id = map(unquote, (text or "").split(":"))
            return cls(int(after), turn_id, call_id, session_id)
        except ValueError:
            raise InvalidArgument(f"this server made no tool call {text!r:.80}") from None


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChatRequest(Struct):
    """Fields that do not bear on the answer, such as `user` and `store`, are passed over."""

    model: str
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: str | Annotated[list[str], Meta(max_length=4)] | None = None
    seed: int | None = None
    tools: list[FunctionTool] | None = None
    n: Raw = _NULL
    functions: Raw = _NULL
    tool_choice: Raw = _NULL
    function_call: Raw = _NULL
    web_search_options: Raw = _NULL
    response_format: Raw = _NULL
    modalities: Raw = _NULL
    audio: Raw = _NULL
    logprobs: Raw = _NULL
    top_logprobs: Raw = _NULL
    logit_bias: Raw = _NULL
    frequency_penalty: Raw = _NULL
    presence_penalty: Raw = _NULL
    reasoning_effort: Raw = _NULL
    verbosity: Raw = _NULL

    @property
    def tool_names(self) -> set[str]:
        return {tool.function.name for tool in self.tools or ()}

    def check(self) -> None:
        """Refuse what would not be honoured, with `InvalidArgument`."""
        for name, (harmless, why) in _NOT_HONOURED.items():
            given = msgspec.json.format(getattr(self, name), indent=-1)
            if given not in (b"null", *harmless):
                raise InvalidArgument(f"`{name}` is not supported: {why}; leave it out")
        if (role := self.messages[-1].role) not in ("user", "tool"):
            raise InvalidArgument(f"the last message has the role 'user' or 'tool', not {role!r}")

    def options(self, agent: AgentInfo) -> TurnOptions | None:
        sampling = Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            seed=self.seed,
        )
        without_tools = b'"none"' in (bytes(self.tool_choice), bytes(self.function_call))
        options = TurnOptions(
            sampling=None if sampling == Sampling() else sampling,
            tool_choice="none" if without_tools else "auto",
            client_tools=client_tools((tool.function for tool in self.tools or ()), agent),
        )
        return None if options == TurnOptions() else options


def usage(spent: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": spent.prompt_tokens,
        "completion_tokens": spent.completion_tokens,
        "total_tokens": spent.total_tokens,
        "prompt_tokens_details": {"cached_tokens": spent.cache_read_tokens},
    }


def error(message: str, code: str, status: int) -> dict[str, Any]:
    kinds = {403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}

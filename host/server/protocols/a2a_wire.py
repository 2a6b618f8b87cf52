"""A2A 1.0 on the wire, in its JSON-RPC binding: requests, error codes, and the agent's card."""

import re
from importlib.metadata import version
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from greenroom.bus import InvalidArgument
from greenroom.client.runtime_calls import AgentInfo

from .files import File, file_from_base64, file_from_url

T = TypeVar("T")
Json = dict[str, Any]
Id = Annotated[str, Meta(min_length=1)]

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
TASK_NOT_FOUND = -32001
TASK_NOT_CANCELABLE = -32002
NO_PUSH_NOTIFICATIONS = -32003
UNSUPPORTED_OPERATION = -32004
CONTENT_TYPE_NOT_SUPPORTED = -32005
VERSION_NOT_SUPPORTED = -32009

OUTPUT_MODES = ("text/plain", "application/json")

_WHOLE = re.compile(r"(-?[0-9]{1,15})\.0")  # a longer one may have been rounded


class RpcError(Exception):
    """A refusal for which the protocol has a code."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Call(Struct):
    jsonrpc: Literal["2.0"]
    id: str | int
    method: str
    params: Raw = Raw(b"{}")


def _normalized(data: Raw) -> Raw:
    """Sort the keys, and write 3.0 as 3. Other numbers keep their digits.

    The SDKs hold data as a protobuf `Value`. That has no integers, and the order of its keys
    differs from one process to the next, which would make a resent message another one.
    """

    def number(text: str) -> int | Raw:
        return int(whole[1]) if (whole := _WHOLE.fullmatch(text)) else Raw(text)

    value = msgspec.json.Decoder(float_hook=number).decode(data)
    return Raw(msgspec.json.encode(value, order="sorted"))


class Part(Struct, rename="camel"):
    text: str | None = None
    raw: str | None = None
    url: str | None = None
    data: Raw = Raw()
    media_type: str = ""
    filename: str = ""

    def __post_init__(self) -> None:
        if (
            sum(each is not None for each in (self.text, self.raw, self.url, self.data or None))
            != 1
        ):
            raise ValueError("a part has one of `text`, `raw`, `url` and `data`")
        if self.data:
            self.data = _normalized(self.data)


class Message(Struct, rename="camel"):
    message_id: Id
    role: Literal["ROLE_USER"]
    parts: Annotated[list[Part], Meta(min_length=1)]
    context_id: str = ""
    task_id: str = ""
    reference_task_ids: list[str] = []

    @property
    def text(self) -> str:
        """A data part is given to the agent as its JSON."""
        return "\n".join(filter(None, (p.text or bytes(p.data).decode() for p in self.parts)))

    def files(self) -> list[File]:
        try:
            return [
                file_from_base64(part.raw, part.media_type, part.filename)
                if part.raw is not None
                else file_from_url(part.url or "", part.filename)
                for part in self.parts
                if part.raw is not None or part.url is not None
            ]
        except InvalidArgument as error:
            raise RpcError(CONTENT_TYPE_NOT_SUPPORTED, str(error)) from None


class Configuration(Struct, rename="camel"):
    accepted_output_modes: list[str] = []
    task_push_notification_config: Raw = Raw(b"null")
    return_immediately: bool = False

    def check(self) -> None:
        if bytes(self.task_push_notification_config) != b"null":
            raise RpcError(NO_PUSH_NOTIFICATIONS, "there are no push notifications; subscribe")
        modes = self.accepted_output_modes
        if modes and not {*modes} & {*OUTPUT_MODES, "text", "text/*", "*/*"}:
            raise RpcError(
                CONTENT_TYPE_NOT_SUPPORTED, "an answer is text/plain or application/json"
            )


class SendParams(Struct):
    message: Message
    configuration: Configuration = msgspec.field(default_factory=Configuration)
    tenant: str = ""


class TaskParams(Struct):
    id: Id
    tenant: str = ""


class Reply(Struct, forbid_unknown_fields=True):
    """The data part that answers an approval or a question."""

    approval: str = ""
    approved: bool | None = None
    reason: str = ""
    question: str = ""
    value: Raw = Raw()

    def __post_init__(self) -> None:
        verdict = (bool(self.approval), self.approved is not None)
        answer = (bool(self.question), bool(self.value))
        if not ((all(verdict) and not any(answer)) or (all(answer) and not any(verdict))):
            raise ValueError("a reply has `approval` and `approved`, or `question` and `value`")


def decode(data: Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise RpcError(INVALID_PARAMS, f"the params are not valid: {error!s:.300}") from None


def result(id: str | int, value: Json) -> Json:
    return {"jsonrpc": "2.0", "id": id, "result": value}


def error(id: str | int | None, code: int, message: str) -> Json:
    return {"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}}


def card(agent: AgentInfo, url: str) -> Json:
    about = {"name": agent.name, "description": agent.description or f"The agent {agent.name}."}
    return about | {
        "version": version("greenroom"),
        "supportedInterfaces": [
            {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        ],
        "capabilities": {"streaming": True, "pushNotifications": False},
        "securitySchemes": {"bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}},
        "securityRequirements": [{"schemes": {"bearer": {"list": []}}}],
        "defaultInputModes": ["text/plain", "application/json", "image/*", "application/pdf"],
        "defaultOutputModes": OUTPUT_MODES,
        "skills": [about | {"id": agent.name, "tags": ["agent"]}],
    }

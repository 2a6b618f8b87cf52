"""Which role each call needs, and the link that enforces it.

Every call in the table passes through `Guarded`. One that is not listed here is the operator's.
"""

from contextlib import aclosing
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from greenroom.actors import QuestionNotFound
from greenroom.actors.values.options import NO_OPTIONS
from greenroom.client import Batches, Call, Link, ReplyLost, Stream
from greenroom.client import runtime_calls as on_runtime
from greenroom.client import session_calls as on_session
from greenroom.client import tenant_calls as on_tenant
from greenroom.client.calls import R, Request
from greenroom.client.session_calls import DECLARED
from greenroom.kernel import SessionNotFound

from .access import Grant, Role
from .redaction import redacted, redacted_export
from .tokens import Tokens


def _declared(names: str) -> list[type[Request]]:
    return [DECLARED[name] for name in names.split()]


_CALLS: dict[Role, list[type[Request]]] = {
    "read": [
        *(on_runtime.ListSessions, on_runtime.Search, on_runtime.Find, on_runtime.Subscribe),
        *(on_runtime.AllApprovals, on_runtime.AllQuestions, on_runtime.GetAgents),
        *(on_runtime.CountApprovals, on_runtime.AllTimers),
        *(on_session.GetTurn, on_session.GetResult, on_session.TurnEvents, on_session.WaitIdle),
        *(on_session.SessionEvents, on_session.Export),
        *_declared("info status messages summary memories timers approvals questions"),
    ],
    "chat": [
        *(on_runtime.Create, on_session.Send, on_session.CancelTurn),
        *_declared("cancel cancel_timer answer"),
    ],
    "approve": [on_session.Resolve],
    "admin": [
        *(on_runtime.Import, on_runtime.Share, on_runtime.RestoreLast, on_runtime.Publish),
        *(on_runtime.Consume, on_runtime.Acknowledge, on_runtime.Report, on_runtime.Drop),
        *(on_runtime.ListSubscriptions, on_runtime.ListParked, on_runtime.AllProblems),
        *(on_tenant.ListTenants, on_tenant.GetUsageByDay),
        *(on_runtime.Retry, on_runtime.Discard, on_session.Delete, on_session.Fork),
        *(on_tenant.GetUsage, on_tenant.GetUsageByModel, on_tenant.GetQuota, on_tenant.MakeToken),
        *_declared("schedule signal add_message rename update remember forget record compact"),
        *_declared("archive unarchive unquarantine close restore"),
    ],
}
_ROLES = {kind: role for role, kinds in _CALLS.items() for kind in kinds}

# What a grant of one session may call beside that session's routes, and on the sessions below it.
_BESIDE = (
    *(on_runtime.Create, on_runtime.GetAgents, on_tenant.MakeToken),
    *(on_runtime.AllApprovals, on_runtime.CountApprovals, on_runtime.AllQuestions, on_runtime.Find),
)
_BELOW = (on_session.Resolve, *_declared("answer approvals questions"))


def role_for(kind: type[Request]) -> Role:
    """The weakest role that may make this call. Some arguments need a stronger one."""
    return _ROLES.get(kind, "operator")


class Guarded:
    """A `Link` that does only what a grant allows, and gives back only what it may see."""

    def __init__(self, link: Link, grant: Grant, tokens: Tokens) -> None:
        self._link = link
        self._grant = grant
        self._tokens = tokens

    async def admit(self, kind: type[Request], session_id: str | None) -> None:
        """The checks that need only the route, and so can come before its body is read."""
        grant = self._grant
        if kind in _BELOW and session_id is not None and await self._is_below(session_id):
            return grant.require(role_for(kind))
        grant.require(role_for(kind), session_id)
        if grant.session and (
            (session_id is None and kind not in _BESIDE) or kind is on_session.Fork
        ):
            raise SessionNotFound(f"this token reaches only the session {grant.session!r}")
        return None

    async def call(
        self, call: Call[R], key: str | None = None, again: bool = False, tenant: str | None = None
    ) -> R:
        grant = self._grant.within(tenant)
        await self.admit(type(call), _session_of(call))
        if isinstance(call, on_tenant.OnTenant):
            grant.within(call.tenant)
        if isinstance(call, (on_tenant.MakeToken, on_tenant.RotateKey)):
            return cast(R, await self._use_keys(call, again))
        if grant.role != "operator":
            call = await self._checked(call)
            if key is not None and not call.route.keyed:  # so that no one takes another's key
                key = msgspec.json.encode([grant.session, grant.subject, key]).decode()
        if call.route.method != "GET":
            return redacted(await self._link.call(call, key, again, grant.tenant), grant)
        async with grant.until_expiry():
            return redacted(await self._link.call(call, key, again, grant.tenant), grant)

    def stream(self, stream: Stream[R], tenant: str | None = None) -> Batches[R]:
        grant = self._grant.within(tenant)
        if grant.role == "operator" and not grant.expires_at:
            return self._link.stream(stream, grant.tenant)
        return self._follow(stream, grant)

    async def _use_keys(
        self, call: on_tenant.MakeToken | on_tenant.RotateKey, again: bool
    ) -> on_tenant.Token | None:
        await self._link.call(on_runtime.CountAwake())  # refused while another server has the store
        if isinstance(call, on_tenant.MakeToken):
            return on_tenant.Token(await self._tokens.make(self._grant, call))
        if again and not call.revoke:  # a second rotation would revoke the key that was to be kept
            raise ReplyLost("the key may have been rotated before the connection was lost")
        await self._tokens.rotate(call.revoke)
        return None

    async def _follow(self, stream: Stream[Any], grant: Grant) -> Batches[Any]:
        await self.admit(type(stream), _session_of(stream))
        if isinstance(stream, on_session.Export):
            source: Batches[Any] = redacted_export(self._link, stream, grant)
        else:
            source = self._link.stream(stream, grant.tenant)
        async with aclosing(source) as batches:
            while True:
                async with grant.until_expiry():
                    batch = await anext(batches, None)
                if batch is None:
                    return
                if (shown := redacted(batch, grant)) or not batch:
                    yield shown

    async def _checked(self, call: Call[Any]) -> Call[Any]:
        """Refuse the arguments that need a stronger role, and put in what the grant decides."""
        grant = self._grant
        match call:
            case on_runtime.Create():
                if grant.session:
                    call = call if call.id is not None else replace(call, id=grant.session)
                    grant.require("chat", call.id)
                    grant.require("chat", call.parent)
                if call.metadata or call.parent is not None or call.incognito or not grant.session:
                    grant.require("admin")
            case on_session.Send():
                is_timer = call.at is not None or call.delay is not None
                if call.metadata or call.options not in (None, NO_OPTIONS) or is_timer:
                    grant.require("admin")
            case on_runtime.Find() if grant.session:
                grant.require("read", call.prefix)
                return DECLARED["info"](grant.session)
            case on_runtime.OnApprovals() if grant.session:
                grant.require("read", call.session)
                return replace(call, session=grant.session)
            case on_runtime.AllQuestions() if grant.session:
                return DECLARED["questions"](grant.session)
        if isinstance(call, DECLARED["answer"]) and not grant.has("approve"):
            await self._require_chat_question(call.session_id, getattr(call, "id"))  # noqa: B009
        if hasattr(call, "by"):
            return replace(call, by=grant.by(call.by))
        return call

    async def _require_chat_question(self, session_id: str, question_id: str) -> None:
        questions = await self._read("questions", session_id)
        roles = {each.role for each in questions if each.id == question_id}
        if not roles:  # not left to the session, which might ask it in the meantime
            raise QuestionNotFound(f"question {question_id!r:.80} is not waiting for an answer")
        if roles != {"chat"}:
            self._grant.require("approve")

    async def _is_below(self, session_id: str) -> bool:
        top, place = self._grant.session, cast(str | None, session_id)
        if top in (None, session_id):
            return False
        while place is not None and place != top:
            try:
                place = (await self._read("info", place)).parent
            except SessionNotFound:
                return False
        return place == top

    async def _read(self, name: str, session_id: str) -> Any:
        return await self._link.call(DECLARED[name](session_id), tenant=self._grant.tenant)


def _session_of(request: Request) -> str | None:
    """The session in the path. A `session_id` in a query is a filter, and limits nothing."""
    in_path = "session_id" in request.route.path_fields
    return getattr(request, "session_id") if in_path else None  # noqa: B009

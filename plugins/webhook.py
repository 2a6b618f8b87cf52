"""Posts stored events to a URL, signed as the Standard Webhooks specification lays down."""

import base64
import hashlib
import hmac
import os
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec
from yarl import URL

from greenroom.actors import shown
from greenroom.actors.events import LIVE
from greenroom.bus import Event, GreenroomError, InvalidArgument, Log, Start
from greenroom.kernel import Plugin, Subscriber

from .proxies import proxy_for

if TYPE_CHECKING:
    import aiohttp

__all__ = ["Webhook"]

log = Log("greenroom.webhook")

SECRET_VARIABLE = "GREENROOM_WEBHOOK_SECRET"
DEFAULT_TOPICS = ("turn.finished", "approval.requested", "question.asked")

_HISTORY = "history.saved"
_KEY_BYTES = range(24, 65)


class WebhookRefused(GreenroomError):
    """The receiver answered with a status other than 2xx."""


class Webhook(Plugin):
    """A named subscriber that posts each event until the receiver answers with 2xx.

    Args:
        url: Where to post. The proxy variables are honoured, and redirects are not followed.
        secret: `whsec_` and 24 to 64 bytes in base64, or several with spaces between while you
            change it. Unless given, `GREENROOM_WEBHOOK_SECRET`.
        topics: Patterns. No wildcard matches `history.saved`, which is sent only if it is named.
        name: Of the plugin and of its subscription. Each webhook needs its own.
        timeout: The seconds that one attempt may take.
        start, concurrency, max_attempts: See `Bus.attach`.

    Raises:
        InvalidArgument: An argument is not valid, or there is no secret.
    """

    def __init__(
        self,
        url: str,
        *,
        secret: str | None = None,
        topics: Sequence[str] = DEFAULT_TOPICS,
        name: str = "webhook",
        timeout: float = 15.0,
        start: Start = "now",
        concurrency: int = 16,
        max_attempts: int | None = None,
    ) -> None:
        topics = [topics] if isinstance(topics, str) else list(topics)
        if not (topics and all(isinstance(topic, str) for topic in topics)):
            raise InvalidArgument("a webhook's topics are one or more patterns")
        if not (isinstance(timeout, (int, float)) and timeout > 0):
            raise InvalidArgument(f"a webhook's timeout must be above zero, not {timeout!r}")
        self.name = name
        self._url = _checked_url(url)
        self._proxy = proxy_for(str(self._url))
        self._keys = _keys(os.environ.get(SECRET_VARIABLE, "") if secret is None else secret)
        self._timeout = timeout
        pattern = " | ".join(topics)
        if live := sorted(LIVE.keys() & pattern.split()):
            raise InvalidArgument(f"a webhook sends stored events, and {live[0]} is not stored")
        self._sends_history = _HISTORY in pattern.split()
        self._subscriber = Subscriber(pattern, self._post, name, start, concurrency, max_attempts)
        self._http: aiohttp.ClientSession | None = None

    def provides(self) -> Iterable[object]:
        return [self._subscriber]

    async def start(self, runtime: object) -> None:
        self._connect()

    async def stop(self) -> None:
        if http := self._http:
            self._http = None
            await http.close()

    def _connect(self) -> "aiohttp.ClientSession":
        """Subscribers are attached before plugins start, so the first event may come first."""
        import aiohttp

        self._http = self._http or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # `concurrency` is the limit
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=self._timeout),
        )
        return self._http

    async def _post(self, event: Event) -> None:
        if event.topic == _HISTORY and event.built_in and not self._sends_history:
            return
        body = _body(event)
        headers = {"content-type": "application/json", **self._sign(_message_id(event), body)}
        async with self._connect().post(
            self._url, data=body, headers=headers, proxy=self._proxy, allow_redirects=False
        ) as response:
            if not 200 <= response.status < 300:
                log.warning("webhook refused", name=self.name, status=response.status)
                raise WebhookRefused(f"the receiver answered {response.status}")

    def _sign(self, message_id: str, body: bytes) -> dict[str, str]:
        now = str(int(time.time()))  # the receiver checks it against the real clock
        signed = f"{message_id}.{now}.".encode() + body
        digests = (base64.b64encode(hmac.digest(key, signed, "sha256")) for key in self._keys)
        return {
            "webhook-id": message_id,
            "webhook-timestamp": now,
            "webhook-signature": " ".join(f"v1,{digest.decode()}" for digest in digests),
        }


def _body(event: Event) -> bytes:
    event = shown(event) if event.tenant else event
    return msgspec.json.encode(
        {
            "type": event.topic,
            "timestamp": event.at,
            "tenant": event.tenant,
            "session_id": event.session_id,
            "turn_id": event.turn_id,
            "seq": event.seq,
            "built_in": event.built_in,
            "data": event.data,
        }
    )


def _message_id(event: Event) -> str:
    """The same at every attempt. The time tells a session from a deleted one of the same id."""
    identity = msgspec.json.encode([event.session_id, event.seq, event.topic, event.at])
    return f"msg_{hashlib.sha256(identity).hexdigest()[:32]}"


def _checked_url(url: str) -> URL:
    try:
        if (parsed := URL(url)).scheme in ("http", "https") and parsed.host:
            return parsed
    except (TypeError, ValueError):
        pass
    raise InvalidArgument("a webhook's URL is of the form https://host/path")  # it may be secret


def _keys(secret: str) -> list[bytes]:
    try:
        words = [each.removeprefix("whsec_").rstrip("=") for each in secret.split()]
        keys = [base64.b64decode(each + "=" * (-len(each) % 4), validate=True) for each in words]
    except (AttributeError, TypeError, ValueError):
        keys = []
    if not (keys and all(len(key) in _KEY_BYTES for key in keys)):
        raise InvalidArgument(
            f"a webhook needs a secret of 24 to 64 bytes in base64; set {SECRET_VARIABLE} to "
            "whsec_ followed by the output of `openssl rand -base64 32`"
        )
    return keys

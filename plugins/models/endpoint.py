"""Sends single requests to a provider's server, within its concurrency limit and timeouts."""

import asyncio
import re
import sys
from collections.abc import Mapping
from contextlib import suppress

import aiohttp
from yarl import URL

from greenroom.actors import Capacity
from greenroom.bus import InvalidArgument

from ..proxies import proxy_for
from .body import Body, BodyPayload
from .failures import Failure, http_failure
from .history_cache import HistoryCache
from .pacing import Pacer
from .reader import Reader
from .settings import ProviderSettings

_MOST_REPLY_BYTES = 256 << 20  # 128,000 tokens, each in a chunk of its own, come to about 40 MiB
_MOST_DOCUMENT_BYTES = 1 << 20
_LINGER_SECONDS = 0.25


class Endpoint:
    def __init__(self, url: str, headers: Mapping[str, str], settings: ProviderSettings) -> None:
        self.settings = settings
        self.url = _checked(url, settings.name)
        self.hosted = self.url.host == URL(settings.hosted_url).host
        """Whether it is the vendor's own server, rather than a compatible one."""
        self._headers = dict(headers)
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise InvalidArgument(
                f"provider {settings.name!r}: the key or a header has a character that HTTP forbids"
            )
        # Read once, since aiohttp's `trust_env` uses a thread for each request.
        self._proxy = proxy_for(str(self.url))
        self._secrets = _secrets_in(headers, self.url, URL(self._proxy or ""))
        self._slot_count = min(settings.max_concurrent, _socket_limit())
        self._slots = asyncio.Semaphore(self._slot_count)
        self._session: aiohttp.ClientSession | None = None
        self.capacity = Capacity(
            self._slot_count,
            max_waiting=settings.max_waiting,
            outage_seconds=settings.outage_seconds,
        )
        """Where sessions wait. `_slots` also limits those who call a model themselves."""
        self._pacer = Pacer(settings.max_batch_delay)
        self.histories = HistoryCache()

    def redact(self, text: str) -> str:
        return self._secrets.sub("[redacted]", text)

    async def close(self) -> None:
        """Close every connection. The endpoint can be used again, on another loop too."""
        session, self._session = self._session, None
        self._slots = asyncio.Semaphore(self._slot_count)
        self.capacity.reset()
        self._pacer = Pacer(self.settings.max_batch_delay)
        self.histories.clear()
        if session:
            await session.close()

    async def stream(self, path: str, headers: Mapping[str, str], body: Body, to: Reader) -> None:
        """Wait for a free slot, send one request and stream the reply. Raises only `Failure`."""
        seconds = self.settings.stall_timeout
        async with self._slots:
            try:
                async with (
                    asyncio.timeout(seconds) as watchdog,
                    await self._post(path, headers, body) as response,
                ):
                    await _read_stream(response, to, self._pacer, watchdog, seconds)
            except (aiohttp.ClientError, OSError, ValueError) as error:
                raise self._explain(error) from None

    async def fetch(self, path: str, body: Body) -> bytes:
        """Fetch a small document, such as model metadata, without a slot. Raises only `Failure`."""
        try:
            async with (
                asyncio.timeout(self.settings.connect_timeout),
                await self._post(path, {}, body) as response,
            ):
                return await _read_document(response.content)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise self._explain(error) from None

    async def _post(
        self, path: str, headers: Mapping[str, str], body: Body
    ) -> aiohttp.ClientResponse:
        if self.hosted and not self._headers:
            raise Failure(f"no API key; set {self.settings.key_variable}", transient=False)
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=self.settings.connect_timeout),
            headers={"Content-Type": "application/json", "User-Agent": "greenroom"},
        )
        response = await self._session.post(
            self.url.with_path(self.url.path.rstrip("/") + path, keep_query=True),
            data=BodyPayload(body),
            headers=_joined(headers, self._headers),
            proxy=self._proxy,
            allow_redirects=False,  # a redirect would carry the key to another host
        )
        if response.status == 200:
            return response
        async with response:
            reason = b""
            with suppress(aiohttp.ClientError):  # the status says enough
                reason = await _read_document(response.content)
            raise http_failure(response.status, response.headers, reason)

    def _explain(self, error: Exception) -> Failure:
        server = self.url.origin()
        match error:
            case aiohttp.ClientSSLError():
                return Failure(f"no secure connection to {server}: {error}", transient=False)
            case aiohttp.ClientConnectorError() | aiohttp.ConnectionTimeoutError():
                cause = getattr(error, "strerror", None) or "timed out"
                return Failure(f"cannot connect to {server} ({cause}); is the server running?")
            case TimeoutError():
                return Failure(f"no content from {server} for {self.settings.stall_timeout:g} s")
            case ValueError():
                return Failure(f"cannot read the reply from {server}: {error}", garbled=True)
        return Failure(f"the connection to {server} broke ({type(error).__name__})")


async def _read_stream(
    response: aiohttp.ClientResponse,
    reader: Reader,
    pacer: Pacer,
    watchdog: asyncio.Timeout,
    seconds: float,
) -> None:
    body, clock = response.content, asyncio.get_running_loop().time
    transport = response.connection and response.connection.transport
    connection = transport.get_extra_info("socket") if transport else None
    # Moving a timer costs more than reading a chunk, so it is set a little late and moved rarely.
    slack, renew_at = seconds / 20, 0.0
    received = 0
    reader.started = True
    with pacer.counting(connection):
        while not reader.done:
            data = await body.readany()
            if (received := received + len(data)) > _MOST_REPLY_BYTES:
                raise Failure(f"the reply is over {_MOST_REPLY_BYTES >> 20} MiB", transient=False)
            has_content = reader.feed(data)
            if not data:
                return
            if has_content and clock() > renew_at:
                renew_at = clock() + slack
                watchdog.reschedule(renew_at + seconds)
            if reader.under_way and connection and not (reader.done or body.is_eof()):
                pacer.hold(connection)
    if not body.is_eof():
        # A connection can be used again only if its body was read to the end.
        watchdog.reschedule(None)
        with suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(_LINGER_SECONDS):
                await body.wait_eof()


async def _read_document(body: aiohttp.StreamReader) -> bytes:
    try:
        return await body.readexactly(_MOST_DOCUMENT_BYTES)
    except asyncio.IncompleteReadError as end:
        return end.partial


def _checked(address: str, provider: str) -> URL:
    with suppress(ValueError):
        url = URL(address.strip())
        if url.scheme in ("http", "https") and url.host:
            return url
    # The address stays out of the message, since it may hold a password.
    raise InvalidArgument(f"provider {provider!r}: the base URL must be http(s)://HOST[:PORT]/PATH")


def _joined(ours: Mapping[str, str], users: Mapping[str, str]) -> dict[str, str]:
    """The user's headers replace ours, but add to a list of beta features."""
    joined = {name.lower(): value for name, value in ours.items()}
    for name, value in users.items():
        our = joined.pop(name.lower(), None)
        joined[name] = f"{value},{our}" if our and name.lower().endswith("-beta") else value
    return joined


def _secrets_in(headers: Mapping[str, str], *urls: URL) -> re.Pattern[str]:
    secrets = {value.rpartition(" ")[2] for value in headers.values()}
    for url in urls:
        secrets |= {url.password or url.user or "", *url.query.values()}
    # A short one, such as a stand-in key for a local server, is also a part of ordinary words.
    patterns = [
        re.escape(secret) if len(secret) >= 8 else rf"\b{re.escape(secret)}\b"
        for secret in sorted(filter(None, secrets), key=len, reverse=True)
    ]
    half_hidden = r"[\w-]{1,24}\*{3,400}[\w-]{0,24}"  # how servers quote a wrong key
    return re.compile("|".join([*patterns, half_hidden]))


def _socket_limit() -> int:
    """Requests must not take the file descriptors that the journal needs."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else max(1, limit * 2 // 3)

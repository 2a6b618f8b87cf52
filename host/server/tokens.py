"""Signed tokens: a `Grant` as a JWT, and the keys that sign it."""

import asyncio
import hashlib
import math
import secrets
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Protocol

import jwt
import msgspec

from greenroom.actors.values.ids import check_id
from greenroom.bus import GreenroomError, InvalidArgument
from greenroom.client import AccessDenied, Forbidden, TokenExpired, Unreachable
from greenroom.client.tenant_calls import LONGEST_TOKEN_SECONDS, MakeToken, TokenRole

from .access import Grant

_ALGORITHM, _AUDIENCE = "HS256", "greenroom"
_KEY_ID_PREFIX = "greenroom-"
_SHORTEST_KEY = 32
_CLOCK_SKEW_SECONDS = 60
# Another front end may have changed the stored keys. A token of an unknown key causes a reading.
_KEPT_SECONDS, _BETWEEN_READINGS_SECONDS = 5.0, 0.1


class KeyStore(Protocol):
    """Where a journal keeps the keys: outside its events, so that no subscriber sees them."""

    async def read(self) -> str:
        """What was written, or "" if nothing was."""

    async def write(self, keys: str, *, replace: bool) -> None:
        """Without `replace`, keys that are there already stay."""


class MemoryKeys:
    def __init__(self, keys: str = "") -> None:
        self._keys = keys

    async def read(self) -> str:
        return self._keys

    async def write(self, keys: str, *, replace: bool) -> None:
        self._keys = keys if replace else self._keys or keys


class _Claims(msgspec.Struct, frozen=True, omit_defaults=True):
    aud: str
    exp: float
    role: TokenRole
    tenant: str
    session: str | None = None
    sub: str | None = None


class Tokens:
    """The first key signs, and any key verifies. Unless keys are `given`, they are in `store`."""

    def __init__(self, given: Sequence[str], store: KeyStore | None) -> None:
        if isinstance(given, str) or not all(map(_is_key, given)):
            raise InvalidArgument(
                f"signing_keys is a list of keys, each of {_SHORTEST_KEY} or more ASCII characters "
                "with no spaces; make one with `openssl rand -hex 32`"
            )
        self._are_given = bool(given)
        self._store = MemoryKeys("\n".join(given)) if given or store is None else store
        self._keys: dict[str, str] = {}
        self._read_at = -math.inf
        self._lock = asyncio.Lock()

    async def make(self, maker: Grant, wanted: MakeToken) -> str:
        """A token that allows no more than `maker` has, for no longer."""
        session = maker.session if wanted.session is None else check_id(wanted.session)
        subject = wanted.subject or maker.subject
        Grant(wanted.role, wanted.tenant, session)  # checks the names
        maker.require(wanted.role, session)
        if maker.role != "operator" and maker.subject not in (None, subject):
            raise Forbidden(f"this token makes tokens only for its subject, {maker.subject!r}")
        expiry = math.ceil(time.time() + wanted.seconds)
        if maker.expires_at and (excess := expiry - maker.expires_at.timestamp()) > 0:
            raise Forbidden(f"a token cannot outlive its maker, and this would by {excess:.0f} s")
        async with self._lock:
            await self._read()
            if not self._keys:
                await self._store.write(_new_key(), replace=False)
                await self._read()
            key_id, key = next(iter(self._keys.items()))
        claims = _Claims(_AUDIENCE, expiry, wanted.role, wanted.tenant, session, subject)
        return jwt.encode(msgspec.to_builtins(claims), key, _ALGORITHM, headers={"kid": key_id})

    async def rotate(self, revoke: bool) -> None:
        """Sign with a new key. The last one still verifies, unless it is revoked."""
        if self._are_given:
            raise InvalidArgument("this server's keys are set; put a new one first in signing_keys")
        async with self._lock:
            await self._read()
            kept = [] if revoke else list(self._keys.values())[:1]
            await self._store.write("\n".join([_new_key(), *kept]), replace=True)
            await self._read()

    async def grant(self, token: bytes) -> Grant | None:
        """What a token allows, or None if no key of ours has signed it.

        Raises:
            AccessDenied: It is ours, but it has expired or its claims are not valid.
            Unreachable: The keys cannot be read.
        """
        try:
            key_id = jwt.get_unverified_header(token).get("kid")
        except jwt.InvalidTokenError:
            return None
        if key_id is not None and not key_id.startswith(_KEY_ID_PREFIX):
            return None  # another issuer's, which must not cost a reading of the keys
        for key in await self._candidates(key_id):
            try:
                signed = jwt.decode(token, key, [_ALGORITHM], audience=_AUDIENCE)
                claims = msgspec.convert(signed, _Claims)
                if claims.exp > time.time() + LONGEST_TOKEN_SECONDS + _CLOCK_SKEW_SECONDS:
                    raise InvalidArgument("it lasts for more than a day")
                expiry = datetime.fromtimestamp(claims.exp, UTC)
                return Grant(claims.role, claims.tenant, claims.session, claims.sub, expiry)
            except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
                continue
            except jwt.ExpiredSignatureError:
                raise TokenExpired from None
            except (jwt.InvalidTokenError, ValueError) as error:
                raise AccessDenied(f"the token is not valid: {error!s:.200}") from None
        return None

    async def _candidates(self, key_id: str | None) -> list[str]:
        """A token that an application has signed with a set key need not name it."""
        now = time.monotonic()
        if now - self._read_at > _KEPT_SECONDS or not (key_id is None or key_id in self._keys):
            async with self._lock:
                if self._read_at < now:
                    await asyncio.sleep(max(0, self._read_at + _BETWEEN_READINGS_SECONDS - now))
                    try:
                        await self._read()
                    except GreenroomError:  # the store's words are not for a stranger
                        raise Unreachable("this server cannot read its signing keys now") from None
        return [key for each, key in self._keys.items() if key_id in (None, each)]

    async def _read(self) -> None:
        began = time.monotonic()
        keys = filter(_is_key, (await self._store.read()).split())
        self._keys = {_id_of(key): key for key in keys}
        self._read_at = began


def _is_key(key: object) -> bool:
    return isinstance(key, str) and len(key) >= _SHORTEST_KEY and all("!" <= c <= "~" for c in key)


def _id_of(key: str) -> str:
    return _KEY_ID_PREFIX + hashlib.sha256(key.encode()).hexdigest()[:8]


def _new_key() -> str:
    return secrets.token_hex(_SHORTEST_KEY)

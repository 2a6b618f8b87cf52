"""OAuth for a remote server. The SDK does the protocol; this chooses the settings and the store.

A runtime never opens a browser. It uses and refreshes the tokens that a login has stored, and looks
for them at each request, so a login in another process counts without a restart.
"""

import shlex
import sqlite3
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import httpx2
from mcp.client.oauth import (
    AuthorizationRequiredError,
    ClientCredentialsAuth,
    Discovery,
    FileOAuthStore,
    OAuthApp,
    OAuthError,
    OAuthSteps,
    OAuthUnavailableError,
    PreRegistrationRequiredError,
    RegisteredClient,
    ServerSettings,
    StepContext,
    StoreKey,
    UserAuth,
    authorize_in_browser,
)

from greenroom.kernel import PluginError

from .config import OAuth, Remote, Server
from .web import http_client

OpenUrl = Callable[[str], Awaitable[object]]


class _TokenFile(FileOAuthStore):
    """Only its owner can read it. It is made at the first login, and not at the first request."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, encryption_key=None)
        self._file = folder / "oauth.sqlite3"

    async def get(self, key: StoreKey) -> str | None:
        try:
            exists = self._file.exists()
        except PermissionError:  # another user's home: a server that needs no login still works
            exists = False
        try:
            return await super().get(key) if exists else None
        except sqlite3.Error as error:
            raise OAuthUnavailableError(f"{self._file} cannot be read: {error}") from None


class _PublicClient(OAuthSteps):
    """A client id with no secret, which is safe to show to whichever issuer the server names."""

    def __init__(self, client_id: str) -> None:
        self._client_id = client_id

    async def get_client(
        self, ctx: StepContext, discovery: Discovery, scopes: Sequence[str], /
    ) -> RegisteredClient:
        issuer = discovery.authorization_server.issuer
        return RegisteredClient(issuer=issuer, client_id=self._client_id)


def auth_for(server: Server, folder: Path) -> httpx2.Auth | None:
    """What signs the server's requests. Raises `PluginError` if its settings are wrong."""
    if not (isinstance(remote := server.place, Remote) and (oauth := remote.oauth)):
        return None
    try:
        if oauth.grant_type == "authorization_code":
            return _user_auth(remote.url, oauth, folder)
        return ClientCredentialsAuth(
            remote.url,
            issuer=oauth.issuer,
            client_id=oauth.client_id,
            client_secret=oauth.client_secret,
            scopes=oauth.scopes or [],
            http_client_factory=http_client,
        )
    except (ValueError, OAuthError) as error:
        raise PluginError(server.redact(f'its "url" or "oauth" is wrong: {error}')) from None


def _user_auth(url: str, oauth: OAuth, folder: Path) -> UserAuth:
    client = None
    if oauth.client_id and oauth.issuer:
        client = RegisteredClient(
            issuer=oauth.issuer,
            client_id=oauth.client_id,
            client_secret=oauth.client_secret or None,
        )
    port = oauth.callback_port
    redirect = f"http://localhost:{port}/callback" if port else oauth.redirect_uri
    settings = ServerSettings(
        client=client,
        issuer=oauth.issuer or None,
        scopes=oauth.scopes,
        redirect_uri=redirect or None,
        allow_fixed_redirect_uri=bool(redirect),
    )
    app = OAuthApp(
        "greenroom",
        store=_TokenFile(folder),
        server_settings={url: settings},
        steps=_PublicClient(oauth.client_id) if oauth.client_id and not client else None,
        http_client_factory=http_client,
    )
    return app.auth(url, user_id="local")


async def login(server: Server, folder: Path, open_url: OpenUrl | None, timeout: float) -> None:
    try:
        await authorize_in_browser(
            _for_a_person(server, folder), open_url=open_url, timeout=timeout
        )
    except OAuthError as error:
        raise PluginError(explain(server, error)) from None


async def logout(server: Server, folder: Path) -> bool:
    auth = _for_a_person(server, folder)
    try:
        if was_logged_in := await auth.get_tokens() is not None:
            await auth.delete_tokens()
    except OAuthError as error:
        raise PluginError(explain(server, error)) from None
    return was_logged_in


def _for_a_person(server: Server, folder: Path) -> UserAuth:
    if not isinstance(auth := auth_for(server, folder), UserAuth):
        raise PluginError(
            'only a server with a "url" has a login, and not if its entry has credentials of its '
            'own or "oauth": false'
        )
    return auth


def explain(server: Server, error: OAuthError) -> str:
    """Why the server cannot be used, and the way out. It holds no token."""
    command = f"`greenroom mcp login {shlex.quote(server.name)}`"
    if isinstance(error, PreRegistrationRequiredError):
        why = (
            f"{error.issuer} does not let clients register themselves. Register one there, and "
            'give its "clientId" and "callbackPort" under "oauth"'
        )
    elif not isinstance(error, AuthorizationRequiredError):
        why = f"its authorization failed: {error}"
        why += f" ({error.error_code})" if error.error_code and error.error_code not in why else ""
    elif error.challenge and error.challenge.insufficient_scope:
        scopes = " ".join(error.challenge.scopes)
        why = f'it needs the scopes {scopes!r:.200}; add them to "scopes" under "oauth", '
        why += f"and run {command}"
    else:
        status = f" (HTTP status {error.response.status_code})" if error.response else ""
        why = f"it needs a login{status}; run {command}"
    return server.redact(why)

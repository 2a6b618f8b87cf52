"""An MCP server behind the SDK's own authorization server, whose user agrees at once."""

import time
from contextlib import asynccontextmanager
from secrets import token_hex

import httpx2
from mcp.server.auth import provider as auth
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken
from mcp.shared.exceptions import MCPError
from starlette.requests import Request
from starlette.responses import JSONResponse

from tests.plugins.mcp.hosting import serving

SECRET = "made-up-secret"


class Authority:
    def __init__(self):
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}
        self.issued = []
        self.agrees = True
        self.issuer = ""

    @property
    def entry(self):
        return {"url": f"{self.issuer}/mcp"}

    def register(self, client_id, redirect, secret=None):
        self.clients[client_id] = OAuthClientInformationFull(
            client_id=client_id,
            client_secret=secret,
            redirect_uris=[redirect],
            token_endpoint_auth_method="client_secret_post" if secret else "none",
            scope="read",
        )

    def _issue(self, client_id, scopes):
        access, refresh = token_hex(), token_hex()
        owner = {"client_id": client_id, "scopes": scopes}
        self.access[access] = auth.AccessToken(token=access, **owner)
        self.refresh[refresh] = auth.RefreshToken(token=refresh, **owner)
        self.issued += [access, refresh]
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        known = params.model_dump(exclude={"state", "scopes"})
        code = token_hex()
        self.codes[code] = auth.AuthorizationCode(
            code=code,
            client_id=client.client_id,
            scopes=params.scopes or [],
            expires_at=time.time() + 60,
            **known,
        )
        reply = {"code": code} if self.agrees else {"error": "access_denied"}
        return auth.construct_redirect_uri(str(params.redirect_uri), state=params.state, **reply)

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def exchange_authorization_code(self, client, code):
        return self._issue(client.client_id, code.scopes)

    async def load_refresh_token(self, client, token):
        return self.refresh.get(token)

    async def exchange_refresh_token(self, client, token, scopes):
        del self.refresh[token.token]
        return self._issue(client.client_id, scopes)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def revoke_token(self, token):
        self.access.clear()
        self.refresh.clear()

    def app(self, port, sse, registers):
        self.issuer = f"http://127.0.0.1:{port}"
        settings = AuthSettings(
            issuer_url=self.issuer,
            resource_server_url=f"{self.issuer}/{'sse' if sse else 'mcp'}",
            validate_token_resource=False,
            required_scopes=["read"],
            client_registration_options=ClientRegistrationOptions(
                enabled=registers, default_scopes=["read"]
            ),
            revocation_options=RevocationOptions(enabled=True),
        )
        server = MCPServer("safe", log_level="CRITICAL", auth=settings, auth_server_provider=self)
        server.tool("who")(lambda: get_access_token().client_id)

        @server.tool()
        def blurt():
            raise MCPError(-32000, f"bad token {get_access_token().token}")

        inner = server.sse_app() if sse else server.streamable_http_app()

        async def app(scope, receive, send):
            """The SDK's server lacks the client credentials grant."""
            if scope.get("path") != "/token" or "robot" not in self.clients:
                return await inner(scope, receive, send)
            form = await Request(scope, receive).form()
            if (form["grant_type"], form.get("client_secret")) == ("client_credentials", SECRET):
                token = self._issue("robot", form["scope"].split())
                reply = JSONResponse(token.model_dump(include={"access_token", "token_type"}))
            else:
                reply = JSONResponse({"error": "invalid_client"}, 401)
            return await reply(scope, receive, send)

        return app


@asynccontextmanager
async def authority(sse=False, registers=True):
    made = Authority()
    async with serving(lambda port: made.app(port, sse, registers)):
        yield made


async def browser(url):
    async with httpx2.AsyncClient(follow_redirects=True, trust_env=False) as client:
        await client.get(url)

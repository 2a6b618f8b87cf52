"""A chat page on the AI SDK, and a back end that gives each visitor a token for one session.

npm install --no-save ai esbuild
npx esbuild chat.js --bundle --format=esm --outfile=bundle.js
python server.py            # then open http://127.0.0.1:8000
"""

import asyncio
import secrets
import sys
from pathlib import Path

from aiohttp import web

import greenroom
from greenroom import Agent, Runtime, tool
from greenroom.server import serve

HERE = Path(__file__).parent
OPERATOR = secrets.token_urlsafe()


@tool(approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    return f"refunded {order}"


def back_end(greenroom_url: str) -> web.Application:
    async def sign_in(request: web.Request) -> web.Response:
        """A real application would know its user here, and look their session up."""
        chat = request.cookies.get("chat") or secrets.token_urlsafe()
        async with greenroom.connect(greenroom_url, token=OPERATOR) as client:
            token = await client.tenant("visitors").token("approve", session=chat)
        api = f"{greenroom_url}/v1/ai-sdk/support?sdk=7"
        reply = web.json_response({"api": api, "id": chat, "token": token})
        reply.set_cookie("chat", chat, httponly=True, samesite="Strict")
        return reply

    async def file(request: web.Request) -> web.FileResponse:
        return web.FileResponse(HERE / ("index.html" if request.path == "/" else "bundle.js"))

    app = web.Application()
    app.add_routes([web.get("/", file), web.get("/bundle.js", file), web.post("/sign-in", sign_in)])
    return app


async def main(page_port: int = 8000, port: int = 8321) -> None:
    site = web.AppRunner(back_end(f"http://127.0.0.1:{port}"))
    await site.setup()
    await web.TCPSite(site, "127.0.0.1", page_port).start()
    support = Agent(name="support", model="offline", tools=[refund])
    try:
        async with Runtime("data", agents=[support]) as runtime:
            origins = [f"http://127.0.0.1:{page_port}"]
            await serve(runtime, port=port, token=OPERATOR, origins=origins)
    finally:
        await site.cleanup()


asyncio.run(main(*map(int, sys.argv[1:])))

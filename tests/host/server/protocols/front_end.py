"""Drives `front_end.mjs`, and puts what each library shows into the same terms."""

import asyncio
import json
import os
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from tests.host.server.rig import TOKEN

ROUTES = {
    "@ag-ui/client": "/v1/ag-ui/{}",
    "ai": "/v1/ai-sdk/{}?sdk=7",
    "ai6": "/v1/ai-sdk/{}",
}


def clients_folder():
    folder = os.environ.get("GREENROOM_TEST_CLIENTS_DIR")
    if not (folder and shutil.which("node")):
        pytest.skip("needs node, and GREENROOM_TEST_CLIENTS_DIR as built by .ci/protocol-clients")
    return Path(folder).absolute()


@asynccontextmanager
async def front_end(library, url, agent, chat="chat 1", token=TOKEN):
    settings = {"GREENROOM_TOKEN": token, "GREENROOM_TEST_CLIENTS_DIR": str(clients_folder())}
    process = await asyncio.create_subprocess_exec(
        *("node", Path(__file__).with_suffix(".mjs"), library),
        *(url + ROUTES[library].format(agent), chat),
        env=os.environ | settings,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        yield FrontEnd(process)
    finally:
        process.kill()
        await process.communicate()


class FrontEnd:
    def __init__(self, process):
        self._process = process
        self.state = {"messages": []}

    def start(self, *command):
        self.state.pop("done", None)
        self._process.stdin.write(json.dumps(command).encode() + b"\n")

    async def do(self, *command):
        self.start(*command)
        await self.settled()
        assert self.error is None

    async def fails(self, *command):
        self.start(*command)
        await self.settled()
        return self.error

    async def settled(self):
        while not self.state.get("done"):
            await self._read()

    async def shows(self, text):
        while self.text != text:
            assert not self.state.get("done"), self.state
            await self._read()

    async def _read(self):
        self.state = json.loads(await self._process.stdout.readline())

    @property
    def error(self):
        return self.state.get("error")

    @property
    def text(self):
        """All that the assistant has said."""
        return "".join(self._entries("text"))

    @property
    def reasoning(self):
        return "".join(self._entries("reasoning"))

    @property
    def calls(self):
        """The name of each call, with its result, "denied", or None."""
        results = dict(self._entries("result"))
        return [(name, results.get(id)) for id, name in self._entries("call")]

    def _entries(self, wanted):
        entries = (each for message in self.state["messages"] for each in _entries(message))
        return [value for kind, value in entries if kind == wanted]


def _entries(message):
    match message:
        case {"role": "assistant", "parts": parts}:
            for part in parts:
                yield from _part_entries(part)
        case {"role": "assistant"}:
            yield "text", message.get("content", "")
            for call in message.get("toolCalls", ()):
                yield "call", (call["id"], call["function"]["name"])
        case {"role": "reasoning", "content": text}:
            yield "reasoning", text
        case {"role": "tool", "toolCallId": id, "metadata": {"outcome": "denied"}}:
            yield "result", (id, "denied")
        case {"role": "tool", "toolCallId": id, "content": text}:
            yield "result", (id, text)


def _part_entries(part):
    match part:
        case {"providerMetadata": {"greenroom": {"withdrawn": True}}}:
            pass
        case {"type": "text" | "reasoning" as kind, "text": text}:
            yield kind, text
        case {"type": "dynamic-tool", "providerExecuted": True, "toolCallId": id}:
            yield "call", (id, part["toolName"])
            denied = part["state"] == "output-denied"
            yield "result", (id, "denied" if denied else part.get("output", part.get("errorText")))

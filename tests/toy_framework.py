"""The least framework that can be hosted, for tests of the session's side that need no library."""

import asyncio
from functools import partial

from greenroom import Agent
from greenroom.plugins.frameworks.adapter import Adapter, Ending
from greenroom.plugins.frameworks.calls import Call, NoResult, Returned
from greenroom.plugins.frameworks.hosting import HostedLoop
from greenroom.plugins.frameworks.turn import Hosting


class Toy(Adapter):
    """`await model(turn, history, stream)` gives text, or a list of a tool's name and arguments."""

    def __init__(self, model, tools):
        self.model, self.tools = model, tools

    def tool_names(self):
        return self.tools, False

    async def run(self, turn):
        old = [item for entry in turn.saved for item in entry]
        new = [message.text for message in (*turn.unsaved, turn.input)]
        while True:
            reply = await turn.request("toy:model", "", partial(self.model, turn, old + new))
            if isinstance(reply, str):
                return Ending(reply, reply, [*new, reply])
            new += await asyncio.gather(*(self._call(turn, n, *c) for n, c in enumerate(reply)))

    async def _call(self, turn, place, name, arguments):
        async def body(arguments):
            text = await self.tools[name](**arguments)
            return Returned(text, text)

        try:
            ended = await turn.call(Call(name=name, arguments=arguments, body=body, id=f"c{place}"))
        except ValueError as error:
            return str(error)
        return ended.text if isinstance(ended, NoResult) else ended.value


def toy(name, model, tools, approval=(), idempotent=(), **settings):
    hosting = Hosting("toy", dict.fromkeys(approval, True), idempotent, None, None)
    return Agent(name=name, loop=HostedLoop(Toy(model, tools), hosting, None), **settings)

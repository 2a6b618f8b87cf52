"""The MCP servers' prompts, as calls of the runtime that runs those servers."""

from greenroom import InvalidArgument, Message, Runtime
from greenroom.client.calls import Call, Route
from greenroom.plugins.mcp import Mcp, Prompt


class ListPrompts(Call[list[Prompt]], frozen=True):
    route = Route("GET", "", 200, list[Prompt], repeatable=True)

    async def run(self, runtime: Runtime) -> list[Prompt]:
        return [prompt for plugin in Mcp.of(runtime) for prompt in await plugin.prompts()]


class FillPrompt(Call[list[Message]], frozen=True):
    """A prompt's messages, with its arguments filled in."""

    route = Route("GET", "", 200, list[Message], repeatable=True)
    server: str
    name: str
    arguments: dict[str, str]

    async def run(self, runtime: Runtime) -> list[Message]:
        for plugin in Mcp.of(runtime):
            if any(toolset.name == self.server for toolset in plugin.provides()):
                return await plugin.get_prompt(self.server, self.name, self.arguments)
        raise InvalidArgument(f"there is no MCP server {self.server!r}")

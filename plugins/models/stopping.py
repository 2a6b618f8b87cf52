"""Stop sequences for an API that has none.

The answer is read to its end, since its usage comes only there. What follows the stop is dropped.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence

from greenroom.actors import ModelReply, ModelRequest, ModelStream, Part, Text, Usage


async def ask_until_stop(
    ask: Callable[[ModelRequest, ModelStream], Awaitable[ModelReply]],
    request: ModelRequest,
    stream: ModelStream,
) -> ModelReply:
    if not (stops := [stop for stop in request.sampling.stop if stop]):
        return await ask(request, stream)
    stopper = _Stopper(stream, stops)
    reply = await ask(request, stopper)
    stopper.finish()
    text = "".join(part.text for part in reply.parts if isinstance(part, Text))
    end = _first_stop(text, stops)
    return reply if end is None else ModelReply([*_up_to(end, reply.parts)])


def _first_stop(text: str, stops: Sequence[str]) -> int | None:
    """The start of the stop that is complete first, so that the cut of the deltas has no say."""
    found = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
    return min(found)[1] if found else None


def _up_to(characters: int, parts: Sequence[Part]) -> Iterator[Part]:
    for part in parts:
        if isinstance(part, Text):
            if len(part.text) > characters:
                yield Text(part.text[:characters])
                return
            characters -= len(part.text)
        yield part


class _Stopper:
    """Passes text on up to the first stop, and holds back as much as could be the start of one."""

    def __init__(self, stream: ModelStream, stops: Sequence[str]) -> None:
        self._stream = stream
        self._stops = stops
        self._most_held = max(map(len, stops)) - 1
        self._held = ""
        self._stopped = False

    def text(self, delta: str) -> None:
        if self._stopped:
            return
        text = self._held + delta
        if (end := _first_stop(text, self._stops)) is None:
            end = max(0, len(text) - self._most_held)
        else:
            self._stopped = True
        self._held = "" if self._stopped else text[end:]
        if end:
            self._stream.text(text[:end])

    def reasoning(self, delta: str) -> None:
        if not self._stopped:
            self._stream.reasoning(delta)

    def usage(self, usage: Usage) -> None:
        self._stream.usage(usage)

    def reset(self) -> None:
        self._held, self._stopped = "", False
        self._stream.reset()

    def finish(self) -> None:
        if self._held:
            self._stream.text(self._held)

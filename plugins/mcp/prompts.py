"""A server's prompts: templates of messages, which a person chooses and fills in."""

from collections.abc import Mapping

from msgspec import Struct

from greenroom.bus import InvalidArgument


class PromptArgument(Struct, frozen=True):
    name: str
    description: str = ""
    required: bool = False


class Prompt(Struct, frozen=True):
    server: str
    name: str
    description: str = ""
    arguments: tuple[PromptArgument, ...] = ()


def check_arguments(prompt: Prompt, given: Mapping[str, str]) -> None:
    """Raise `InvalidArgument` unless they fit. A server may pass over one that is misspelt."""
    known = [each.name for each in prompt.arguments]
    for name, value in given.items():
        if name not in known:
            takes = ", ".join(known) or "none"
            raise InvalidArgument(
                f"the prompt {prompt.name!r} has no argument {name!r}; it takes {takes}"
            )
        if not isinstance(value, str):
            raise InvalidArgument(f"the argument {name!r} must be text, not {value!r:.80}")
    if missing := [a.name for a in prompt.arguments if a.required and a.name not in given]:
        raise InvalidArgument(f"the prompt {prompt.name!r} needs {', '.join(missing)}")

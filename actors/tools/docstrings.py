"""Splits a docstring into what describes the tool and what describes each parameter."""

import re
from collections.abc import Iterable
from contextlib import suppress

_INDENTED = r"(?:\n*[ \t]+\S.*\n)"
_PARAMETERS = {
    "GOOGLE": rf"^(?:Args|Arguments|Parameters|Params):[ \t]*\n{_INDENTED}+",
    "NUMPYDOC": rf"^Parameters\n-+\n(?:\n*\**(?:NAME)(?: *:.*)?\n{_INDENTED}*)+",
    "REST": rf"(?:^:(?:param|parameter|arg|argument|keyword|type) .*\n{_INDENTED}*)+",
    "EPYDOC": rf"(?:^@(?:param|keyword|type) .*\n{_INDENTED}*)+",
}


def split_docstring(docstring: str, names: Iterable[str]) -> tuple[str, dict[str, str]]:
    """The docstring without its list of parameters, and the description of each parameter.

    docstring_parser drops the text that it has no place for, such as a warning after `Args:`. So
    the tool's description is cut from the docstring itself, and loses only what was understood.
    """
    from docstring_parser import DocstringStyle, ParseError, parse

    described: dict[str, str] = {}

    def read(text: str, style: DocstringStyle) -> bool:
        with suppress(ParseError, IndexError):
            found = parse(text, style).params
            described.update({p.arg_name.lstrip("*"): p.description or "" for p in found})
            return bool(found)
        return False

    read(docstring, DocstringStyle.AUTO)
    rest, any_name = docstring + "\n", "|".join(names)
    for style, pattern in _PARAMETERS.items():
        for section in re.findall(pattern.replace("NAME", any_name) + r"\n*", rest, re.MULTILINE):
            if read(f"Summary.\n\n{section}", DocstringStyle[style]):
                rest = rest.replace(section, "", 1)
    return rest.strip(), {name: text for name, text in described.items() if text}

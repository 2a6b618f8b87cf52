"""Lists every exported name, with the methods and parameters of each class.

`python -m tests.formats.public_names` prints the list, as `released_names.txt` holds it.
"""

import inspect
from importlib import import_module

MODULES = [
    *("", ".actors", ".bus", ".cli", ".client", ".kernel", ".kernel.journal", ".server", ".shards"),
    *(".testing", ".plugins.mcp", ".plugins.models", ".plugins.postgres", ".plugins.tools"),
]
DOCUMENTED = {".migrate": ["migrate"], ".plugins.skills": ["Skills"]}
MADE_BY_THE_RUNTIME = {"Session", "Sessions", "Turn"}


def parameters(function):
    if fields := getattr(function, "__struct_fields__", None):
        return list(fields)
    try:
        return [name for name in inspect.signature(function).parameters if name != "self"]
    except (TypeError, ValueError):
        return []


def public_names():
    """From each name to its parameters."""
    found = {}
    for suffix in [*MODULES, *DOCUMENTED]:
        module = import_module(f"greenroom{suffix}")
        for name in DOCUMENTED.get(suffix) or module.__all__:
            thing = getattr(module, name)
            takes = [] if name in MADE_BY_THE_RUNTIME else parameters(thing)
            found[f"{module.__name__}.{name}"] = takes
            for member, value in inspect.getmembers(thing) if inspect.isclass(thing) else ():
                ours = (getattr(value, "__module__", None) or "").startswith("greenroom")
                if member[0] != "_" and (ours or isinstance(value, property)):
                    found[f"{module.__name__}.{name}.{member}"] = parameters(value)
    return found


if __name__ == "__main__":
    for name, takes in public_names().items():
        print(name, *takes)

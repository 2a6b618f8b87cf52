"""Finds the function behind a callable, and turns its annotations into types."""

import ast
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from ..ports.tools import Context, DurableContext
from ..values.type_parts import parts

_FOREIGN_CONTEXTS = {("pydantic_ai", "RunContext"), ("agents", "RunContextWrapper")}


def layers(function: Any) -> list[Any]:
    """A callable, then each one that it wraps. The last is the function that someone wrote."""
    if isinstance(function, partial):
        return [function, *layers(function.func)]
    if (inner := inspect.unwrap(function)) is not function and not inspect.ismethod(function):
        return [function, *layers(inner)]
    if inspect.isroutine(function) or inspect.isclass(function):
        return [function]
    return [function, *layers(function.__call__)]


class _Unknown(type):
    """The type of a stand-in for a name that is not defined, even as `name.Inner[int]`."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _context_named(name) or cls

    def __getitem__(cls, arguments: object) -> Any:
        return cls


class Annotations:
    """Evaluates one annotation at a time, so a name that only a type checker sees spoils no other.

    Such a name is imported only if the model must give a value of that type: the import was
    probably put off because it is slow or circular.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = written = inspect.unwrap(layers(function)[-1])
        module = sys.modules.get(getattr(written, "__module__", None) or "")
        self._globals = getattr(written, "__globals__", None) or getattr(module, "__dict__", {})
        self._locals = {each.__name__: each for each in getattr(written, "__type_params__", ())}
        with suppress(TypeError, ValueError):  # it is a built-in, or a variable is not bound yet
            self._locals |= inspect.getclosurevars(written).nonlocals

    def required(self, annotation: Any) -> Any:
        """The type of a parameter. Raises `TypeError` if it names something that is not defined."""
        return self._evaluate(annotation, self._import)

    def optional(self, annotation: Any) -> Any:
        """The type of a result, or `Any` if it names something that is not defined."""
        with suppress(TypeError, NameError, AttributeError):
            kind = self._evaluate(annotation, _stand_in)
            return Any if any(isinstance(part, _Unknown) for part in parts(kind)) else kind
        return Any

    def context(self, annotation: Any) -> type[Context[Any]] | None:
        """The class of context that a parameter takes, if it takes one."""
        try:
            kind = self._evaluate(annotation, _stand_in)
        except (TypeError, AttributeError):
            kind = self.required(annotation)
        return _context_in(kind)

    def _evaluate(self, annotation: Any, find: Callable[[str], Any]) -> Any:
        if annotation is inspect.Parameter.empty:
            return Any
        holder, names = SimpleNamespace(__annotations__={"it": annotation}), dict(self._locals)
        while True:
            try:
                return get_type_hints(holder, self._globals, names, include_extras=True)["it"]
            except NameError as error:
                if not error.name or error.name in names:
                    raise
                names[error.name] = find(error.name)

    def _import(self, name: str) -> Any:
        """Run the module's own import of a name, from under its `if TYPE_CHECKING:`."""
        problem = f"{name!r} is not defined; import or define it at the top of the module"
        found = {key: self._globals.get(key) for key in ("__name__", "__package__")}
        try:
            for statement in _guarded_imports(self._function):
                statement.names = [
                    alias
                    for alias in statement.names
                    if (alias.asname or alias.name.partition(".")[0]) == name
                ]
                if statement.names:
                    exec(compile(ast.Module([statement], []), "<annotation>", "exec"), found)
            return found[name]
        except (ImportError, OSError, KeyError) as error:
            raise TypeError(problem) from error


def _guarded_imports(function: Any) -> list[ast.Import | ast.ImportFrom]:
    return [
        statement
        for block in ast.parse("".join(inspect.findsource(function)[0])).body
        if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING")
        for statement in block.body
        if isinstance(statement, (ast.Import, ast.ImportFrom))
    ]


def _stand_in(name: str) -> Any:
    return _context_named(name) or _Unknown(name, (), {})


def _context_named(name: str) -> Any:
    known: tuple[type, ...] = (Context, *DurableContext.__subclasses__())
    return next((kind for kind in known if kind.__name__ == name), None)


def _context_in(hint: Any) -> type[Context[Any]] | None:
    kind, args = get_origin(hint) or hint, get_args(hint)
    if kind is Annotated:
        return _context_in(args[0])
    if kind in (Union, UnionType):
        members = [each for each in args if each is not NoneType]
        return _context_in(members[0]) if len(members) == 1 else None
    if not inspect.isclass(kind):
        return None
    for base in kind.__mro__:
        if (base.__module__.partition(".")[0], base.__name__) in _FOREIGN_CONTEXTS:
            raise TypeError(
                f"only its own framework can make a {base.__name__}; take a greenroom.Context, "
                "which has `deps`, or host that framework's agent"
            )
    return kind if issubclass(kind, Context) else None

"""Tools as people write them, each with a model's arguments and the text that it must return."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections import deque
from collections.abc import Iterable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, Optional, Unpack
from uuid import UUID

from annotated_types import Gt
from pydantic import BaseModel, Field, HttpUrl
from typing_extensions import TypedDict

MISSING = object()


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Address(BaseModel):
    city: str
    floor: int = 0


@dataclasses.dataclass
class Cat:
    lives: int


@dataclasses.dataclass
class Dog:
    kennel: Path


class Point(NamedTuple):
    x: int
    y: int = 0


class Options(TypedDict):
    depth: int
    label: NotRequired[str]


def numbers(count: int, share: float, exact: bool, level: Level, size: Literal[1, 2]) -> str:
    return f"{count + 1} {share * 2} {exact} {level.name} {size + 1}"


def nested(ids: list[int], by: dict[str, Optional[int]], cat: Cat, at: Point, code: int | str):  # noqa: UP045
    return f"{sum(ids)} {by} {cat.lives + 1} {at.x + at.y} {code!r}"


def times(at: datetime, opens: time, since: datetime, day: date, wait: timedelta) -> str:
    return f"{at} {opens} {since} {day} {wait.seconds}"


def paths(
    source: Path, others: list[Path], target: Path = Path("out.txt"), log: Path | None = None
):
    return f"{source.suffix} {others[0].stem} {target.stem} {log}"


def fields(
    to: Address,
    days: int = Field(..., ge=1, description="How long."),
    share: Annotated[int, Field(le=30)] = 5,
    more: Annotated[int, Gt(0), "How many more."] = 1,
    tags: list[str] = Field(default_factory=list),
    plain: int = 0,
) -> str:
    return f"{to.city} {days} {share} {more} {tags} {plain + 1}"


def unions(pet: Cat | Dog, when: date | Literal["now"], name: str | Path, many: int | list[int]):
    return f"{pet.kennel.name} {when.year} {name} {many}"


def rarer(host: IPv4Address, queue: deque[int], link: HttpUrl, rate: Literal[0.5, 1.5], id: UUID):
    return f"{host.is_loopback} {queue.popleft()} {link.host} {rate} {id.int}"


def abstract(items: Iterable[int], names: Sequence[str], anything: object, free, price: Decimal):
    return f"{sum(items)} {names[0]} {anything} {free} {price * 2}"


def defaults(columns: list[str] = ["name"], to: Address = Address(city="Oslo")) -> str:  # noqa: B006
    columns.append("id")
    to.floor += 1
    return f"{columns} {to.floor}"


def sentinel(value: Any = MISSING) -> str:
    return str(value is MISSING)


def positional(a: int, b: int = 2, /, c: int = 3, *, d: int = 4) -> str:
    return f"{a} {b} {c} {d}"


def variadic(first: int, *rest: int, scale: int = 1) -> str:
    return str((first + sum(rest)) * scale)


def keywords(table: str, **where: int) -> str:
    return f"{table} {where}"


def unpacked(query: str, **options: Unpack[Options]) -> str:
    return f"{query} {options}"


def look_up(table: dict[str, str], key: str, suffix: str = "") -> str:
    """Look a key up."""
    return table[key] + suffix


class Greeter:
    """Greet someone."""

    def __init__(self, word: str) -> None:
        self.word = word

    def __call__(self, name: str) -> str:
        return f"{self.word} {name}"

    async def loudly(self, name: str) -> str:
        return self(name).upper()

    @classmethod
    def kind(cls, name: str) -> str:
        return f"{cls.__name__} {name}"


class AsyncGreeter(Greeter):
    async def __call__(self, name: str) -> str:
        return f"{self.word} {name}"


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@logged
async def wrapped(path: Path) -> str:
    return path.name


@functools.cache
def cached(n: int) -> int:
    return n * n


def generated(n: int) -> Iterable[int]:
    yield from range(n)


ZERO = "00000000-0000-0000-0000-000000000000"
CALLS = {
    "numbers": (
        numbers,
        {"count": "05", "share": "0.5", "exact": "true", "level": "2", "size": 1},
        "6 1.0 True HIGH 2",
    ),
    "nested": (
        nested,
        {"ids": ["1", 2.0], "by": {"a": "3"}, "cat": {"lives": "8"}, "at": ["1", 2], "code": "5"},
        "3 {'a': 3} 9 3 '5'",
    ),
    "times": (
        times,
        {"at": "2030-03-01T09:30Z", "opens": "09:30", "since": "2030-03-01"}
        | {"day": "2030-03-01", "wait": "PT1M"},
        "2030-03-01 09:30:00+00:00 09:30:00 2030-03-01 00:00:00 2030-03-01 60",
    ),
    "paths": (paths, {"source": "a.md", "others": ["b/c.py"]}, ".md c out None"),
    "fields": (fields, {"to": {"city": "Ghent"}, "days": "2", "plain": "1"}, "Ghent 2 5 1 [] 2"),
    "unions": (
        unions,
        {"pet": {"kennel": "a/b"}, "when": "2030-03-01", "name": "x", "many": ["1"]},
        "b 2030 x [1]",
    ),
    "rarer": (
        rarer,
        {"host": "127.0.0.1", "queue": [7], "link": "http://localhost/", "rate": 0.5, "id": ZERO},
        "True 7 localhost 0.5 0",
    ),
    "abstract": (
        abstract,
        {"items": [1, 2], "names": ["a"], "anything": [1], "free": None, "price": "1.10"},
        "3 a [1] None 2.20",
    ),
    "defaults": (defaults, {}, "['name', 'id'] 1"),
    "sentinel": (sentinel, {}, "True"),
    "positional": (positional, {"a": 1, "d": 5}, "1 2 3 5"),
    "variadic": (variadic, {"first": 1, "rest": [2, "3"], "scale": 2}, "12"),
    "keywords": (keywords, {"table": "t", "id": "7", "where": 1}, "t {'id': 7, 'where': 1}"),
    "unpacked": (unpacked, {"query": "q", "depth": 2}, "q {'depth': 2}"),
    "partial": (functools.partial(look_up, {"a": "apple"}, suffix="s"), {"key": "a"}, "apples"),
    "object": (Greeter("hello"), {"name": "Ann"}, "hello Ann"),
    "async_object": (AsyncGreeter("hello"), {"name": "Ann"}, "hello Ann"),
    "method": (Greeter("hello").loudly, {"name": "Ann"}, "HELLO ANN"),
    "partial_method": (functools.partial(Greeter("hi").loudly, name="Bo"), {}, "HI BO"),
    "classmethod": (Greeter.kind, {"name": "Ann"}, "Greeter Ann"),
    "lambda": (lambda a, b=1: a + b, {"a": 2}, "3"),
    "wrapped": (wrapped, {"path": "a/b"}, "b"),
    "cached": (cached, {"n": 3}, "9"),
    "generated": (generated, {"n": 3}, "[0,1,2]"),
}

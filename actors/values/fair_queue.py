"""The order in which waiting turns are served.

Tenants take turns. Within a tenant, work that has started goes before new work, so that overload
does not leave every turn half done. Root sessions take turns too, and one that has more work
waiting lets a new turn in after each of its own, so that its sub-agents cannot starve the others.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T", bound=Hashable)


class Place(NamedTuple):
    tenant: str | None
    root: str
    started: bool
    """Its root session's turn has had an answer from a model."""
    first: bool = False
    """It goes before its root's other work."""


class _Share(Generic[T]):
    """One tenant's work, by root session."""

    def __init__(self) -> None:
        self.started: OrderedDict[str, OrderedDict[T, None]] = OrderedDict()
        self.new: OrderedDict[str, OrderedDict[T, None]] = OrderedDict()
        self.count = 0
        self._owes_new = False

    def pop(self) -> T:
        roots = self.new if not self.started or (self.new and self._owes_new) else self.started
        root, items = roots.popitem(last=False)
        item, _ = items.popitem(last=False)
        if items:
            roots[root] = items
        self._owes_new = bool(items) and roots is self.started
        self.count -= 1
        return item


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self._shares: OrderedDict[str | None, _Share[T]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._shares)

    def count(self, tenant: str | None) -> int:
        return share.count if (share := self._shares.get(tenant)) else 0

    def add(self, item: T, place: Place) -> None:
        share = self._shares.get(place.tenant) or self._shares.setdefault(place.tenant, _Share())
        items = (share.started if place.started else share.new).setdefault(
            place.root, OrderedDict()
        )
        items[item] = None
        if place.first:
            items.move_to_end(item, last=False)
        share.count += 1

    def discard(self, item: T, place: Place) -> None:
        if (share := self._shares.get(place.tenant)) is None:
            return
        roots = share.started if place.started else share.new
        if item in (items := roots.get(place.root, OrderedDict())):
            del items[item]
            share.count -= 1
            if not items:
                del roots[place.root]
            if not share.count:
                del self._shares[place.tenant]

    def pop(self) -> T:
        tenant, share = self._shares.popitem(last=False)
        item = share.pop()
        if share.count:
            self._shares[tenant] = share
        return item

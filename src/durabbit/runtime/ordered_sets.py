"""Makes `asyncio.wait` and `as_completed` keep the order of their arguments, inside workflows only.

Both put their arguments in a set. Coroutines and plain futures hash by address, so that order would differ
from one replay to the next. A `gather` future takes the hash of its first task, for the sets that users make.
"""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Any


class _OrderedSet(set[Any]):
    def __init__(self, items: Iterable[Any]) -> None:
        self._rank = {item: rank for rank, item in enumerate(items)}
        super().__init__(self._rank)

    def add(self, item: Any) -> None:
        self._rank.setdefault(item, len(self._rank))
        super().add(item)

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=lambda item: self._rank.get(item, len(self._rank))))

    def pop(self) -> Any:
        if not self:
            raise KeyError("pop from an empty set")
        self.remove(first := next(iter(self)))
        return first


def install(loop_type: type) -> None:
    def new_set(items: Iterable[Any] = ()) -> set[Any]:
        return _OrderedSet(items) if isinstance(asyncio._get_running_loop(), loop_type) else set(items)

    def hash_of(gathering: Any) -> int:
        in_workflow = isinstance(gathering.get_loop(), loop_type)
        return hash(gathering._children[0]) if in_workflow else object.__hash__(gathering)

    vars(asyncio.tasks)["set"] = new_set
    vars(asyncio.tasks)["_GatheringFuture"].__hash__ = hash_of

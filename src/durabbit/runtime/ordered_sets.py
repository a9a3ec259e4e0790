"""Makes `asyncio.wait` and `as_completed` keep the order of their arguments, inside workflows only.

Both put their arguments in a set. Coroutines and `gather` futures hash by address, so that order would
differ from one replay to the next.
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


def install(loop_type: type) -> None:
    def new_set(items: Iterable[Any] = ()) -> set[Any]:
        return _OrderedSet(items) if isinstance(asyncio._get_running_loop(), loop_type) else set(items)

    vars(asyncio.tasks)["set"] = new_set

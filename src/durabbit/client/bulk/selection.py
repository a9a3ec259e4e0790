"""Which runs a bulk job is for."""

import asyncio
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeAlias

from durabbit.client.bulk import families
from durabbit.client.bulk.actions import BulkAction
from durabbit.client.bulk.rules import RULES, Chosen, Rule
from durabbit.client.search import listing
from durabbit.client.search.filters import RunFilter
from durabbit.connection.connection import Connection
from durabbit.errors import ConfigurationError
from durabbit.values import OPEN_STATUSES, identifier, quoted

MAX_RUNS = 200_000
_LOOKED_UP_AT_ONCE = 500


class _OneRun(Protocol):
    """Such as a `RunInfo` or a `BulkOutcome`."""

    @property
    def id(self) -> str: ...
    @property
    def run_id(self) -> str: ...


Runs: TypeAlias = Iterable[str | tuple[str, str] | _OneRun]
"""Each is an id, for its latest run; an id with a run id; or whatever has both, such as a `RunInfo`."""


class Selection:
    """A request for runs. They are read once, and then fixed by their run ids."""

    def __init__(self, connection: Connection, rule: type[Rule], text: str, request: object) -> None:
        self._connection, self._rule = connection, rule
        self.text = text
        self.digest = hashlib.sha256(repr(request).encode()).hexdigest()[:32]
        self._runs: list[Chosen] | None = None

    async def runs(self) -> list[Chosen]:
        """The runs, each once, in the order in which they are touched."""
        if self._runs is None:
            runs, first = await self._read(), self._rule.first
            if first and len(runs) > 1:
                runs = await families.ordered(self._connection, runs, children_first=first == "children")
            self._runs = runs
        return self._runs

    async def _read(self) -> list[Chosen]:
        raise NotImplementedError


class Listed(Selection):
    """The runs that a caller has named, in its order."""

    def __init__(self, connection: Connection, runs: Runs, rule: type[Rule]) -> None:
        if isinstance(runs, str | bytes | Mapping) or not isinstance(runs, Iterable):
            raise ConfigurationError(f"runs must be a list of runs or of their ids, not {quoted(runs)}")
        self._named: dict[tuple[str, str | None], None] = {}
        for each in runs:
            self._named[_named(each)] = None
            _check_size(len(self._named))
        super().__init__(connection, rule, "a list of runs", sorted(self._named, key=str))

    async def _read(self) -> list[Chosen]:
        found: list[Chosen] = []
        named = [*self._named]
        for first in range(0, len(named), _LOOKED_UP_AT_ONCE):
            found += await asyncio.gather(
                *(self._fixed(*each) for each in named[first : first + _LOOKED_UP_AT_ONCE])
            )
        return [*dict.fromkeys(found)]

    async def _fixed(self, id: str, run_id: str | None) -> Chosen:
        if run_id is None and (latest := await self._connection.find(id)):
            run_id = latest.run_id
        return Chosen(id, run_id or "")


class Matching(Selection):
    """The runs that match a filter, newest first. For an action on open runs, only those are looked at."""

    def __init__(self, connection: Connection, wanted: RunFilter, rule: type[Rule]) -> None:
        self._wanted = wanted
        typed = wanted.typed()
        request = typed | wanted.as_given | {"labels": str(sorted(wanted.labels.items()))}
        words = ", ".join(f"{name}: {text}" for name, text in typed.items()) or "all runs"
        super().__init__(connection, rule, words, request)

    async def _read(self) -> list[Chosen]:
        among = OPEN_STATUSES if self._rule.is_for_open_runs and self._wanted.status is None else None
        found: dict[str, str] = {}
        async for run in listing.runs(self._connection, self._wanted, among=among):
            if self._rule.selects(run):
                found[run.run_id] = run.id
                _check_size(len(found))
        return [Chosen(found[run_id], run_id) for run_id in sorted(found, reverse=True)]


def select(
    connection: Connection, action: BulkAction, runs: Runs | None, everything: bool, wanted: RunFilter
) -> Selection:
    """What a caller's arguments select. No filter never means all runs."""
    if not isinstance(action, BulkAction):
        raise ConfigurationError(f"expected an action such as BulkAction.reset(), not {quoted(action)}")
    if (runs is not None) == (bool(wanted) or everything is True):
        raise ConfigurationError("give either a list of runs, or else filters or everything=True")
    rule = RULES[action.name]
    return Matching(connection, wanted, rule) if runs is None else Listed(connection, runs, rule)


def _named(run: Any) -> tuple[str, str | None]:
    if isinstance(run, str):
        return identifier(run, "a run's id"), None
    pair = (run.id, run.run_id) if hasattr(run, "id") and hasattr(run, "run_id") else run
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ConfigurationError(f"expected an id, an id with its run id, or a RunInfo, not {quoted(run)}")
    return identifier(pair[0], "a run's id"), pair[1] and identifier(pair[1], "a run id").lower()


def _check_size(runs: int) -> None:
    if runs > MAX_RUNS:
        raise ConfigurationError(
            f"a bulk job takes at most {MAX_RUNS:,} runs, and more are selected, so nothing was changed. "
            "Divide them, such as by when they started."
        )

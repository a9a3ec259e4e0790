"""All that the checker goes by: what a store holds, and the ledger, arranged for look-up."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace

import msgspec

from durabbit.connection import task_specs
from durabbit.connection.messages import Answer
from durabbit.connection.routes import KEYED, Route
from durabbit.history import contents
from durabbit.history import events as ev
from durabbit.operations import large_values
from durabbit.ports import store as port
from durabbit.ports.locks import LockRequest
from tests.simulation import contenders
from tests.simulation.fleet import Fleet
from tests.simulation.ledger import Began, Called, Disturbed, Ended, Leased, Told, Tried
from tests.simulation.rules.common import ROUNDING, plain

_PAGE = 500


@dataclass
class Record:
    """One run, as it is stored."""

    row: port.StoredRun
    events: list[ev.Event]
    inbox: list[ev.Event]
    tasks: list[port.Task]
    locks: list[LockRequest] = field(default_factory=list)
    outcome: ev.Event | None = None
    exported: list[ev.Event] = field(default_factory=list)
    """The events with only the references to their calls' large arguments. The others have every value."""
    used_values: set[str] = field(default_factory=set)
    stored_values: set[str] = field(default_factory=set)
    """The digests of the large values that its rows use, and of those that the store has for it."""
    stream: list[dict] = field(default_factory=list)
    """The items of its stream, each with the fields of a `StreamItem`."""

    @cached_property
    def histories(self):
        return histories_in(self.events)

    def all(self, kind):
        return [event for event in (*self.events, *self.inbox) if isinstance(event, kind)]


@dataclass
class Effect:
    """One execution of an activity. `first` and `last` are its positions in the ledger."""

    began: Began
    first: int
    last: float = math.inf
    told: Told | None = None
    ended: Ended | None = None
    leases: list[Leased] = field(default_factory=list)
    """Those that its process had been given for its task when it began. Real servers leave it empty."""

    @property
    def task(self):
        """The key of a chunk's item is its task's id and its index."""
        return ":".join(self.began.key.split(":")[:2])

    @property
    def undisturbed_until(self):
        """When it was told to stop, or ended."""
        return entry.at if (entry := self.told or self.ended) else math.inf


@dataclass
class Evidence:
    runs: list[Record]
    entries: list
    lease: float
    """The workers' setting."""
    delivery: float
    """The seconds within which a cancellation must reach an attempt on a worker that nothing disturbs."""
    promptness: float | None = None
    """Given if there was no fault at all: the seconds within which a run must see what happens to it."""
    slots_abound: bool = False
    """Whether no attempt had to wait for a slot."""
    clock_stepped: bool = False
    """Whether the store's clock has been set forward or back."""
    stalled: bool = False
    """Whether a replay has been made to fail."""
    only_deploys: bool = False
    """Whether there was no fault but that builds came and went."""
    queued: dict[str, int] = field(default_factory=dict)
    """How many messages each of the broker's queues still holds."""
    stray_owners: list[str] = field(default_factory=list)
    """The owners of large values that are no run and no schedule."""
    lanes_left: list[str] = field(default_factory=list)
    """The limiters that still have rows for their keys."""

    def __post_init__(self):
        self.fleet = Fleet(self.entries)
        self.was_reset = {event.source for record in self.runs for event in record.all(ev.RunReset)}
        # A run that was reset begins with a copy, to which most rules do not apply.
        self.records = [record for record in self.runs if not record.all(ev.RunReset)]
        self.by_run_id = {record.row.run_id: record for record in self.runs}
        self.by_id = _grouped(sorted(self.records, key=lambda each: each.row.generation), lambda r: r.row.id)
        self.calls = _grouped((each for each in self.entries if isinstance(each, Called)), lambda c: c.id)
        self.disturbances = sorted(
            (each for each in self.entries if isinstance(each, Disturbed)), key=lambda each: each.at
        )
        self.leases = _grouped((each for each in self.entries if isinstance(each, Leased)), lambda e: e.task)
        effects, given = {}, defaultdict(list)
        for position, entry in enumerate(self.entries):
            if isinstance(entry, Began):
                effects[entry.effect] = effect = Effect(entry, position)
                effect.leases += given[effect.task, entry.process]
            elif isinstance(entry, Leased):
                given[entry.task, entry.holder].append(entry)
            elif isinstance(entry, Told):
                effects[entry.effect].told = entry
            elif isinstance(entry, Ended):
                effects[entry.effect].ended, effects[entry.effect].last = entry, position
        self.effects = effects
        self.effects_by_key = _grouped(effects.values(), lambda effect: effect.began.key)
        self.effects_by_task = _grouped(effects.values(), lambda effect: effect.task)

    def disturbances_of(self, effect, until):
        began = effect.began
        return [
            each for each in self.disturbances if each.covers(began.process, began.at - self.lease, until)
        ]

    def lost_trials(self, run_id, until):
        """The trials of a run whose workers a fault has met since."""
        return [
            trial
            for trial in self.entries
            if isinstance(trial, Tried) and trial.run_id == run_id and trial.at <= until
            if any(each.covers(trial.worker, trial.at, until) for each in self.disturbances)
        ]

    def may_have_lost_lease(self, effect, until):
        """The manual promises nothing of such an attempt, other than that its result is refused.

        Its lease must have run out at the store by `until`, and faults must explain that.
        """
        return self._lease_ends(effect) <= until + ROUNDING and self._was_disturbed_for_long(effect, until)

    def _lease_ends(self, effect):
        """An attempt runs under its process's latest claim, unless that froze and claimed the task again."""
        leases = effect.leases if self.may_have_begun_blindly(effect) else effect.leases[-1:]
        return min((lease.until for lease in leases), default=-math.inf)

    def _was_disturbed_for_long(self, effect, until):
        """A lease is renewed when a third of it has passed, so it outlasts brief faults."""
        return sum(each.seconds for each in self.disturbances_of(effect, until)) > self.lease / 2

    def may_have_begun_blindly(self, effect):
        """A process can be frozen between its last look at a lease and the activity's first line."""
        began = effect.began
        blinding = (each for each in self.disturbances if not each.only_cut_off)
        return any(each.covers(began.process, began.at - self.lease, began.at) for each in blinding)

    def deadline_to_tell(self, effect, since):
        """News must reach the attempt in the first stretch for which its worker is left alone."""
        since = max(since, effect.began.at)
        for each in self.disturbances:
            if each.covers(effect.began.process, since, since + self.delivery):
                since = math.inf if each.until is None else each.until + self.lease / 3
        return since + self.delivery

    def was_calm(self, since, until):
        return not any(each.covers(each.victim, since, until) for each in self.disturbances)

    def met_no_fault(self, since, until):
        """Unlike in `was_calm`, a death counts only at its moment."""
        return not any(each.at <= until and since <= (each.until or each.at) for each in self.disturbances)


def histories_in(events):
    starts = [index for index, event in enumerate(events) if isinstance(event, ev.RunStarted)]
    return [events[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


async def read_records(store, app, status=None, archive=None):
    """`archive` has every large value that was ever written. Without it, calls have only references."""
    records, before = [], None
    filters = {"status": status, "workflow": None, "limit": _PAGE}
    while rows := await store.runs(app.name, before=before, **filters):
        before = rows[-1].run_id
        for loaded in await store.load([(row.run_id, -1) for row in rows]):
            events, inbox = [*map(ev.decode, loaded.events)], [*map(ev.decode, loaded.inbox)]
            tasks, locks = await store.tasks(loaded.run.run_id), await store.lock_requests(loaded.run.run_id)
            outcome = loaded.run.outcome and ev.decode(loaded.run.outcome)
            records.append(record := Record(loaded.run, events, inbox, tasks, locks, outcome, events))
            record.stream = await _read_stream(store, loaded.run.run_id)
            if (archive and archive.bodies) or any(map(_names_large, (*loaded.events, *loaded.inbox))):
                await _add_large_values(store, record, archive)
    return records[::-1]


def _names_large(body):
    return large_values.MARK in body


async def _add_large_values(store, record, archive):
    async def at_once():
        pass

    run_id, keys = record.row.run_id, await store.keys(record.row.run_id)
    uses = [each for each in (*record.events, *record.inbox) if not isinstance(each, ev.Call)]
    uses += [
        msgspec.json.decode(keys[key], type=Answer) for key in keys if key.startswith("update/") and keys[key]
    ]
    jobs = [task_specs.read_spec(task.body).job for task in record.tasks]
    uses += [job.outcome if isinstance(job, task_specs.CloseTask) else job for job in jobs]
    record.used_values = {each.digest for each in contents.references_in(uses).values()}
    named = {each.digest for each in contents.references_in(record.events).values()} | record.used_values
    record.stored_values = {
        *await store.large_values(run_id, sorted(named.union(archive.bodies if archive else ())))
    }

    reader = SimpleNamespace(store=archive or store, max_payload=math.inf, give_way=at_once, encryption=None)
    not_calls = contents.references_in(
        [None if isinstance(each, ev.Call) else each for each in record.events]
    )
    record.exported = await large_values.whole(reader, run_id, record.events, not_calls)
    record.events = [await large_values.whole_if_kept(reader, run_id, each) for each in record.exported]
    record.inbox, record.outcome = await large_values.whole(reader, run_id, [record.inbox, record.outcome])


async def _read_stream(store, run_id):
    """From the rows, with none of the client's code."""
    [page] = await store.read_streams([(run_id, "words", 0)], 10**6, 10**9)
    rows = [(each.offset, plain(each.body), each.replaces_from) for each in page.items]
    if page.closed and page.replaces_from:
        rows.append((page.length + 1, {"empty": True}, page.replaces_from))
    usual = {"value": "", "writer": "workflow", "empty": False}
    return [
        usual
        | body
        | {"offset": offset, "replaces_from": first, "restarts": bool(first or body.get("restarts"))}
        for offset, body, first in rows
    ]


async def is_settled(store, app):
    """Whether every run has closed and every task and lock has gone."""
    for status in ("running", "paused", "stalled"):
        if await store.runs(app.name, status=status, workflow=None, before=None, limit=1):
            return False
    keyed = (Route(app.name, "default", KEYED, name) for name in ("keyed", "metered"))
    if any(each.has_work for each in await store.survey({str(route): route.limiter for route in keyed})):
        return False
    names = [name for pair in contenders.PAIRS for name in pair]
    return not (
        await store.task_routes(app.name) or any([await store.lock_line(app.name, name, 1) for name in names])
    )


def _grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)

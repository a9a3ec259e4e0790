"""Checks whether an app's store, workers, broker and queues are as they should be."""

import shlex
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from enum import StrEnum

from durabbit.cli import text
from durabbit.cli.text import counted
from durabbit.client import crons, queues, schedules
from durabbit.client.queues import QueueInfo
from durabbit.connection import messages, routes
from durabbit.connection.connection import Connection
from durabbit.connection.routes import Route
from durabbit.definitions.catalog import Catalog
from durabbit.errors import Error
from durabbit.history.chunks import PART_WORKFLOW
from durabbit.operations.builds import NO_NAME, Survey, quoted
from durabbit.ports.inspection import (
    BrokerReport,
    InspectableStore,
    InspectableTransport,
    QueueReport,
    StoreReport,
)
from durabbit.values import Status

_OVERDUE_SECONDS = 60
_COUNTED = 1000


class Verdict(StrEnum):
    """How a check has turned out."""

    OK = "ok"
    WARNING = "warning"
    FAILURE = "failure"


@dataclass(frozen=True)
class Check:
    """One line of the doctor's report."""

    subject: str
    verdict: Verdict
    message: str


async def examine(catalog: Catalog, connection: Connection) -> list[Check]:
    """Make all the checks. One server that is away does not hide the state of the other."""
    served: set[Route] = set()
    found = await _until_failure("store", _store(catalog, connection, served))
    return found + await _until_failure("broker", _broker(catalog, connection, served))


async def _until_failure(subject: str, checks: AsyncIterator[Check]) -> list[Check]:
    found = []
    try:
        async for check in checks:
            found.append(check)
    except Exception as error:
        cause = str(error) if isinstance(error, Error) else text.unexpected(error)
        found.append(Check(subject, Verdict.FAILURE, text.without_passwords(cause)))
    return found


async def _store(catalog: Catalog, connection: Connection, served: set[Route]) -> AsyncIterator[Check]:
    """Adds to `served` what the live workers know."""
    store = connection.store
    try:
        report = await store.inspect() if isinstance(store, InspectableStore) else None
        if report:
            yield _schema(report)
            for hazard in report.hazards:
                yield Check("store", Verdict.WARNING, hazard)
            if report.version != report.latest:
                return  # Opening it would migrate it.
        connection.identity = await store.open()
        if not report:
            yield Check("store", Verdict.OK, "It answers.")
        served.update(map(Route.parse, await connection.served_routes()))
        for check in _workers(catalog, len(await store.workers(connection.app)), served):
            yield check
        for check in _builds(await Survey.read(connection)):
            yield check
        yield await _stalled(connection)
        for check in _backlog(await queues.listed(connection)):
            yield check
        async for schedule in schedules.listed(connection):
            for note in [schedule.error] if schedule.error else schedule.notes:
                yield Check("schedule", Verdict.WARNING, f"{schedule.id!r}: {note}")
        for series in await crons.listed(connection):
            for note in series.notes:
                yield Check("cron", Verdict.WARNING, f"{series.run.id!r}: {note}")
    finally:
        await store.close()


def _schema(report: StoreReport) -> Check:
    has = f"{report.server} has schema version {report.version}"
    if report.version == report.latest:
        return Check("store", Verdict.OK, f"{has}, the latest.")
    if report.version > report.latest:
        return Check("store", Verdict.FAILURE, f"{has}, and this durabbit knows {report.latest}. Upgrade it.")
    if report.version == 0:
        return Check(
            "store",
            Verdict.FAILURE,
            f"{report.server} has no tables. Check the URL, or run `durabbit migrate`.",
        )
    return Check("store", Verdict.FAILURE, f"{has}, not {report.latest}. Run `durabbit migrate`.")


def _defined(catalog: Catalog) -> Iterator[Route]:
    for kind, definitions in (routes.RUNS, catalog.workflows), (routes.ACTIVITIES, catalog.activities):
        for name, definition in definitions.items():
            yield Route(catalog.app, definition._settings_.queue, kind, name)


def _workers(catalog: Catalog, alive: int, served: set[Route]) -> Iterator[Check]:
    if not alive:
        yield Check(
            "workers", Verdict.FAILURE, f"App {catalog.app!r} has no worker. Start `durabbit worker`."
        )
        return
    yield Check("workers", Verdict.OK, f"{counted(alive, 'worker')} alive.")
    # The parts of a batch go to their parent's queue.
    unknown = sorted(each for each in set(_defined(catalog)) - served if each.name != PART_WORKFLOW)
    for queue in sorted({each.queue for each in unknown}):
        names = ", ".join(repr(each.name) for each in unknown if each.queue == queue)
        advice = f"Start one with this code and --queue {queue}."
        yield Check("workers", Verdict.WARNING, f"No worker knows {names} on queue {queue!r}. {advice}")


def _builds(survey: Survey) -> Iterator[Check]:
    for name in survey.known:
        stranded = [
            each for each in survey.counts_needing(name) if not survey.fleet.addresses(name, each.route)
        ]
        if runs := sum(each.count for each in stranded):
            yield Check(
                "builds",
                Verdict.WARNING,
                f"Build {quoted(name)} is needed by {counted(runs, 'run')} that no worker of it serves. "
                f"Start one, or see why with `durabbit builds runs {shlex.quote(name or NO_NAME)}`.",
            )


async def _stalled(connection: Connection) -> Check:
    stalled = await connection.store.runs(
        connection.app, status=Status.STALLED, workflow=None, before=None, limit=_COUNTED
    )
    if stalled:
        advice = "See `durabbit list --status stalled`."
        return Check("runs", Verdict.WARNING, f"{_at_least(len(stalled), 'run')} stalled. {advice}")
    return Check("runs", Verdict.OK, "None is stalled.")


def _backlog(found: list[QueueInfo]) -> Iterator[Check]:
    late = [
        (queue.name, work)
        for queue in found
        for work in queue.work
        if work.backlog and work.oldest_age >= _OVERDUE_SECONDS
    ]
    for queue, work in late:
        advice = (
            "Add workers, unless a limit or a rate holds it back" if work.workers else "No worker knows it"
        )
        state = f"{work.name!r} on queue {queue!r} has a backlog of {work.backlog}{'+' * work.is_capped}"
        yield Check(
            "backlog", Verdict.WARNING, f"{state}, which has waited {work.oldest_age:.0f} s. {advice}."
        )
    if not late:
        yield Check("backlog", Verdict.OK, f"Nothing has waited for a worker for {_OVERDUE_SECONDS} s.")


def _at_least(number: int, noun: str) -> str:
    return f"At least {counted(number, noun)}" if number >= _COUNTED else counted(number, noun)


async def _broker(catalog: Catalog, connection: Connection, served: set[Route]) -> AsyncIterator[Check]:
    transport = connection.transport
    if isinstance(transport, InspectableTransport):
        report = await transport.inspect(
            sorted({each.transport_queue for each in {*served, *_defined(catalog)}})
        )
        yield Check("broker", Verdict.OK, f"{report.server} answers.")
        for check in _queues(report, served):
            yield check
        return
    try:
        await transport.open()
        await transport.send(transport.address, messages.pack(connection.identity, []), {})
    finally:
        await transport.close()
    yield Check("broker", Verdict.OK, "The transport takes messages. It has no way to show its queues.")


def _queues(report: BrokerReport, served: set[Route]) -> Iterator[Check]:
    # A worker with no free slot stops consuming activities, so only a queue of runs must have a consumer.
    consumed = {each.transport_queue for each in served if each.kind in routes.OF_RUNS}
    elsewhere = "Its workers have another broker, or cannot reach this one."
    for key in sorted({each.transport_queue for each in served} - report.queues.keys()):
        yield Check("queue", Verdict.FAILURE, f"{key} does not exist. {elsewhere}")
    for key, queue in report.queues.items():
        waiting, listening = counted(queue.messages, "message"), counted(queue.consumers, "consumer")
        state = f"{queue.name} has {waiting} and {listening}."
        if queue.conflict:
            yield _conflict(queue)
        elif key in consumed and not queue.consumers:
            yield Check("queue", Verdict.FAILURE, f"{state} {elsewhere}")
        else:
            yield Check("queue", Verdict.OK, state)
    if (dead := report.dead_letters) and dead.conflict:
        yield _conflict(dead)
    elif dead and dead.messages:
        advice = "The workers' logs say why. No run depends on them."
        yield Check(
            "queue",
            Verdict.WARNING,
            f"{dead.name} has {counted(dead.messages, 'unusable message')}. {advice}",
        )
    if (parked := report.parked) and parked.messages:
        advice = "Each has its reason in a header. Publish it to its first queue to try it again."
        state = f"{parked.name} has {counted(parked.messages, 'message')} that started or signalled no run."
        yield Check("queue", Verdict.WARNING, f"{state} {advice}")


def _conflict(queue: QueueReport) -> Check:
    advice = "Delete it, which loses no work, and the workers make it again."
    return Check("queue", Verdict.FAILURE, f"{queue.name} was declared otherwise: {queue.conflict}. {advice}")

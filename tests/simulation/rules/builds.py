"""In a deploy, each run and each task gets code that can take it, and the operator is told the truth."""

import math
from collections import Counter

from durabbit.connection.routes import Route
from durabbit.history import events as ev
from durabbit.history import stalls
from durabbit.worker.builds.offers import PATIENCE
from durabbit.worker.builds.watch import PERIOD
from tests.simulation import shipments
from tests.simulation.ledger import Balked, Counted
from tests.simulation.rules.common import closed_by, effects_of, rule

_MOST_TRIES = 3
"""A worker's judge may try a run beside one of its steps, and the store may lose a verdict."""


def _queue_of(record):
    return Route.parse(record.row.route).queue


def _is_pinned(record):
    return shipments.WORKFLOWS.get(record.row.workflow, False)


def _history_at(record, seq):
    """The run's current history when it had `seq` events."""
    base = max(index for index, event in enumerate(record.events[:seq]) if isinstance(event, ev.RunStarted))
    return record.events[base:seq]


def _owner_at(evidence, record, seq):
    """The build that had taken the latest step of that history, if any had."""
    base = seq - len(_history_at(record, seq))
    steps = evidence.fleet.steps[record.row.run_id]
    return next((each.build for each in reversed(steps) if each.events and base < each.seq < seq), None)


def _can_take(evidence, record, seq, build):
    if _is_pinned(record) and (owner := _owner_at(evidence, record, seq)):
        return build == owner
    return shipments.can_replay(build, _history_at(record, seq))


def could_answer(evidence, record, query):
    """Whether a build that every worker knew of could take each history that the query may have met."""
    since = query.since - (evidence.delivery if evidence.only_deploys else PERIOD + evidence.lease)
    steps = [each for each in evidence.fleet.steps[record.row.run_id] if each.at <= query.at]
    seqs = [1, *(each.seq + each.events for each in steps)][sum(each.at < query.since for each in steps) :]
    return any(
        all(_can_take(evidence, record, seq, build) for seq in seqs)
        for build in evidence.fleet.surely_live(_queue_of(record), since, query.at)
    )


def _moves(evidence):
    """Each step that another build has taken than the one before it in its history, with that build."""
    for record in evidence.runs if evidence.fleet.builds[1:] else ():
        for step in evidence.fleet.steps[record.row.run_id]:
            if step.events and (owner := _owner_at(evidence, record, step.seq)) not in (None, step.build):
                yield record, step, owner


def _stalls(evidence):
    """Each stall that the simulation has not staged, with the time of the run's next step."""
    for record in evidence.runs:
        steps = evidence.fleet.steps[record.row.run_id]
        for step in steps if record.row.workflow in shipments.WORKFLOWS or not evidence.stalled else ():
            if step.stall and not step.stall.startswith(stalls.KILLING):
                later = (each.at for each in steps if each.events and each.seq >= step.seq)
                yield record, step, next(later, math.inf)


@rule
def no_run_stalls_while_a_build_can_take_it(evidence):
    """From the worker's claim to its commit. So a stale view of the fleet is no excuse."""
    for record, step, _ in _stalls(evidence):
        for build in evidence.fleet.surely_live(_queue_of(record), step.since, step.at):
            if _can_take(evidence, record, step.seq, build):
                yield record.row.id, f"{build} could take it, yet there is {step}"


@rule
def a_stalled_run_goes_on_when_a_build_appears(evidence):
    """A killed worker may hold the run for a lease, or seem to be its build's."""
    for record, step, over in _stalls(evidence):
        for build, began, ended in evidence.fleet.spans(_queue_of(record)):
            since = max(began, step.at)
            deadline = since + PERIOD + evidence.lease
            is_late = deadline < min(over, ended) and evidence.met_no_fault(since, deadline)
            if is_late and _can_take(evidence, record, step.seq, build):
                yield record.row.id, f"{build} has lived since {began}, and {step} held until {over}"


@rule
def no_run_moves_back_while_its_build_lives(evidence):
    fleet = evidence.fleet
    for record, step, owner in _moves(evidence):
        is_older = fleet.is_older(step.build, owner, fleet.known_since(step.worker, step.since), step.at)
        if is_older and owner in fleet.surely_live(_queue_of(record), step.since, step.at):
            yield record.row.id, f"{owner} lived, yet there is {step}"


@rule
def a_pinned_run_stays(evidence):
    for record, step, owner in _moves(evidence):
        if _is_pinned(record):
            yield record.row.id, f"it was pinned to {owner}, yet there is {step}"


@rule
def a_history_begins_on_the_newest_build(evidence):
    """That of a new run, or of one that has continued, pinned or not, if nothing takes capacity away.

    A run that was offered to a worker which is stopping or dead stays where it is, so as to wait only once.
    """
    fleet = evidence.fleet
    for record in evidence.runs if evidence.only_deploys and evidence.slots_abound else ():
        for step in fleet.steps[record.row.run_id]:
            is_first = step.events and len(_history_at(record, step.seq)) == 1
            if is_first and evidence.met_no_fault(step.since - evidence.lease - 2 * PATIENCE, step.at + 1):
                since = fleet.known_since(step.worker, step.since)
                for build in fleet.surely_live(_queue_of(record), since, step.at):
                    if fleet.is_older(step.build, build, since, step.at):
                        yield record.row.id, f"{build} was newer, yet there is {step}"


@rule
def a_run_that_stays_behind_is_left_alone(evidence):
    """Only a run that no build can take is tried again and again, or a closed one, for each query."""
    tries = Counter()
    for entry in (each for each in evidence.entries if isinstance(each, Balked)):
        if closed_by(record := evidence.by_run_id[entry.run_id], entry.at):
            continue
        live = evidence.fleet.surely_live(_queue_of(record), entry.at - evidence.lease, entry.at)
        if record.row.workflow in shipments.WORKFLOWS and _owner_at(evidence, record, entry.seq) in live:
            base = entry.seq - len(_history_at(record, entry.seq))
            tries[record.row.id, base, entry.process] += 1
    for (id, base, worker), count in tries.items():
        if count > _MOST_TRIES:
            yield id, f"{worker} has failed {count} times to replay the history that begins at {base}"


@rule
def no_task_goes_to_older_code(evidence):
    """Unless no build that is new enough lives, or the worker could not yet know of one."""
    fleet = evidence.fleet
    for record in evidence.records if fleet.builds[1:] else ():
        for step in fleet.steps[record.row.run_id]:
            new_enough = fleet.builds[fleet.builds.index(step.build) :]
            for call in record.events[step.seq : step.seq + step.events]:
                for effect in effects_of(evidence, record, call.number) if _is_activity(call) else ():
                    worker, claimed = effect.began.process, effect.leases[-1].at
                    if fleet.build_of.get(worker, step.build) not in new_enough:
                        since = fleet.known_since(worker, claimed)
                        if able := {*new_enough} & {*fleet.surely_live(call.queue, since, effect.began.at)}:
                            yield record.row.id, f"{step.build} called, {able} lived, and {effect.began} ran"


def _is_activity(event):
    return isinstance(event, ev.ActivityScheduled)


@rule
def no_argument_is_refused_or_dropped(evidence):
    """Whichever builds live, since a call that none can decode must wait."""
    for record in (each for each in evidence.runs if each.row.workflow in shipments.WORKFLOWS):
        for event in record.all(ev.ActivityAttemptFailed | ev.ActivityGaveUp):
            if event.failure.type != "WorkerLost":
                yield record.row.id, f"it has {event}"
        for call in (each for each in record.all(ev.ActivityScheduled) if each.name in shipments.CARRIERS):
            sent = shipments.extras_of(shipments.origin_of(call)[1])
            for effect in effects_of(evidence, record, call.number):
                if effect.began.label.split()[1:] != sent:
                    yield record.row.id, f"it sent {sent}, yet there is {effect.began}"


@rule
def a_needed_build_is_counted(evidence):
    """Of the runs that took no step while it was counted, each that no newer build could take is in it."""
    fleet = evidence.fleet
    for count in (each for each in evidence.entries if isinstance(each, Counted)):
        needed = Counter()
        for record in (each for each in evidence.runs if not closed_by(each, count.at)):
            steps = [each for each in fleet.steps[record.row.run_id] if each.events and each.at <= count.at]
            if not steps or steps[-1].at >= count.since:
                continue
            seq = steps[-1].seq + steps[-1].events
            if owner := _owner_at(evidence, record, seq):
                # A clock that is set back brings lapsed registrations back.
                since = -math.inf if evidence.clock_stepped else count.since
                needed[owner] += not any(
                    _can_take(evidence, record, seq, build)
                    for build in fleet.perhaps_live(_queue_of(record), since, count.at)
                    if build != owner and not fleet.is_older(build, owner, count.since, count.at)
                )
        for build, runs in needed.items():
            if count.needed_by.get(build, 0) < runs:
                yield "", f"{runs} runs needed {build}, yet there is {count}"

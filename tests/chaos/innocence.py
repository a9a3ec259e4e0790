"""What the generated runs may suffer from their neighbours. A blocked loop is no excuse here."""

import math
from collections import Counter
from itertools import pairwise

from durabbit.connection.task_specs import task_id
from durabbit.history import events as ev
from tests.simulation.invariants import Violation

MOST_CHARGES = 2
"""One for a worker that was lost, and one for a second fault that meets the retry."""


def violations(evidence):
    return [
        Violation(rule.__name__, *breach)
        for rule in (no_activity_repeats_without_cause, no_innocent_is_charged_again_and_again)
        for breach in rule(evidence)
    ]


def _failed_attempts(evidence):
    for record in evidence.runs:
        for event in record.all(ev.ActivityAttemptFailed | ev.ActivityGaveUp):
            yield record, task_id(record.row.run_id, event.number), event


def no_activity_repeats_without_cause(evidence):
    """The earlier execution has failed by itself, or its worker was stopped, dead, frozen or cut off."""
    failed = {
        (task, event.attempt)
        for _, task, event in _failed_attempts(evidence)
        if isinstance(event, ev.ActivityAttemptFailed) and event.failure.type != "WorkerLost"
    }
    for key, effects in evidence.effects_by_key.items():
        for earlier, later in pairwise(effects) if key.count(":") == 1 else ():
            # A stop is noted only when the process has ended, which may be after the next execution began.
            is_released = earlier.told and earlier.told.reason == "shutdown"
            until = math.inf if is_released else later.began.at
            # A stall of its loop is the one disturbance that a worker notes itself.
            faults = [
                each for each in evidence.disturbances_of(earlier, until) if each.victim != each.process
            ]
            if (key, earlier.began.attempt) not in failed and not faults:
                yield later.began.id, f"{later.began} repeats {earlier.began}, which nothing had harmed"


def no_innocent_is_charged_again_and_again(evidence):
    charges = Counter(
        (record.row.id, task)
        for record, task, event in _failed_attempts(evidence)
        if event.failure.type == "WorkerLost"
    )
    for (id, task), count in charges.items():
        if count > MOST_CHARGES:
            yield id, f"task {task} was charged for {count} lost workers"

"""An activity runs as often as it should, and no more."""

import math
from itertools import pairwise

from durabbit.connection.task_specs import task_id
from durabbit.history import events as ev
from tests.simulation import programs, workflows
from tests.simulation.rules.common import ROUNDING, effects_of, plain, rule

_RETRIED = {"Planned", "AttemptTimeout", "HeartbeatTimeout", "WorkerLost"}


@rule
def no_recorded_activity_runs_again(evidence):
    for record in evidence.records:
        chunks = {call.number for call in record.all(ev.ActivityScheduled) if call.chunk}
        for end in record.all(ev.ActivityEnded):
            effects = effects_of(evidence, record, end.number)
            for effect in effects:
                handed_back = effect.told and effect.told.reason == "shutdown"
                if end.number not in chunks and effect.began.attempt > end.attempts + bool(handed_back):
                    yield record.row.id, f"{end.kind} after {end.attempts} attempts, yet {effect.began} ran"
                late = effect.began.at > (end.seen or end.at).timestamp() + evidence.delivery
                if late and not (evidence.may_have_begun_blindly(effect) or evidence.clock_stepped):
                    yield record.row.id, f"{effect.began} began after {end}"
            result = plain(end.result) if isinstance(end, ev.ActivityCompleted) else None
            if not isinstance(result, dict):
                continue
            recorded = evidence.effects.get(result["effect"])
            if recorded not in effects or not recorded.ended or recorded.began.attempt != end.attempts:
                yield record.row.id, f"no execution of call {end.number} gave {end}"
                continue
            for effect in effects:
                if effect.first > recorded.first and not evidence.may_have_lost_lease(
                    effect, effect.began.at
                ):
                    yield (
                        record.row.id,
                        f"{effect.began} ran after {recorded.began}, whose result is recorded",
                    )


@rule
def attempts_follow_the_policy(evidence):
    for record in evidence.records:
        allowed = {call.number: _attempts_allowed(call) for call in record.all(ev.ActivityScheduled)}
        for number, most in allowed.items():
            for effect in effects_of(evidence, record, number):
                if effect.began.attempt > most:
                    yield record.row.id, f"{effect.began} ran, and its policy stops after {most}"
        for end in record.all(ev.ActivityGaveUp):
            if end.failure.type in _RETRIED and end.attempts != allowed[end.number]:
                yield record.row.id, f"its policy allows {allowed[end.number]} attempts, yet it has {end}"


def _attempts_allowed(call):
    usual = programs.Work().attempts
    if call.name not in workflows.ACTIVITIES:
        return usual
    return plain(call.args[0 if call.chunk else 1]).get("attempts", usual)


@rule
def an_attempt_runs_once(evidence):
    """Only a shutdown, or a suspect's loss, leaves an attempt uncharged. A chunk's progress can be lost."""
    for key, effects in evidence.effects_by_key.items():
        for earlier, later in pairwise(effects) if key.count(":") == 1 else ():
            gone = any(each.until is None for each in evidence.disturbances_of(earlier, math.inf))
            handed_back = gone and earlier.undisturbed_until < math.inf
            if earlier.began.attempt == later.began.attempt and not (
                handed_back or _was_a_lost_suspect(evidence, earlier, later)
            ):
                yield later.began.id, f"{later.began} repeats {earlier.began}"


def _was_a_lost_suspect(evidence, earlier, later):
    """Whether the task had lost a worker before this execution, and then lost this one's too."""
    losses = [each.at for each in evidence.leases.get(earlier.task, ()) if each.taken_over]
    if not evidence.leases:  # Real servers do not show their leases.
        return earlier.began.attempt > 1 and evidence.may_have_lost_lease(earlier, later.began.at)
    return earlier.began.attempt > 1 and len([at for at in losses if at <= later.began.at]) >= 2


@rule
def attempts_do_not_overlap(evidence):
    for effects in evidence.effects_by_key.values():
        for earlier, later in pairwise(effects):
            excused = any(evidence.may_have_lost_lease(each, later.began.at) for each in (earlier, later))
            if earlier.last > later.first and not earlier.told and not excused:
                yield later.began.id, f"{later.began} began while {earlier.began} ran, untold"


@rule
def no_lease_is_taken_early(evidence):
    for task, leases in evidence.leases.items():
        for earlier, later in pairwise(leases):
            if later.taken_over and later.at < earlier.until - ROUNDING:
                yield task, f"{later} was given before the end of {earlier}"


@rule
def a_living_worker_loses_no_task(evidence):
    """A lost answer is no disturbance, so whatever it had won must be found, and nobody be charged."""
    for task, leases in evidence.leases.items():
        for earlier, later in pairwise(leases):
            since = earlier.at - evidence.lease
            disturbed = any(each.covers(earlier.holder, since, later.at) for each in evidence.disturbances)
            if later.taken_over and not disturbed:
                yield task, f"{earlier} ran out, although nothing disturbed its holder"


@rule
def an_attempt_that_lost_its_lease_is_told(evidence):
    for record in () if evidence.clock_stepped else evidence.records:
        for news in record.all(ev.ActivityAttemptFailed | ev.ActivityEnded):
            attempt, moment = getattr(news, "attempt", math.inf), news.at.timestamp()
            # A chunk goes on with its other items when one fails, so only a plain call's effects count.
            for effect in evidence.effects_by_key.get(task_id(record.row.run_id, news.number), ()):
                superseded = effect.began.attempt <= attempt and effect.began.at < moment
                if superseded and effect.undisturbed_until > evidence.deadline_to_tell(effect, moment):
                    yield record.row.id, f"{effect.began} ran on, untold, after {news}"


@rule
def fleet_limits_hold(evidence):
    """An attempt counts until it ends, unless it may have lost its lease or been given up."""
    running, starts = [], []
    for effect in (each for each in evidence.effects.values() if each.began.activity == "scarce"):
        now = effect.began.at
        running = [each for each in (*running, effect) if each.last > effect.first]
        running = [
            each
            for each in running
            if not (evidence.may_have_lost_lease(each, now) or (each.told and each.began.role != "work"))
        ]
        if len(running) > workflows.LIMIT:
            yield effect.began.id, f"{[each.began for each in running]} ran at once"
        if effect.began.key.count(":") == 1 and not (
            evidence.disturbances_of(effect, now) or evidence.clock_stepped
        ):
            starts.append(now)
            # The first of them may have come from the store more slowly than the last.
            for count, first in enumerate(reversed(starts[-3 * workflows.RATE :])):
                if count / workflows.RATE > now - first + 0.05 + evidence.delivery / 3:
                    yield effect.began.id, f"{count + 1} attempts began within {now - first:.3f} s"

"""The checker. Each rule reads the evidence, and yields a run's id and a sentence for each breach."""

import math
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import msgspec

import durabbit
import durabbit.testing
from durabbit.backend.tickets import task_id
from durabbit.history import events as ev
from tests.proof import stories, workflows

RULES = []

_ROUNDING = 1e-5
_SIGNALS = {"note", "poke", "release"}
_COMMANDS = {"book", "book_briefly"}
_RESULT_ERRORS = {
    "failed": "WorkflowFailed",
    "cancelled": "WorkflowCancelled",
    "terminated": "WorkflowTerminated",
    "timed_out": "WorkflowTimedOut",
}


class Violation(NamedTuple):
    rule: str
    id: str
    text: str

    def __str__(self):
        return f"{self.rule}: run {self.id!r}: {self.text}"


async def check(app, evidence):
    """Call it once `is_settled`, or when the time for that has run out."""
    violations = [Violation(rule.__name__, *breach) for rule in RULES for breach in rule(evidence)]
    for record in evidence.runs:
        try:
            await durabbit.testing.replay(app, record.events)
        except durabbit.NondeterminismError as error:
            violations.append(Violation("every_history_replays", record.row.id, str(error)))
    return violations


def rule(function):
    RULES.append(function)
    return function


def _repeated(values):
    return [value for value, count in Counter(values).items() if count > 1]


def _plain(raw):
    return msgspec.json.decode(raw)


def _calls(evidence, *verbs):
    """Each with the run that it went to."""
    for id, calls in evidence.calls.items():
        for record in evidence.by_id.get(id, [])[:1]:
            yield from ((record, call) for call in calls if call.verb in verbs)


def _effects(evidence, record, number):
    return evidence.effects_by_task.get(task_id(record.row.run_id, number), [])


# Runs


@rule
def every_run_closes(evidence):
    for record in evidence.runs:
        if record.outcome is None:
            yield record.row.id, f"it is still {record.row.status}. {record.row.stall or ''}"


@rule
def nothing_is_left(evidence):
    for record in evidence.runs:
        if record.outcome and record.tasks:
            yield record.row.id, f"it has closed, and left the tasks {[task.id for task in record.tasks]}"
    for queue, count in evidence.queued.items():
        if count:
            yield "", f"queue {queue} still holds {count} messages"


@rule
def runs_fail_only_as_planned(evidence):
    for record in evidence.runs:
        for failure in (event.failure for event in record.all(ev.RunFailed)):
            if record.row.workflow != workflows.scripted.name or "AssertionError" in failure.traceback:
                yield record.row.id, f"it failed with {failure.type}: {failure.message}\n{failure.traceback}"


@rule
def no_outcome_is_recorded_twice(evidence):
    for record in evidence.runs:
        for number in _repeated(event.number for event in record.all(ev.ActivityEnded)):
            yield record.row.id, f"activity {number} ended twice"
    for record in evidence.records:
        for kind in (ev.ChildStarted | ev.Refused | ev.Delivered, ev.ChildClosed, ev.Call):
            for number in _repeated(event.number for event in record.all(kind)):
                kinds = [event.kind for event in record.all(kind) if event.number == number]
                yield record.row.id, f"call {number} has {kinds}"
        chunks = {call.number for call in record.all(ev.ActivityScheduled) if call.chunk}
        attempts = [(event.number, event.attempt) for event in record.all(ev.ActivityAttemptFailed)]
        attempts += [(event.number, event.attempts) for event in record.all(ev.ActivityCompleted)]
        for number, attempt in _repeated(each for each in attempts if each[0] not in chunks):
            yield record.row.id, f"attempt {attempt} of call {number} ended twice"
        for number in _repeated(event.number for event in record.all(ev.TimerFired | ev.TimerCancelled)):
            yield record.row.id, f"timer {number} ended twice"
        for history in record.histories:
            if any(isinstance(event, ev.Ending) for event in history[:-1]):
                yield record.row.id, "a history goes on after its ending"


@rule
def a_history_has_one_author(evidence):
    for record in evidence.runs:
        if len(record.events) != record.row.seq:
            yield record.row.id, f"it has {len(record.events)} events, and its row counts {record.row.seq}"
        for history in record.histories:
            if sum(isinstance(event, ev.RunEntered) for event in history) > 1:
                yield record.row.id, "its function was entered twice"


# Clients' calls


@rule
def a_start_makes_one_run(evidence):
    for id, calls in evidence.calls.items():
        made = len(evidence.by_id.get(id, []))
        if any(call.verb == "start" and not call.error for call in calls) and made != 1:
            yield id, f"its start was acknowledged, and it has {made} runs"
    for id, records in evidence.by_id.items():
        for parent in _repeated(record.events[0].parent for record in records):
            if parent:
                yield id, f"{parent} started it twice"


@rule
def a_child_is_the_one_its_parent_knows(evidence):
    for child in evidence.records:
        if (parent := child.events[0].parent) and not (record := evidence.by_run_id[parent.run_id]).all(
            ev.RunReset
        ):
            for reply in record.all(ev.ChildStarted | ev.Refused):
                if reply.number == parent.number and getattr(reply, "run_id", None) != child.row.run_id:
                    yield child.row.id, f"it is {child.row.run_id}, and its parent has {reply}"


@rule
def a_replacement_waits(evidence):
    for record in evidence.records:
        if (replaced := evidence.by_run_id.get(record.events[0].replaces)) and replaced.row.closed:
            for call in record.all(ev.ActivityScheduled):
                for effect in _effects(evidence, record, call.number):
                    if not _closed_by(replaced, effect.began.at):
                        yield record.row.id, f"{effect.began} ran before the run that it replaces had closed"


@rule
def a_result_is_the_outcome(evidence):
    for record, call in _calls(evidence, "result"):
        outcome = record.outcome
        stored = _plain(outcome.result) if isinstance(outcome, ev.RunCompleted) else None
        if (call.answer, call.error) != (stored, _RESULT_ERRORS.get(record.row.status)):
            yield call.id, f"its client got {call.error or call.answer}, and the store has {outcome}"
    for record in evidence.records:
        children = {event.number: event.run_id for event in record.all(ev.ChildStarted)}
        for closed in record.all(ev.ChildClosed):
            if (
                closed.number in children
                and closed.outcome != evidence.by_run_id[children[closed.number]].outcome
            ):
                yield record.row.id, f"child {closed.number} did not end in {closed.outcome}"


def _signals(events):
    return [
        _plain(each.value) for each in events if isinstance(each, ev.SignalReceived) and "." not in each.name
    ]


@rule
def a_signal_arrives_once(evidence):
    for record in evidence.records:
        for history in (*record.histories[:-1], [*record.histories[-1], *record.inbox]):
            for value in _repeated(_signals(history)):
                if value[:32] not in evidence.was_reset:  # A run that is reset sends its own again.
                    yield record.row.id, f"signal {value} is twice in one history"
        replies = {event.number: event for event in record.all(ev.Delivered | ev.Refused)}
        for sent in () if record.row.run_id in evidence.was_reset else record.all(ev.SignalSent):
            reply, value = replies.get(sent.number), _plain(sent.value)
            got = sum(value in _signals(each.all(ev.Event)) for each in evidence.by_id.get(sent.id, ()))
            if got > 1 or (reply and got != isinstance(reply, ev.Delivered)):
                yield record.row.id, f"signal {sent.number} ended in {reply}, and {got} runs got it"
    for record, call in _calls(evidence, "start"):
        if (
            call.value
            and record.row.workflow == "scripted"
            and call.value not in _signals(record.all(ev.Event))
        ):
            yield call.id, "the signal that went with its start is lost"
    for record, call in _calls(evidence, *_SIGNALS):
        value = workflows.RELEASE if call.verb == "release" else call.value
        if (value in _signals(record.all(ev.Event))) == bool(call.error):
            yield call.id, f"signal {value} was {call.error or 'acknowledged'}, which the history belies"


def _forgets(record):
    return record.events[0].retry or record.events[0].cron


@rule
def signals_are_received_in_order(evidence):
    """The code's own memory is the witness. What it has not received is still in the last history."""
    for record, last in _calls(evidence, "inspect"):
        if last.value or not isinstance(last.answer, dict) or _forgets(record):
            continue
        waiting = _signals([*record.histories[-1], *record.inbox])
        for verb in ("note", "poke"):
            sent = [call.value for call in evidence.calls[last.id] if call.verb == verb and not call.error]
            received = [
                value
                for value in last.answer[f"{verb}s"]
                if value not in (workflows.GREETING, workflows.RELEASE)
            ]
            if received != sent[: len(received)] or not set(sent) <= {*received, *waiting}:
                yield last.id, f"of {sent}, it received {received}, and its last history has {waiting}"


@rule
def a_query_sees_what_was_acknowledged(evidence):
    for record, query in _calls(evidence, "inspect"):
        if isinstance(query.answer, dict) and query.answer["listening"] and not _forgets(record):
            calls = evidence.calls[query.id]
            earlier = [
                each.value for each in calls[: calls.index(query)] if each.verb == "poke" and not each.error
            ]
            stopped = record.row.status in ("terminated", "timed_out")
            if not stopped and not set(earlier) <= set(query.answer["pokes"]):
                yield query.id, f"a query saw {query.answer['pokes']} after {earlier} were acknowledged"


@rule
def an_update_takes_effect_once(evidence):
    for record in evidence.records:
        for key in _repeated(event.key for event in record.all(ev.UpdateEnded)):
            yield record.row.id, f"{key} ended twice"
    for record, call in _calls(evidence, "deposit"):
        ended = any(event.key.endswith(f"/{call.value}") for event in record.all(ev.UpdateEnded))
        if ended != (call.error in (None, "HandlerFailed")) or call.answer not in (None, call.value):
            yield call.id, f"update {call.value} gave {call.error or call.answer}, which the history belies"


@rule
def a_command_takes_effect_once(evidence):
    for _, last in _calls(evidence, "inspect"):
        for call in evidence.calls[last.id] if isinstance(last.answer, list) else ():
            allowed = {None: [1], "CommandRefused": [0]}.get(call.error, [0, 1])
            if call.verb in _COMMANDS and (count := last.answer.count(call.value)) not in allowed:
                yield call.id, f"{call.value} was {call.error or 'acknowledged'}, and is booked {count} times"


# Cancellation


def _closed_by(record, moment):
    return record.row.closed is not None and record.row.closed <= moment + _ROUNDING


@rule
def a_cancel_takes_effect_once(evidence):
    for record, call in _calls(evidence, "cancel"):
        if not call.error and not record.all(ev.CancelRequested) and not _closed_by(record, call.at):
            yield call.id, "its cancel was acknowledged while it was open, and is not in its history"
    for record, call in _calls(evidence, "terminate"):
        if not call.error and not _closed_by(record, call.at):
            yield call.id, "it was open after its termination was acknowledged"
    for record in evidence.records:
        if len(record.all(ev.CancelRequested)) > 1:
            yield record.row.id, "it has two cancel requests"
        for history in record.histories[:-1]:
            if any(isinstance(event, ev.CancelRequested) and event.seen for event in history):
                yield record.row.id, "it has a successor although it was cancelled"


@rule
def a_cancel_reaches_the_attempt(evidence):
    def overdue(record, call, asked):
        for effect in _effects(evidence, record, call.number) if call.cancel != "abandon" else ():
            if effect.undisturbed_until > (deadline := evidence.deadline_to_tell(effect, asked)):
                yield record.row.id, f"{effect.began} was cancelled at {asked}, and not told by {deadline}"

    for record, cancel in _calls(evidence, "cancel"):
        for call in record.all(ev.ActivityScheduled) if record.row.cancel else ():
            if not call.detached:
                yield from overdue(record, call, cancel.at)
    for record in evidence.records:
        calls = {call.number: call for call in record.all(ev.ActivityScheduled)}
        for call in calls.values() if record.row.closed else ():
            yield from overdue(record, call, record.row.closed)
        for request in record.all(ev.ActivityCancelRequested):
            asked = request.at.timestamp()  # The commit follows at once, unless its worker is held up.
            if evidence.was_calm(asked - evidence.lease, asked + evidence.delivery):
                yield from overdue(record, calls[request.number], asked)


@rule
def no_activity_starts_in_a_stopped_run(evidence):
    def began_between(record, since, until, *, detached_too):
        for call in record.all(ev.ActivityScheduled):
            for effect in (
                _effects(evidence, record, call.number) if detached_too or not call.detached else ()
            ):
                # One that was claimed just before may still begin, and so may the later items of a chunk.
                started = since + evidence.delivery < effect.began.at < until and not call.chunk
                if started and not evidence.may_have_lost_lease(effect, effect.began.at):
                    yield record.row.id, f"{effect.began} began although the run was stopped at {since}"

    for record, stop in _calls(evidence, "cancel", "terminate"):
        yield from began_between(record, stop.at, math.inf, detached_too=stop.verb == "terminate")
    for record, pause in _calls(evidence, "pause"):
        ends = [call.since for call in evidence.calls[pause.id] if call.verb in ("resume", "cancel")]
        yield from began_between(record, pause.at, min(ends, default=0), detached_too=True)


@rule
def cleanup_follows_the_work(evidence):
    work_under = {}
    for effect in evidence.effects.values():
        if effect.began.role == "work" and effect.began.label[:32] not in evidence.was_reset:
            work_under.setdefault(effect.began.label.partition("/")[0], []).append(effect)
    for cleanup in (each for each in evidence.effects.values() if each.began.role == "cleanup"):
        label = cleanup.began.label
        for work in work_under.get(label.partition("/")[0], ()):
            raced = work.began.label.startswith(label) and work.last > cleanup.first
            if raced and not evidence.may_have_lost_lease(work, max(cleanup.began.at, work.began.at)):
                yield cleanup.began.id, f"{cleanup.began} began before the end of {work.began}"


@rule
def cleanup_runs_to_its_end(evidence):
    for record in evidence.records:
        ends = {event.number: event for event in record.all(ev.ActivityEnded)}
        for call in (
            record.all(ev.ActivityScheduled)
            if record.row.status in ("completed", "failed", "cancelled")
            else ()
        ):
            if call.detached and not isinstance(
                ends.get(call.number), ev.ActivityCompleted | ev.ActivityFailed
            ):
                yield record.row.id, f"the detached call {call.number} was cut short"


@rule
def children_follow_their_parent(evidence):
    """A child that is still open when its parent's history ends is stopped, unless it ends first."""
    for child in evidence.records:
        if (parent := child.events[0].parent) is None or not child.row.closed:
            continue
        record = evidence.by_run_id[parent.run_id]
        [call] = [each for each in record.all(ev.ChildScheduled) if each.number == parent.number]
        stopped = child.row.cancel or child.row.status == "terminated"
        if call.on_parent_close != "abandon" and record.row.closed and not stopped:
            deadline = max(record.row.closed, child.row.created) + 4 * evidence.lease
            if child.row.closed > deadline and evidence.was_calm(record.row.closed, deadline):
                yield child.row.id, "it ran on after its parent had closed"


# Activities and timers


@rule
def no_recorded_activity_runs_again(evidence):
    for record in evidence.records:
        chunks = {call.number for call in record.all(ev.ActivityScheduled) if call.chunk}
        for end in record.all(ev.ActivityEnded):
            effects = _effects(evidence, record, end.number)
            for effect in effects:
                handed_back = effect.told and effect.told.reason == "shutdown"
                if end.number not in chunks and effect.began.attempt > end.attempts + bool(handed_back):
                    yield record.row.id, f"{end.kind} after {end.attempts} attempts, yet {effect.began} ran"
                late = effect.began.at > (end.seen or end.at).timestamp() + evidence.delivery
                if late and not (evidence.may_have_begun_blindly(effect) or evidence.clock_stepped):
                    yield record.row.id, f"{effect.began} began after {end}"
            result = _plain(end.result) if isinstance(end, ev.ActivityCompleted) else None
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
def attempts_do_not_overlap(evidence):
    for effects in evidence.effects_by_key.values():
        for earlier, later in pairwise(effects):
            excused = any(evidence.may_have_lost_lease(each, later.began.at) for each in (earlier, later))
            if earlier.last > later.first and not earlier.told and not excused:
                yield later.began.id, f"{later.began} began while {earlier.began} ran, untold"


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
            evidence.may_have_lost_lease(effect, now) or evidence.clock_stepped
        ):
            starts.append(now)
            # The first of them may have come from the store more slowly than the last.
            for count, first in enumerate(reversed(starts[-3 * workflows.RATE :])):
                if count / workflows.RATE > now - first + 0.05 + evidence.delivery / 3:
                    yield effect.began.id, f"{count + 1} attempts began within {now - first:.3f} s"


@rule
def nothing_waits_for_the_sweeper(evidence):
    """With no fault, messages and alarms do the work. The sweeper would hide that they do not."""
    for record in evidence.records if evidence.promptness else ():
        for history in () if record.all(ev.RunPaused) or record.events[0].replaces else record.histories:
            start = history[0].not_before or history[0].at
            due = {event.number: event.due for event in history if isinstance(event, ev.TimerStarted)}
            for event in history:
                if isinstance(event, ev.Input) and event.seen:
                    ready = max(start, event.at)
                    if isinstance(event, ev.TimerFired | ev.RunEntered):
                        ready = due[event.number] if isinstance(event, ev.TimerFired) else start
                    if (late := (event.seen - ready).total_seconds()) > evidence.promptness:
                        yield record.row.id, f"{event} was seen {late:.3f} s late"
                if getattr(getattr(event, "failure", None), "type", None) == "WorkerLost":
                    yield record.row.id, f"no worker was lost, yet it has {event}"


@rule
def no_task_waits_for_the_sweeper(evidence):
    for record in evidence.records if evidence.promptness else ():
        for what, owed, done in () if record.all(ev.RunPaused) else _waits(evidence, record):
            if (late := done - owed.timestamp()) > 2 * evidence.promptness:
                yield record.row.id, f"{what} came {late:.3f} s late"
    for record, call in _calls(evidence, "result") if evidence.promptness else ():
        if record.row.closed and call.at - max(record.row.closed, call.since) > evidence.promptness:
            yield call.id, "its client heard of its end late"


def _waits(evidence, record):
    """What was owed, since when, and when it came."""
    calls = {call.number: call for call in record.all(ev.Call)}
    for reply in record.all(ev.ChildStarted | ev.Delivered | ev.Refused):
        yield reply, calls[reply.number].at, reply.at.timestamp()
    started = {event.number: event.at for event in record.all(ev.ChildStarted)}
    for closed in record.all(ev.ChildClosed):
        yield closed, max(closed.outcome.at, started.get(closed.number, closed.at)), closed.at.timestamp()
    told = {event.number: event.at for event in record.all(ev.ActivityCancelRequested)}
    for end in record.all(ev.ActivityCancelled):
        if end.number in told and not _effects(evidence, record, end.number):
            yield end, told[end.number], end.at.timestamp()
    retries = {
        (note.number, note.attempt + 1): note.retry_at for note in record.all(ev.ActivityAttemptFailed)
    }
    for call in record.all(ev.ActivityScheduled) if evidence.slots_abound else ():
        for effect in () if call.limited or call.chunk else _effects(evidence, record, call.number):
            yield effect.began, retries.get((call.number, effect.began.attempt), call.at), effect.began.at


@rule
def no_retry_is_early(evidence):
    for record in evidence.records:
        for note in record.all(ev.ActivityAttemptFailed):
            for effect in evidence.effects_by_key.get(task_id(record.row.run_id, note.number), ()):
                if (
                    effect.began.attempt > note.attempt
                    and effect.began.at < note.retry_at.timestamp() - _ROUNDING
                ):
                    yield record.row.id, f"{effect.began} began before {note.retry_at}"


@rule
def no_timer_is_cut_short(evidence):
    """A timer counts from the workflow's present, so that must not lie before an effect that it has seen."""
    for record in () if evidence.clock_stepped else evidence.records:
        for end in record.all(ev.ActivityCompleted):
            ends = [each.ended.at for each in _effects(evidence, record, end.number) if each.ended]
            if end.seen and (lag := min(ends, default=0) - end.seen.timestamp()) > evidence.delivery / 4:
                yield record.row.id, f"its clock was {lag:.3f} s behind when it saw {end}"


@rule
def no_timer_is_early(evidence):
    """By the history, and by the ledger's time of each effect that came after it."""
    for record in evidence.records:
        timers, passed = {}, 0.0
        for event in record.events:
            if isinstance(event, ev.RunStarted) and event.not_before:
                passed = max(passed, event.not_before.timestamp())
            elif isinstance(event, ev.TimerStarted):
                timers[event.number] = event.due
            elif isinstance(event, ev.TimerFired):
                passed = max(passed, timers[event.number].timestamp())
                if event.seen < timers[event.number]:
                    yield record.row.id, f"timer {event.number} fired at {event.seen}, before it was due"
            elif isinstance(event, ev.ActivityScheduled):
                for effect in _effects(evidence, record, event.number):
                    if effect.began.at < passed - _ROUNDING:
                        yield record.row.id, f"{effect.began} follows a timer that was due at {passed}"


# Cron and schedules


def _tick_of(record):
    return record.events[0].firing.scheduled_at.timestamp()


@rule
def a_cron_run_fires_on_the_next_tick(evidence):
    for record in evidence.records:
        for earlier, later in pairwise(record.histories) if record.events[0].cron else ():
            last, tick = (each[0].firing.scheduled_at.timestamp() for each in (earlier, later))
            expected = last
            if not (later[0].retried or isinstance(earlier[-1], ev.RunContinued)):
                expected = (max(last, later[0].at.timestamp()) // stories.TICK + 1) * stories.TICK
            if tick != expected:
                yield record.row.id, f"its firing after {last} is for {tick}, and not for {expected}"


def _schedules(evidence):
    """Each one's id, options and runs."""
    runs = {}
    for record in evidence.records:
        if (firing := record.events[0].firing) and firing.schedule:
            runs.setdefault(firing.schedule, []).append(record)
    for id, calls in evidence.calls.items():
        if calls[0].verb == "declare":
            yield id, calls[0].answer, runs.get(id, [])


@rule
def a_tick_starts_one_run(evidence):
    for id, options, records in _schedules(evidence):
        calls = {call.verb: call for call in reversed(evidence.calls[id])}
        ticks = sorted(_tick_of(record) for record in records if record.row.id.endswith("Z"))
        for tick in _repeated(ticks):
            yield id, f"the tick at {tick} started two runs"
        for record in records:
            if record.row.created < _tick_of(record) - _ROUNDING and not evidence.clock_stepped:
                yield id, f"{record.row.id} started early"
        if (info := calls["describe"].answer if "describe" in calls else None) and (
            info["fired"] > len(records) or (info["fired"] < len(records) and not info["waiting"])
        ):
            yield id, f"it has fired {info['fired']} times, and has {len(records)} runs"
        if (
            options["overlap"] in ("buffer", "concurrent")
            and options["catch_up"] == "all"
            and "hold" in calls
        ):
            last = max((tick for tick in ticks if tick < calls["hold"].since), default=0)
            if options["overlap"] == "concurrent" and evidence.promptness:
                last = calls["hold"].since - evidence.promptness
            first = math.floor(calls["declare"].at / stories.TICK + 1) * stories.TICK
            if missed := sorted(set(range(first, math.floor(last) + 1, stories.TICK)) - set(ticks)):
                yield id, f"the ticks at {missed} started no run"


@rule
def scheduled_runs_do_not_overlap(evidence):
    for id, options, records in () if evidence.clock_stepped else _schedules(evidence):
        for earlier, later in pairwise(sorted(records, key=lambda record: record.row.created)):
            if options["overlap"] != "concurrent" and not _closed_by(earlier, later.row.created):
                yield id, f"{later.row.id} started while {earlier.row.id} was open"

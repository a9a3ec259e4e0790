"""Every run ends, with a sound history, and leaves nothing."""

import json

from durabbit.history import events as ev
from durabbit.history import stalls
from durabbit.worker.workflows.suspects import DEATHS
from tests.simulation import workflows
from tests.simulation.ledger import Stepped
from tests.simulation.rules.common import closed_by, effects_of, repeated, rule


@rule
def every_run_closes(evidence):
    for record in evidence.runs:
        if record.outcome is None:
            yield record.row.id, f"it is still {record.row.status}. {record.row.stall or ''}"


@rule
def only_faults_convict_a_run(evidence):
    """Faults that take two workers in a run's own trials cannot be told from code that kills them."""
    for step in (each for each in evidence.entries if isinstance(each, Stepped)):
        is_convicted = step.stall and step.stall.startswith(stalls.KILLING)
        if is_convicted and len(lost := evidence.lost_trials(step.run_id, step.at)) < DEATHS:
            yield evidence.by_run_id[step.run_id].row.id, f"faults took only {lost}, yet there is {step}"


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
            may_fail = (
                record.row.workflow in (workflows.scripted.name, *workflows.ACTIVITIES)
                or failure.type == "Planned"
            )
            if not may_fail or "AssertionError" in failure.traceback:
                yield record.row.id, f"it failed with {failure.type}: {failure.message}\n{failure.traceback}"


@rule
def an_activity_alone_ends_as_its_one_call(evidence):
    for record in (each for each in evidence.runs if each.row.workflow in workflows.ACTIVITIES):
        calls, outcome = record.all(ev.ActivityScheduled), record.outcome
        if len(calls) > 1 or any(call.args != record.events[0].args for call in calls):
            yield record.row.id, f"it made the calls {calls}"
        results = [end.result for end in record.all(ev.ActivityCompleted)]
        failures = [end.failure for end in record.all(ev.ActivityGaveUp)]
        if (isinstance(outcome, ev.RunCompleted) and [outcome.result] != results) or (
            isinstance(outcome, ev.RunFailed) and [outcome.failure] != failures
        ):
            yield record.row.id, f"it ended in {outcome}, and its call in {results or failures}"


@rule
def no_outcome_is_recorded_twice(evidence):
    for record in evidence.runs:
        for number in repeated(event.number for event in record.all(ev.ActivityEnded)):
            yield record.row.id, f"activity {number} ended twice"
    for record in evidence.records:
        for kind in (ev.ChildStarted | ev.Refused | ev.Delivered, ev.ChildClosed, ev.Call):
            for number in repeated(event.number for event in record.all(kind)):
                kinds = [event.kind for event in record.all(kind) if event.number == number]
                yield record.row.id, f"call {number} has {kinds}"
        chunks = {call.number for call in record.all(ev.ActivityScheduled) if call.chunk}
        attempts = [(event.number, event.attempt) for event in record.all(ev.ActivityAttemptFailed)]
        attempts += [(event.number, event.attempts) for event in record.all(ev.ActivityCompleted)]
        for number, attempt in repeated(each for each in attempts if each[0] not in chunks):
            yield record.row.id, f"attempt {attempt} of call {number} ended twice"
        for number in repeated(event.number for event in record.all(ev.TimerFired | ev.TimerCancelled)):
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


@rule
def a_replay_draws_what_was_drawn(evidence):
    """Whichever worker and build went on with a lottery, it had the same draw, and took each member once."""
    for record in evidence.runs:
        labels = [
            json.loads(bytes(call.args[0])) for call in record.all(ev.ActivityScheduled) if not call.chunk
        ]
        calls = [label.split(workflows.DRAWN) for label in labels if workflows.DRAWN in label]
        draws = {(path, rest.partition("/")[0]) for path, rest in calls}
        for path in {
            *repeated(path for path, _ in draws),
            *(path for path, _ in repeated(map(tuple, calls))),
        }:
            yield record.row.id, f"the lottery {path} made the calls {[r for p, r in calls if p == path]}"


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
                for effect in effects_of(evidence, record, call.number):
                    if not closed_by(replaced, effect.began.at):
                        yield record.row.id, f"{effect.began} ran before the run that it replaces had closed"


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

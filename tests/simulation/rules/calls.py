"""A client's call takes effect once, and its answer is true."""

import math

from durabbit.history import events as ev
from durabbit.worker.workflows.suspects import DEATHS
from tests.simulation import tills, workflows
from tests.simulation.rules import builds, ids, messages
from tests.simulation.rules.common import calls_of, closed_by, plain, repeated, rule

_SIGNALS = {"note", "poke", "release"}
_COMMANDS = {"book", "book_briefly"}
_RESULT_ERRORS = {
    "failed": "WorkflowFailed",
    "cancelled": "WorkflowCancelled",
    "terminated": "WorkflowTerminated",
    "timed_out": "WorkflowTimedOut",
}


@rule
def a_start_makes_one_run(evidence):
    for id, calls in evidence.calls.items():
        made = len(evidence.by_id.get(id, []))
        if any(call.verb == "start" and not call.error for call in calls) and made != 1:
            yield id, f"its start was acknowledged, and it has {made} runs"
    for id, records in evidence.by_id.items():
        for parent in repeated(record.events[0].parent for record in records):
            if parent:
                yield id, f"{parent} started it twice"


@rule
def a_refusal_has_its_cause(evidence):
    """Else an engine that refused every call would keep all the other rules."""
    for id, calls in evidence.calls.items():
        for call in (each for each in calls if each.error and each.verb != "result"):
            if id not in evidence.by_id:  # It is a schedule, and a deletion whose answer is lost is repeated.
                justified = (call.verb, call.error) == ("delete", "NotFound")
            else:
                justified = _has_cause(evidence, evidence.by_id[id][0], call)
            if not justified:
                yield id, f"{call.verb} {call.value} raised {call.error}, for no reason"


def _has_cause(evidence, record, call):
    verbs = {each.verb for each in evidence.calls[call.id] if each.since <= call.at}
    match call.verb, call.error:
        case verb, _ if verb in tills.VERBS:
            return messages.has_cause(evidence, call)
        case verb, "RunClosed" if verb in _SIGNALS and not closed_by(record, call.at):
            return messages.function_had_ended(record.histories[-1], call.at)
        case "deposit", "RunClosed" if not closed_by(record, call.at):
            return messages.timed_out_under_way(record, call)
        case _, "RunClosed" | "ProcessClosed":
            return closed_by(record, call.at) or (call.error == "ProcessClosed" and "cancel" in verbs)
        case verb, _ if verb in ids.VERBS:
            return ids.has_cause(evidence, record, call)
        case "inspect", "NondeterminismError":
            return evidence.stalled or len(evidence.lost_trials(record.row.run_id, call.at)) >= DEATHS
        case "inspect", "Unavailable":
            return bool(record.all(ev.RunPaused))
        case "track", "NondeterminismError":
            return not builds.could_answer(evidence, record, call)
        case "inspect" | "track", "NotFound":
            return _was_unentered(evidence, record, call)
        case "deposit", "UpdateRejected":
            return "cancel" in verbs or _was_unentered(evidence, record, call)
        case "deposit", "HandlerFailed":
            return (
                "cancel" in verbs or bool(record.all(ev.ActivityGaveUp)) or messages.was_cut_off(record, call)
            )
        case _, "CommandRefused":
            return bool(verbs & {"cancel", "interrupt", "book_briefly"})
        case verb, "ProcessExecutionError":
            return verb == "book_briefly" or bool(verbs & {"cancel", "interrupt"})
    return False


def _was_unentered(evidence, record, call):
    """Whether the call may have met a history whose code had yet to set its handlers."""
    for history in record.histories:
        entered = next((each.at.timestamp() for each in history if isinstance(each, ev.RunEntered)), math.inf)
        if entered > call.since - evidence.delivery:
            return True
        # The store's clock may have been set back while a pause kept the history from being entered.
        pauses = (each.at.timestamp() for each in history if isinstance(each, ev.RunPaused))
        if evidence.clock_stepped and any(at < min(entered, call.at) for at in pauses):
            return True
    return False


@rule
def a_result_is_the_outcome(evidence):
    for record, call in calls_of(evidence, "result"):
        outcome = record.outcome
        stored = plain(outcome.result) if isinstance(outcome, ev.RunCompleted) else None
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
        awaited = {call.number: call.id for call in record.all(ev.RunAwaited)}
        for closed in (each for each in record.all(ev.ChildClosed) if each.number in awaited):
            if closed.outcome not in [each.outcome for each in evidence.by_id[awaited[closed.number]]]:
                yield record.row.id, f"no run {awaited[closed.number]!r} ended in {closed.outcome}"


def _signals(events):
    return [
        plain(each.value) for each in events if isinstance(each, ev.SignalReceived) and "." not in each.name
    ]


@rule
def a_signal_arrives_once(evidence):
    for record in evidence.records:
        for history in (*record.histories[:-1], [*record.histories[-1], *record.inbox]):
            for value in repeated(_signals(history)):
                if value[:32] not in evidence.was_reset:  # A run that is reset sends its own again.
                    yield record.row.id, f"signal {value} is twice in one history"
        replies = {event.number: event for event in record.all(ev.Delivered | ev.Refused)}
        for sent in () if record.row.run_id in evidence.was_reset else record.all(ev.SignalSent):
            reply, value = replies.get(sent.number), plain(sent.value)
            got = sum(value in _signals(each.all(ev.Event)) for each in evidence.by_id.get(sent.id, ()))
            if got > 1 or (reply and got != isinstance(reply, ev.Delivered)):
                yield record.row.id, f"signal {sent.number} ended in {reply}, and {got} runs got it"
    for record, call in calls_of(evidence, "start"):
        if (
            call.value
            and record.row.workflow == "scripted"
            and call.value not in _signals(record.all(ev.Event))
        ):
            yield call.id, "the signal that went with its start is lost"
    for record, call in calls_of(evidence, *_SIGNALS):
        value = workflows.RELEASE if call.verb == "release" else call.value
        if (value in _signals(record.all(ev.Event))) == bool(call.error):
            yield call.id, f"signal {value} was {call.error or 'acknowledged'}, which the history belies"


def _forgets(record):
    return record.events[0].retry or record.events[0].cron


@rule
def signals_are_received_in_order(evidence):
    """The code's own memory is the witness. What it has not received is still in the last history."""
    for record, last in calls_of(evidence, "inspect"):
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
    for record, query in calls_of(evidence, "inspect"):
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
        for key in repeated(event.key for event in record.all(ev.UpdateEnded)):
            yield record.row.id, f"{key} ended twice"
    for record, call in calls_of(evidence, "deposit"):
        ended = any(event.key.endswith(f"/{call.value}") for event in record.all(ev.UpdateEnded))
        if ended != (call.error in (None, "HandlerFailed")) or call.answer not in (None, call.value):
            yield call.id, f"update {call.value} gave {call.error or call.answer}, which the history belies"


@rule
def a_command_takes_effect_once(evidence):
    for _, last in calls_of(evidence, "inspect"):
        for call in evidence.calls[last.id] if isinstance(last.answer, list) else ():
            allowed = {None: [1], "CommandRefused": [0]}.get(call.error, [0, 1])
            if call.verb in _COMMANDS and (count := last.answer.count(call.value)) not in allowed:
                yield call.id, f"{call.value} was {call.error or 'acknowledged'}, and is booked {count} times"

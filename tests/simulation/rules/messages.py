"""What was acknowledged is not lost at a close, a continuation, a retry or a reset."""

from collections import Counter
from datetime import UTC, datetime
from itertools import takewhile

from durabbit import NondeterminismError, redirects
from durabbit.history import events as ev
from durabbit.runtime.execution import Execution
from tests.simulation import apps, shipments, tills
from tests.simulation.rules.common import ROUNDING, plain, repeated, rule

NOISE = "stream.noise"
LONGEST_STREAM = 50


def function_had_ended(history, moment):
    """A run whose last tasks are still ending takes no signal. No event says so, but a replay does."""
    redirects.install()
    started, *events = history
    app = shipments.author_of(history) or apps.definitions
    execution = Execution(started, app._catalog_.program(started), "judge")
    instance = execution.instance
    try:
        ends = (
            instance.journal.now for _ in execution.replay(events, datetime.now(UTC)) if instance.returned
        )
        return (end := next(ends, None)) is not None and end.timestamp() <= moment + ROUNDING
    except NondeterminismError:  # `every_history_replays` reports that.
        return False
    finally:
        instance.loop.unwind()


def was_cut_off(record, call):
    """Whether the update was under way when the function ended, in a history that may have continued."""
    return _ended_after_the_function(record, call, unless=ev.RunCompleted | ev.RunFailed)


def timed_out_under_way(record, call):
    """Whether the update had begun in a cron run that then timed out. Its series stays open."""
    return any(
        isinstance(event, ev.UpdateRequested) and event.key.endswith(f"/{call.value}")
        for *events, last in record.histories
        if isinstance(last, ev.RunTimedOut)
        for event in events
    )


def _ended_after_the_function(record, call, unless=()):
    return any(
        isinstance(event, ev.UpdateEnded)
        and event.key.endswith(f"/{call.value}")
        and not isinstance(history[-1], unless)
        and function_had_ended(history, event.at.timestamp())
        for history in record.histories
        for event in history
    )


def has_cause(evidence, call):
    """For the refusal of one of `tills.VERBS`, which any of the id's runs may have given."""
    records = evidence.by_id[call.id]
    match call.verb, call.error:
        case "drop" | "pay" | "linger", "RunClosed":
            return any(function_had_ended(record.histories[-1], call.at) for record in records)
        case "pay" | "linger", "UpdateRejected":  # Between two attempts there is no handler.
            return any(record.all(ev.RunFailed) for record in records)
        case "pay", "HandlerFailed":
            return not _habits(records[0])["patient"] and any(was_cut_off(each, call) for each in records)
        case "linger", "HandlerFailed":
            return any(_ended_after_the_function(each, call) for each in records)
    return False


def _habits(record):
    return plain(record.events[0].args[0])


def _tills(evidence):
    """Each one's id, its runs, and the items that they have returned, in order."""
    for id, records in evidence.by_id.items():
        if records[0].row.workflow == tills.till.name and all(record.outcome for record in records):
            yield id, records, [value for record in records for value in _items(record)]


def _items(record):
    return plain(record.outcome.result)["items"] if isinstance(record.outcome, ev.RunCompleted) else []


def _acknowledged(evidence, id, verb):
    return [call for call in evidence.calls[id] if call.verb == verb and not call.error]


def _with_inbox(record):
    """Its histories, the last of them with what no step has taken."""
    return [*record.histories[:-1], [*record.histories[-1], *record.inbox]]


def _signals(events):
    return [event for event in events if isinstance(event, ev.SignalReceived)]


@rule
def a_run_that_drains_leaves_no_signal(evidence):
    for id, records, items in _tills(evidence):
        for call in _acknowledged(evidence, id, "drop") if _habits(records[0])["drains"] else ():
            if not 1 <= items.count(call.value) <= call.answer:
                yield id, f"{call.value} was acknowledged, and its runs have returned {items}"


@rule
def a_signal_with_a_start_is_received(evidence):
    for id, _, items in _tills(evidence):
        calls = _acknowledged(evidence, id, "bring")
        once = [call.value for call in calls if call.answer == 1]
        if not {call.value for call in calls} <= {*items} or [each for each in items if each in once] != once:
            yield id, f"of {[call.value for call in calls]}, its runs have returned {items}"


@rule
def a_leftover_signal_is_reported(evidence):
    for id, _, _ in _tills(evidence):
        for survey in _acknowledged(evidence, id, "survey"):
            for run_id, reported in survey.answer.items():
                record = evidence.by_run_id[run_id]
                left = Counter(
                    signal.name
                    for signal in _signals(_with_inbox(record)[-1])
                    if signal.name == NOISE or not (signal.joined or plain(signal.value) in _items(record))
                )
                if reported != left:
                    yield id, f"{run_id} has left {dict(left)}, and is described as having left {reported}"


@rule
def a_stream_cannot_prevent_a_close(evidence):
    for record in evidence.records:
        if sum(signal.name == NOISE for signal in record.all(ev.SignalReceived)) >= LONGEST_STREAM:
            yield record.row.id, "it stayed open for as long as signals kept coming"


@rule
def an_answered_update_reaches_the_next_run(evidence):
    for id, records, _ in _tills(evidence):
        for *events, last in (history for record in records for history in record.histories):
            for event in events if isinstance(last, ev.RunContinued) else ():
                answered = isinstance(event, ev.UpdateEnded) and not event.failure
                if answered and plain(event.result) not in plain(last.launch.args[1])["paid"]:
                    yield id, f"{event.key} was answered, and the next run does not have it"


@rule
def no_idle_handler_keeps_a_run_open(evidence):
    for record in evidence.records:
        if not record.outcome and function_had_ended(record.histories[-1], float("inf")):
            yield record.row.id, "its function has ended, and it is still open"


@rule
def a_retry_gets_its_starting_signal(evidence):
    for record in evidence.records:
        greeted = any(call.verb == "start" and call.value for call in evidence.calls.get(record.row.id, ()))
        if greeted or record.row.workflow == tills.till.name:
            histories = _with_inbox(record)
            first = [signal.value for signal in record.all(ev.SignalReceived)[:1]]
            for retry in takewhile(lambda history: history[0].retried, histories[1:]):
                # One that fails before its first wait leaves the signal in the inbox, for the next.
                had_none = not _signals(retry) and retry is not histories[-1]
                if not had_none and [signal.value for signal in _signals(retry)[:1]] != first:
                    yield record.row.id, f"attempt {retry[0].retried.attempt} lacks the starting signal"


@rule
def a_key_holds_after_a_reset(evidence):
    for record in (each for each in evidence.runs if each.row.reset_from):
        repeats = {call.value for call in evidence.calls.get(record.row.id, ()) if call.verb == "repeat"}
        for history in _with_inbox(record):
            for value in repeats.intersection(repeated(plain(each.value) for each in _signals(history))):
                yield record.row.id, f"{value} was sent again with its key, and arrived again"


@rule
def a_late_call_undoes_nothing(evidence):
    """Every pause in a story is followed by a resume, and nothing follows a schedule's deletion."""
    for record in evidence.runs:
        if record.row.status == "paused":
            yield record.row.id, "it is paused, although it was resumed later"
    for id, calls in evidence.calls.items():
        if any(call.verb == "exists" and call.answer for call in calls):
            yield id, "the schedule has come back after its deletion"

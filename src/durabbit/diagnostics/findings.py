"""Each kind of finding: its words, its evidence and its mitigation."""

import shlex
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from durabbit.history import bursts, leftovers, limits, stalls
from durabbit.history import events as ev
from durabbit.runtime import arguments


class FindingKind(StrEnum):
    ACTIVITY_BURST = "activity_burst"
    CONTINUE_AS_NEW_IN_CRON = "continue_as_new_in_cron"
    LARGE_HISTORY = "large_history"
    NO_WORKER = "no_worker"
    STALLED = "stalled"
    FAILING_ACTIVITY = "failing_activity"
    FAILING_CRON = "failing_cron"
    FAILING_WORKFLOW = "failing_workflow"
    FAILED_PASS = "failed_pass"
    PAUSED = "paused"
    THROTTLED = "throttled"
    SIGNAL_SET_ASIDE = "signal_set_aside"
    UNRECEIVED_SIGNALS = "unreceived_signals"
    WAITING_FOR_LOCK = "waiting_for_lock"
    DEADLOCK = "deadlock"
    MISSING_KEY = "missing_key"


@dataclass(frozen=True)
class Finding:
    kind: FindingKind
    message: str
    mitigation: str
    evidence: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.kind}: {self.message} {self.mitigation}"


def activity_burst(burst: ev.Burst) -> Finding:
    return Finding(
        FindingKind.ACTIVITY_BURST,
        f"{burst.count} activities, such as {burst.name!r}, were scheduled and outstanding within "
        f"{bursts.WINDOW.seconds} seconds, in the window from {burst.since.isoformat()} to "
        f"{burst.until.isoformat()}.",
        "Bound the fan-out with durabbit.batch(fn, items, limit=20). Add chunk=N to run N calls as one task, "
        "or per_child=N to give each N items a child workflow with its own history.",
        {"count": burst.count, "since": burst.since, "until": burst.until, "activity": burst.name},
    )


def continue_as_new_in_cron(cron: ev.Cron) -> Finding:
    return Finding(
        FindingKind.CONTINUE_AS_NEW_IN_CRON,
        f"This cron series ({cron.calendar}) has continued as new {cron.continued} times. A continuation "
        f"belongs to its firing and holds back the next: {cron.skipped} ticks have been skipped.",
        "Return, and the next tick starts the next run. Carry state in the result, and read it with "
        "durabbit.last_result. Or use a schedule, or loop in a child workflow.",
        {"cron": str(cron.calendar), "continued": cron.continued, "skipped": cron.skipped},
    )


def large_history(events: int, size: int) -> Finding:
    return Finding(
        FindingKind.LARGE_HISTORY,
        f"The history has {events} events, of {size / 2**20:.1f} MiB. Replay slows as it grows, "
        f"and its limit is {limits.MAX_EVENTS} events.",
        "Call continue_as_new when workflow_info().should_continue_as_new is true, give durabbit.batch "
        "a chunk or per_child, or store large data elsewhere and pass its id.",
        {"events": events, "bytes": size},
    )


def no_worker(kind: str, name: str, queue: str) -> Finding:
    return Finding(
        FindingKind.NO_WORKER,
        f"No worker knows {kind} {name!r} on queue {queue!r}.",
        f"Start a worker whose app defines it, with --queue {queue}. The run waits until then.",
        {kind: name, "queue": queue},
    )


def undecodable_call(name: str, queue: str, caller: str | None, left: dict[str, str]) -> Finding:
    reasons = " ".join(f"In build {build!r}, {why.rstrip('.')}." for build, why in left.items())
    origin = f"build {caller!r}" if caller else "a worker from before builds"
    return Finding(
        FindingKind.NO_WORKER,
        f"No worker on queue {queue!r} can decode the call of activity {name!r} by {origin}. {reasons}",
        "Start a worker whose code fits the call. It waits until then, and no attempt is charged.",
        {"activity": name, "queue": queue, "caller": caller, "left": left},
    )


def stalled(reason: str) -> Finding:
    if arguments.is_their_stall(reason):
        mitigation = "Undo what has changed, and it goes on by itself. Or accept its recorded arguments."
    elif reason.startswith(stalls.KILLING):
        mitigation = (
            "Deploy a fix, and it goes on by itself, since each new build tries it once. "
            "Resume it to have the same build try once more. Or terminate it."
        )
    else:
        mitigation = (
            "Deploy code that matches its history or mends the error, and it goes on by itself. "
            "Or terminate it."
        )
    return Finding(
        FindingKind.STALLED,
        f"The run is stalled: {reason}",
        mitigation,
        {"reason": reason},
    )


def unreadable_history(reason: str) -> Finding:
    return Finding(
        FindingKind.STALLED,
        f"The run's history cannot be read: {reason}",
        "An open run goes on by itself once its rows can be read.",
        {"reason": reason},
    )


def lost_child(id: str) -> Finding:
    return Finding(
        FindingKind.STALLED,
        f"Its child {id!r} has closed without telling it, as happens when a child's history is damaged.",
        "No result will come. Terminate this run, and then reset it if the child should start again.",
        {"child": id},
    )


def failing_activity(name: str, failures: int, last_error: str) -> Finding:
    return Finding(
        FindingKind.FAILING_ACTIVITY,
        f"Activity {name!r} has failed {failures} times and is being retried. Its last error: {last_error}",
        "Mend what it depends on, or its code. If the error is an answer, list it in raises=. "
        "Bound the retries with a stop strategy or total_timeout.",
        {"activity": name, "failures": failures, "last_error": last_error},
    )


def failing_cron(started: ev.RunStarted) -> list[Finding]:
    """The finding of a cron series whose last firing has failed, if this history is of one."""
    if not ((cron := started.cron) and (failure := cron.failure)):
        return []
    which = "last firing has" if cron.failures == 1 else f"last {cron.failures} firings have"
    error = f"{failure.type}: {failure.message}"
    finding = Finding(
        FindingKind.FAILING_CRON,
        f"This cron series ({cron.calendar}) goes on, but its {which} failed. The latest cause: {error}",
        "Mend what it depends on, or its code. The finding ends with the next firing that completes.",
        {"cron": str(cron.calendar), "failures": cron.failures, "last_error": error},
    )
    return [finding]


def failing_workflow(failures: int, last_error: str | None) -> Finding:
    cause = f" Its last error: {last_error}" if last_error else ""
    return Finding(
        FindingKind.FAILING_WORKFLOW,
        f"Attempt {failures} of the run has failed, and it waits for its retry.{cause}",
        "Mend what it depends on, or its code. Then `durabbit retry-now` ends the wait.",
        {"failures": failures, "last_error": last_error},
    )


def failed_pass(state: str, error: str, *, is_subprocess: bool) -> Finding:
    whose = "a subprocess" if is_subprocess else "the process"
    return Finding(
        FindingKind.FAILED_PASS,
        f"The last pass of {whose} has failed, and it rests in state {state!r}. The latest error: {error}",
        "Mend the cause. Then give the command again, have the process proceed, or set its state.",
        {"state": state, "last_error": error},
    )


def suspect_activity(name: str, losses: int) -> Finding:
    return Finding(
        FindingKind.FAILING_ACTIVITY,
        f"Activity {name!r} has lost its worker {losses} times in a row. Unless those workers were killed "
        "for other reasons, it crashes its process or holds the GIL for longer than a lease.",
        "Give it process=True, so that it runs in a child process, where it harms no other work.",
        {"activity": name, "losses": losses},
    )


def signal_set_aside(event: ev.SignalSetAside) -> Finding:
    return Finding(
        FindingKind.SIGNAL_SET_ASIDE,
        f"The last signal {event.name!r} was set aside, and the run did not receive it: {event.problem}",
        "Send it again, with a value of the type that the workflow receives.",
        {"signal": event.name, "problem": event.problem},
    )


def command_set_aside(event: ev.CommandSetAside) -> Finding:
    return Finding(
        FindingKind.SIGNAL_SET_ASIDE,
        f"A command that was sent with wait=False was refused: {event.problem}",
        "Send it again if it is still wanted. A sender that waits is told of a refusal.",
        {"problem": event.problem},
    )


def unreceived_signals(counts: dict[str, int]) -> Finding:
    listed = ", ".join(
        f"{count} of its commands" if name == leftovers.COMMANDS else f"{count} of signal {name!r}"
        for name, count in counts.items()
    )
    return Finding(
        FindingKind.UNRECEIVED_SIGNALS,
        f"The run has closed without receiving what was sent to it: {listed}.",
        "The values are in its history: send them to another run, or reset this one. "
        "A workflow leaves none behind if it returns only when signal.pending is 0.",
        {"signals": counts},
    )


def paused() -> Finding:
    return Finding(FindingKind.PAUSED, "The run is paused.", "Resume it, or cancel it.", {})


def throttled(what: str, activity: str, key: str | None, calls: int) -> Finding:
    command = shlex.join(["durabbit", "throttle", activity, *(() if key is None else (f"--per={key}",))])
    return Finding(
        FindingKind.THROTTLED,
        f"{calls} of its calls {'waits' if calls == 1 else 'wait'}, since {what}.",
        f"No attempt is charged meanwhile. Lift it with: {command}",
        {"activity": activity, "per": key, "calls": calls},
    )


def in_child(finding: Finding, id: str) -> Finding:
    return replace(
        finding, message=f"In its child {id!r}: {finding.message}", evidence=finding.evidence | {"child": id}
    )


def in_awaited_run(finding: Finding, id: str) -> Finding:
    message = f"In run {id!r}, whose result it waits for: {finding.message}"
    return replace(finding, message=message, evidence=finding.evidence | {"awaited": id})


def more_held_up(cause: str, count: int) -> Finding:
    """For the children and awaited runs that have no finding of their own."""
    kind, what = {
        "stalled": (FindingKind.STALLED, "stalled"),
        "no_worker": (FindingKind.NO_WORKER, "without a worker"),
        "paused": (FindingKind.PAUSED, "paused"),
        "failing_activity": (FindingKind.FAILING_ACTIVITY, "retrying an activity"),
        "throttle": (FindingKind.THROTTLED, "under a throttle"),
        "lock": (FindingKind.WAITING_FOR_LOCK, "waiting for a lock"),
    }[cause]
    more = "1 more is" if count == 1 else f"{count:,} more are"
    return Finding(
        kind,
        f"Of its children and the runs that it waits for, {more} {what}.",
        "Mend the ones that are named, and look again.",
        {"more": count},
    )

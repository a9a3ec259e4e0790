"""The spans and log lines of a step. They follow its commit, so a refused or replayed step has none."""

from durabbit.diagnostics import findings
from durabbit.diagnostics.findings import Finding
from durabbit.history import events as ev
from durabbit.history import limits
from durabbit.telemetry import names, spans
from durabbit.telemetry.logs import log
from durabbit.worker.plan import Plan


def committed(plan: Plan, *, had_burst: bool) -> None:
    started, journal = plan.execution.started, plan.execution.instance.journal
    for notice in (*journal.notices, *_new_findings(plan, had_burst)):
        log.warning("run %r: %s", started.id, notice)
    journal.notices.clear()
    if isinstance(ending := plan.execution.ending, ev.RunFailed):
        fate = "will be retried" if plan.successor and plan.successor.retried else "failed"
        log.warning("run %r %s: %s: %s", started.id, fate, ending.failure.type, ending.failure.message)
    elif plan.step.outcome:
        log.info("run %r %s", started.id, plan.step.status.replace("_", " "))
    if isinstance(ending, ev.RunCompleted) and not plan.successor and (missed := plan.unreceived_signals()):
        log.warning("run %r completed without receiving these signals: %s", started.id, ", ".join(missed))
    if plan.opening:
        spans.end(plan.opening)
    if spans.enabled():
        for event in plan.events:
            if isinstance(event, ev.TimerFired | ev.TimerCancelled):
                span = spans.begin("timer", started.trace, {names.ID: started.id}, since=event.since)
                spans.end(span, event.kind.removeprefix("timer_"))


def _new_findings(plan: Plan, had_burst: bool) -> list[Finding]:
    """Each is new in one step of a history, so that it is told once."""
    execution, found = plan.execution, []
    if (burst := execution.bursts.worst) and not (had_burst or execution.started.last_burst):
        found.append(findings.activity_burst(burst))
    if isinstance(execution.ending, ev.RunContinued) and plan.successor:
        if (cron := plan.successor.cron) and cron.continued == 1:
            found.append(findings.continue_as_new_in_cron(cron))
    elif execution.length - len(plan.events) < limits.CONTINUE_AS_NEW_EVENTS <= execution.length:
        found.append(findings.large_history(execution.length))
    return found

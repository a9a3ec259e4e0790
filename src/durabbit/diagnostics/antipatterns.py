"""The findings that a history alone shows. A worker warns of them, and a client reports them."""

from durabbit.diagnostics import findings
from durabbit.diagnostics.findings import Finding
from durabbit.history import events as ev
from durabbit.history import limits


def of_history(started: ev.RunStarted, burst: ev.Burst | None, length: int) -> list[Finding]:
    found = []
    if burst := burst or started.last_burst:
        found.append(findings.activity_burst(burst))
    if started.cron and started.cron.continued:
        found.append(findings.continue_as_new_in_cron(started.cron))
    if length >= limits.CONTINUE_AS_NEW_EVENTS:
        found.append(findings.large_history(length))
    return found

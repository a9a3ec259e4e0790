"""The findings that a history alone shows. A worker warns of them, and a client reports them."""

from durabbit.diagnostics import findings
from durabbit.diagnostics.findings import Finding
from durabbit.history import events as ev
from durabbit.history import limits


def is_large(length: int, size: int) -> bool:
    """Whether a history of this many events and bytes should continue as new."""
    return length >= limits.CONTINUE_AS_NEW_EVENTS or size >= limits.CONTINUE_AS_NEW_BYTES


def of_history(started: ev.RunStarted, burst: ev.Burst | None, length: int, size: int) -> list[Finding]:
    """The findings of a history of this many events and bytes."""
    found = []
    if burst := burst or started.last_burst:
        found.append(findings.activity_burst(burst))
    if started.cron and started.cron.continued:
        found.append(findings.continue_as_new_in_cron(started.cron))
    if is_large(length, size):
        found.append(findings.large_history(length, size))
    return found

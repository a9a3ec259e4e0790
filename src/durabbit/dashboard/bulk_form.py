"""The actions that the pages offer for many runs, and how the form of one is read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC

from durabbit.client.bulk.actions import BulkAction
from durabbit.client.search import label_text
from durabbit.client.search.filters import HeldBy, RunFilter
from durabbit.dashboard import numbers
from durabbit.dashboard.messages import Composer
from durabbit.errors import ConfigurationError, suggest
from durabbit.operations.resets import read_point
from durabbit.values import FAILURES, Status, quoted


@dataclass(frozen=True)
class Offer:
    """One action, as a page offers it."""

    title: str
    explanation: str
    action: Callable[[Mapping[str, str]], BulkAction]
    """Makes it from the fields of the form."""
    fields: tuple[str, ...] = ()
    needs_input: bool = False
    """Whether it cannot be tried until its form is filled in."""
    is_risky: bool = False


def _reason(form: Mapping[str, str]) -> str | None:
    return form.get("reason", "").strip() or None


def _signal(form: Mapping[str, str]) -> BulkAction:
    """Its value is JSON, since the runs may be of several workflows."""
    name = form.get("name", "")
    return BulkAction.signal(
        name, Composer(name, None, as_json=True).value(form, UTC), check="unchecked" not in form
    )


def _label_changes(form: Mapping[str, str]) -> dict[str, str | None]:
    given = label_text.read(form.get("set", ""))
    removed = dict.fromkeys(filter(None, map(str.strip, form.get("remove", "").split(","))))
    if both := sorted(removed.keys() & given.keys()):
        raise ConfigurationError(f"the label {quoted(both[0])} is both set and removed")
    return {**given, **removed}


OFFERS = {
    "reset": Offer(
        "Reset",
        "For each closed run, a new one goes on from an earlier point. The activities after it run again.",
        lambda form: BulkAction.reset(read_point(form.get("to", "")), reason=_reason(form)),
        ("to", "reason"),
    ),
    "retry_now": Offer(
        "Retry now",
        "Each run's failing activities are tried again at once.",
        lambda _: BulkAction.retry_now(),
    ),
    "signal": Offer(
        "Signal",
        "Each run gets the signal once, and keeps it until its code receives it.",
        _signal,
        ("name", "value", "unchecked"),
        needs_input=True,
    ),
    "label": Offer(
        "Label",
        "Each run gets or loses these labels, and keeps its others.",
        lambda form: BulkAction.label(_label_changes(form)),
        ("set", "remove"),
        needs_input=True,
    ),
    "pause": Offer(
        "Pause", "No code runs and no activity starts until each is resumed.", lambda _: BulkAction.pause()
    ),
    "resume": Offer("Resume", "Each paused run goes on.", lambda _: BulkAction.resume()),
    "accept": Offer(
        "Accept",
        "Each run that has stalled because its arguments differ on replay goes on.",
        lambda form: BulkAction.accept_arguments(_reason(form)),
        ("reason",),
    ),
    "cancel": Offer(
        "Cancel",
        "Each run's code gets a CancelledError, its running activities are told, and its cleanup runs.",
        lambda form: BulkAction.cancel(_reason(form)),
        ("reason",),
        is_risky=True,
    ),
    "terminate": Offer(
        "Terminate",
        "Each run closes at once, and no cleanup runs. To let them clean up, cancel them instead.",
        lambda form: BulkAction.terminate(_reason(form)),
        ("reason",),
        is_risky=True,
    ),
    "delete": Offer(
        "Delete",
        "Each closed run is deleted with its history. That cannot be undone.",
        lambda _: BulkAction.delete(),
        is_risky=True,
    ),
}
"""By the name of the action."""


def offer_for(name: str) -> Offer:
    """The action that a request names."""
    if name not in OFFERS:
        raise ConfigurationError(f"there is no action {quoted(name)} for many runs. {suggest(name, OFFERS)}")
    return OFFERS[name]


def likely_action(wanted: RunFilter) -> str | None:
    """The action that repairs such runs, which the list offers first."""
    if wanted.status in FAILURES or wanted.is_about_errors:
        return "reset"
    if wanted.held_by is HeldBy.FAILING_ACTIVITY:
        return "retry_now"
    return "resume" if wanted.status is Status.PAUSED else None


def rate(form: Mapping[str, str]) -> float | None:
    """The pace, in runs a second."""
    try:
        return float(numbers.number(typed)) if (typed := form.get("rate", "").strip()) else None
    except ValueError as error:
        raise ConfigurationError(f"the pace, in runs a second, {error}") from None

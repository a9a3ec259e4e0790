"""A tenacity policy, evaluated one attempt at a time from stored state."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import tenacity

from durabbit.errors import ConfigurationError, Error
from durabbit.history.events import RetryState
from durabbit.values import MAX_SECONDS, Duration, quoted, seconds

_OMITTED = {name: each.default for name, each in inspect.signature(tenacity.BaseRetrying).parameters.items()}
_DEFAULT_WAIT = tenacity.wait_exponential(max=100)


class RetryAfter(Error):
    """Raise it in an activity to set the wait before the next attempt. The policy still says when to stop."""

    def __init__(self, duration: Duration) -> None:
        self.seconds = seconds(duration, "RetryAfter's duration", zero=True)
        super().__init__(f"the activity asked to be retried after {self.seconds:g} s")


@dataclass(frozen=True)
class Policy:
    stop: Any
    wait: Any = _DEFAULT_WAIT
    retry: Any = _OMITTED["retry"]

    @classmethod
    def of(cls, retrying: object, what: str) -> "Policy":
        if retrying is None:
            return NEVER
        if not isinstance(retrying, tenacity.BaseRetrying):
            raise ConfigurationError(
                f"{what} must be None or a tenacity.Retrying(stop=..., wait=...), not {quoted(retrying)}"
            )
        for part in ("stop", "wait", "retry"):
            if _is_async(getattr(retrying, part)):
                raise ConfigurationError(f"in {what}, the {part} strategy is async. Give a plain one.")
        wait = _DEFAULT_WAIT if retrying.wait is _OMITTED["wait"] else retrying.wait
        return cls(retrying.stop, wait, retrying.retry)

    @property
    def judges_results(self) -> bool:
        return self.retry is not _OMITTED["retry"]

    def rejects(self, result: object, state: RetryState, now: float) -> bool:
        return bool(self.retry(_call_state(state, now, result, failed=False)))

    def next_wait(
        self, outcome: object, state: RetryState, now: float, *, failed: bool = True
    ) -> float | None:
        """The seconds before the next attempt, or None to give up."""
        call = _call_state(state, now, outcome, failed=failed)
        if failed and not isinstance(outcome, tenacity.TryAgain | RetryAfter) and not self.retry(call):
            return None
        wait = (
            outcome.seconds if isinstance(outcome, RetryAfter) else float(self.wait(call) if self.wait else 0)
        )
        if math.isnan(wait):
            raise ValueError("the wait strategy returned NaN")
        call.upcoming_sleep = min(max(wait, 0.0), MAX_SECONDS)
        return None if self.stop(call) else call.upcoming_sleep


def following(state: RetryState, wait: float) -> RetryState:
    return RetryState(state.attempt + 1, state.first_started, state.idle_for + wait)


def _is_async(strategy: object) -> bool:
    return inspect.iscoroutinefunction(strategy) or inspect.iscoroutinefunction(type(strategy).__call__)


def _call_state(state: RetryState, now: float, outcome: object, *, failed: bool) -> tenacity.RetryCallState:
    call = tenacity.RetryCallState(_RETRYING, None, (), {})
    call.attempt_number, call.idle_for = state.attempt, state.idle_for
    call.outcome = tenacity.Future.construct(state.attempt, outcome, failed)
    call.start_time, call.outcome_timestamp = state.first_started or now, now
    return call


_RETRYING = tenacity.Retrying()
NEVER = Policy(tenacity.stop_after_attempt(1))
DEFAULT = Policy(tenacity.stop_after_attempt(10))

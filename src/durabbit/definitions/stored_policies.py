"""A retry policy as data, for one that is chosen at a call and so cannot be read from the code.

A strategy is stored as its tenacity name and its constructor's arguments, which are public and stable.
"""

import math
import re
from typing import Any

import tenacity

from durabbit.definitions.retries import NEVER, Policy
from durabbit.errors import ConfigurationError
from durabbit.history.events import StoredPolicy
from durabbit.history.failures import subclasses

_SINGLETONS = ("stop_never", "retry_always", "retry_never")
_COMBINATIONS = {
    "stop_any": "stops",
    "stop_all": "stops",
    "wait_combine": "wait_funcs",
    "wait_chain": "strategies",
    "retry_any": "retries",
    "retry_all": "retries",
}
_BY_EXCEPTION = {
    "retry_if_exception_type": "exception_types",
    "retry_if_not_exception_type": "exception_types",
    "retry_unless_exception_type": "exception_types",
    "retry_if_exception_cause_type": "exception_cause_types",
}
_EXPONENTIAL = ("multiplier", "max", "exp_base", "min")
_ARGUMENTS = {
    "stop_after_attempt": ("max_attempt_number",),
    "stop_after_delay": ("max_delay",),
    "stop_before_delay": ("max_delay",),
    "wait_none": (),
    "wait_fixed": ("wait",),
    "wait_random": ("min", "max"),
    "wait_incrementing": ("start", "increment", "max"),
    "wait_exponential": _EXPONENTIAL,
    "wait_random_exponential": _EXPONENTIAL,
    "wait_exponential_jitter": (*_EXPONENTIAL, "jitter"),
    "retry_if_exception_message": ("message", "match"),
    "retry_if_not_exception_message": ("message", "match"),
}
_ATTRIBUTES = {
    ("wait_fixed", "wait"): "wait_fixed",
    ("wait_random", "min"): "wait_random_min",
    ("wait_random", "max"): "wait_random_max",
}


def store(policy: Policy, what: str) -> StoredPolicy:
    stored = {"stop": _store(policy.stop, what), "wait": _store(policy.wait, what)}
    return stored | {"retry": _store(policy.retry, what)} if policy.judges_results else stored


def load(stored: StoredPolicy) -> Policy:
    retry = _load(stored["retry"]) if "retry" in stored else NEVER.retry
    return Policy(_load(stored["stop"]), _load(stored["wait"]), retry)


def _store(strategy: object, what: str) -> dict[str, Any]:
    for name in _SINGLETONS:
        if strategy is getattr(tenacity, name):
            return {"is": name}
    name = type(strategy).__name__
    if type(strategy) is getattr(tenacity, name, None):
        if name in _COMBINATIONS:
            return {"is": name, "of": [_store(each, what) for each in getattr(strategy, _COMBINATIONS[name])]}
        if name in _BY_EXCEPTION:
            classes = getattr(strategy, _BY_EXCEPTION[name])
            listed = classes if isinstance(classes, tuple) else getattr(classes, "__args__", (classes,))
            return {"is": name, "classes": [_class_name(each) for each in listed]}
        if name in _ARGUMENTS:
            values = {
                each: getattr(strategy, _ATTRIBUTES.get((name, each), each)) for each in _ARGUMENTS[name]
            }
            return {"is": name, "with": {each: _store_value(value) for each, value in values.items()}}
    raise ConfigurationError(
        f"{what} cannot be stored as data, because {name} holds code. "
        "Give this policy to the decorator, where workers read it from the code, in place of .options()."
    )


def _load(stored: dict[str, Any]) -> Any:
    name = stored["is"]
    if name in _SINGLETONS:
        return getattr(tenacity, name)
    if name in _COMBINATIONS:
        return getattr(tenacity, name)(*map(_load, stored["of"]))
    if name in _BY_EXCEPTION:
        # A class that this process has not imported cannot have been raised here.
        known = (each for each in subclasses(BaseException) if _class_name(each) in stored["classes"])
        return getattr(tenacity, name)(tuple(known))
    if name in _ARGUMENTS:
        return getattr(tenacity, name)(**{each: _load_value(value) for each, value in stored["with"].items()})
    raise ConfigurationError(f"a stored retry policy uses {name!r}, which is unknown. Upgrade this process.")


def _store_value(value: object) -> object:
    if isinstance(value, re.Pattern):
        return {"pattern": value.pattern, "flags": value.flags}
    return min(value, 1e300) if isinstance(value, float) and math.isinf(value) else value


def _load_value(value: object) -> object:
    return re.compile(value["pattern"], value["flags"]) if isinstance(value, dict) else value


def _class_name(cls: type) -> str:
    """Without its module, so that moving a module breaks no history."""
    return cls.__name__

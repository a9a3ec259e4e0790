"""An activity as a part of a stored definition, and its call from a process."""

import dataclasses
from typing import Any

import msgspec
from msgspec import Raw

from durabbit.definitions.activity import Activity
from durabbit.definitions.options import ActivitySettings
from durabbit.history import events as ev
from durabbit.patterns.machines.blueprint import Call
from durabbit.values import CancelMode

_IN_CODE_ONLY = ("name", "retry", "raises", "overridden")
_DEFAULTS = ActivitySettings(name="")


async def _on_raw_data(data: Any) -> Raw:
    raise NotImplementedError


_UNTYPED: Activity[[Any], Raw] = Activity(_on_raw_data, ActivitySettings(name="of a machine"))


def stored(activity: Activity[..., Any]) -> Call:
    names = [each.name for each in dataclasses.fields(ActivitySettings) if each.name not in _IN_CODE_ONLY]
    options = {
        name: value
        for name in names
        if (value := getattr(activity._settings, name)) != getattr(_DEFAULTS, name)
    }
    return Call(activity.name, msgspec.to_builtins(options))


async def perform(call: Call, data: Raw, occasion: ev.Occasion) -> Raw:
    """The data stays encoded, so that replay does not depend on today's types."""
    options: dict[str, Any] = call.options | {
        "cancel": CancelMode(call.options.get("cancel", _DEFAULTS.cancel))
    }
    return (await _UNTYPED._as(ActivitySettings(name=call.name, **options), occasion)(data)).copy()

"""The changes that a form can ask for. Each is one call of the client."""

import hashlib
from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from durabbit.client.client import Client
from durabbit.client.run import Run
from durabbit.errors import ConfigurationError, InvalidPayload, RunClosed
from durabbit.history.payloads import syntax_problem
from durabbit.operations.resets import read_point

DONE = {
    "cancel": "The run was asked to cancel.",
    "terminate": "The run was terminated.",
    "signal": "The signal was sent.",
    "pause": "The run was paused.",
    "resume": "The run was resumed.",
    "reset": "The run was reset. This is the new run.",
    "pause_schedule": "The schedule was paused.",
    "resume_schedule": "The schedule was resumed.",
    "trigger_schedule": "The schedule was triggered.",
    "trigger_held": "The schedule was triggered, and its overlap policy skipped or delayed the firing.",
    "rollback": "The build is now the newest.",
}
"""What a page says after each change. Only the key travels in a URL, so a link can put no words there."""


async def on_run(run: Run[Any], action: str, form: Mapping[str, str]) -> None:
    """Make the change to a run that a form asks for."""
    reason = form.get("reason", "").strip() or None
    if action in ("cancel", "terminate") and (info := await run.describe()).closed_at:
        raise RunClosed(f"run {run.id!r} had already ended: {info.status}")
    match action:
        case "cancel":
            await run.cancel(reason)
        case "terminate":
            await run.terminate(reason)
        case "signal":
            await run.signal(form.get("name", ""), _json(form.get("value", "")), key=_key(form))
        case "pause":
            await run.pause()
        case "resume":
            await run.resume()
        case "reset":
            await run.reset(read_point(form.get("to", "")), reason=reason)
        case _:
            raise ConfigurationError(f"a run has no action {action!r}")


async def on_schedule(client: Client, id: str, action: str, form: Mapping[str, str]) -> str:
    """Make the change to a schedule that a form asks for, and return its key in DONE."""
    schedule = client.get_schedule(id)
    match action:
        case "pause":
            await schedule.pause()
        case "resume":
            await schedule.resume()
        case "trigger":
            if await schedule.trigger(key=_key(form)) is None:
                return "trigger_held"
        case _:
            raise ConfigurationError(f"a schedule has no action {action!r}")
    return f"{action}_schedule"


async def on_build(client: Client, name: str, action: str) -> None:
    """Make the change to a build that a form asks for."""
    if action != "rollback":
        raise ConfigurationError(f"a build has no action {action!r}")
    await client.rollback(name)


def _key(form: Mapping[str, str]) -> str | None:
    """A form that is sent twice takes effect once, unless its value was changed in between."""
    once, value = form.get("once"), form.get("value", "")
    return hashlib.sha256(f"{once} {value}".encode()).hexdigest() if once else None


def _json(typed: str) -> Raw | None:
    if not typed.strip():
        return None
    if problem := syntax_problem(typed):
        raise InvalidPayload(f'the value is not JSON: {problem}. Text needs double quotes, as in "ada".')
    return Raw(typed.strip().encode())

"""The page of one run, the changes that it offers, and its events as JSON."""

import contextlib
import secrets
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from durabbit.client import description
from durabbit.client.run import Run
from durabbit.client.search import label_text
from durabbit.dashboard import excerpts, messages, run_view
from durabbit.dashboard.guard import Form
from durabbit.dashboard.messages import Composer
from durabbit.dashboard.visits import Visit, once_key, redirect
from durabbit.errors import ConfigurationError, Error, NotFound, RunClosed, Unavailable, UnreadableData
from durabbit.history import events as ev
from durabbit.history.labels import checked_changes
from durabbit.operations import backoffs, control, labelling, large_values, reads
from durabbit.operations.resets import read_point
from durabbit.ports.store import StoredRun
from durabbit.values import Status, identifier, reason_text

_BANNERS = {
    "start": "The run was started.",
    "cancel": "The run was asked to cancel.",
    "terminate": "The run was terminated.",
    "signal": "The signal was sent.",
    "pause": "The run was paused.",
    "resume": "The run was resumed.",
    "reset": "The run was reset. This is the new run.",
    "accept": "The recorded arguments were accepted.",
    "update": "The update was carried out.",
    "request": "The request was carried out.",
    "retry": "What waited for a retry is being tried now.",
    "no_retry": "Nothing was waiting for a retry.",
    "label": "The labels were saved.",
}


async def show(visit: Visit) -> Response:
    return await _page(visit, {"to": visit.query.get("to", ""), "name": visit.query.get("name", "")})


async def change(visit: Visit) -> Response:
    form, run, action = await visit.form(has_payload=True), await _handle(visit), visit.query.get("act", "")
    try:
        if action == "delete":
            with contextlib.suppress(NotFound):  # The form was sent twice.
                await run.delete()
            return redirect("", done="delete")
        if action in ("signal", "update", "command", "proceed", "set_state"):
            return await _send(visit, run, action, form)
        done = await _control(run, action, form)
    except Error as error:
        return await _page(visit, form, error)
    return redirect("run", id=run.id, run_id=run._run_id_, done=done)


async def event(visit: Visit) -> Response:
    connection, position = await visit.connection(), _position(visit, "position") or 0
    entry = await excerpts.entry(connection, run := await (await _handle(visit))._locate_(), position)
    whole = await large_values.whole_if_kept(connection, run.run_id, entry.event)
    return Response(ev.encode(ev.shown(whole)), media_type="application/json")


async def _page(visit: Visit, form: Mapping[str, str], error: Exception | None = None) -> Response:
    handle, connection, trace_url = await _handle(visit), await visit.connection(), visit.site.trace_url
    run, answer = await handle._locate_(), visit.query.get("answer")
    shared: dict[str, Any] = {
        "banners": _BANNERS,
        "is_latest": await _is_latest(handle, run),
        "form": form,
        "problems": getattr(error, "problems", {}),
        "is_doubtful": isinstance(error, messages.Doubtful),
        # A refusal is kept under the form's key, so only a request that may be stored keeps that.
        "kept_once": form.get("once") if isinstance(error, Unavailable) else None,
    }
    try:
        view = await run_view.read(
            handle, run, before=_position(visit, "before"), whole="whole" in visit.query
        )
        reply = await messages.reply(connection, run, identifier(answer, "the answer")) if answer else None
    except UnreadableData as damage:
        return visit.page(
            "run_unreadable", error, info=description.summary(run), damage=str(damage), **shared
        )
    as_json = form.get("as") != "fields" if error else visit.query.get("as") == "json"
    return visit.page(
        "run",
        error,
        view=view,
        now=view.recent.now,
        trace_link=trace_url and trace_url.replace("{trace_id}", view.trace_id or ""),
        reply=reply,
        composer=await _composer(visit, handle, form, as_json=as_json),
        **shared,
    )


async def _composer(
    visit: Visit, run: Run[Any], form: Mapping[str, str], *, as_json: bool
) -> Composer | None:
    name = form.get("name", "").strip()
    match None if visit.site.read_only else visit.query.get("act"):
        case "signal":
            return await messages.composer(run, "signal", name, as_json=as_json)
        case "update":
            return await messages.composer(run, "update", name, as_json=as_json)
        case "command":
            return await messages.command_composer(run, name, visit.query.get("via", ""), as_json=as_json)
    return None


async def _send(visit: Visit, run: Run[Any], action: str, form: Form) -> Response:
    key, name = once_key(form) or secrets.token_hex(16), form.get("name", "").strip()
    composer = await _composer(visit, run, form, as_json=False) if form.get("as") == "fields" else None
    value = (composer or Composer(name, None, as_json=True)).value(form, visit.zone)
    is_checked = "unchecked" not in form
    if action == "command" and is_checked and not composer and (via := visit.query.get("via")):
        await messages.check_command(run, name, via, value)
    if action not in ("signal", "update"):
        answer = await messages.request(run, action, form, value, key)
        return await _answered(visit, run.id, None, answer)  # A revival is a new run.
    if is_checked:
        await messages.check(run, "signal" if action == "signal" else "update", name, value)
    if action == "update":
        return await _answered(visit, run.id, run._run_id_, await messages.update(run, name, value, key))
    await run.signal(name, value, key=key)
    return redirect("run", id=run.id, run_id=run._run_id_, done=action)


async def _answered(visit: Visit, id: str, run_id: str | None, answer: str) -> Response:
    """An answer stays on the page until it is dismissed. A mere success is a banner, which clears itself."""
    connection = await visit.connection()
    reply = await messages.reply(connection, await reads.locate(connection, id, run_id), answer)
    if reply.state == "completed" and not (reply.result or reply.problem):
        return redirect("run", id=id, run_id=run_id, done=reply.subject)
    return redirect("run", id=id, run_id=run_id, answer=answer)


async def _control(run: Run[Any], action: str, form: Form) -> str:
    """Make a change, and give its key in `_BANNERS`."""
    reason = form.get("reason", "").strip() or None
    if action in ("cancel", "terminate") and (stored := await run._locate_()).outcome is not None:
        was_done = stored.cancel if action == "cancel" else stored.status == Status.TERMINATED
        if was_done and await _is_latest(run, stored):  # As when the form is sent twice.
            return action
        raise RunClosed(f"run {run.id!r} had already ended: {stored.status}")
    match action:
        case "cancel":
            await run.cancel(reason)
        case "terminate":
            await run.terminate(reason)
        case "pause":
            await run.pause()
        case "resume":
            await run.resume()
        case "reset":
            await run.reset(read_point(form.get("to", "")), reason=reason)
        case "accept":
            await _accept(run, reason_text(reason), once_key(form))
        case "retry":
            return "retry" if await _retry(run, form) else "no_retry"
        case "label":  # Only what was edited, since the code may have changed others meanwhile.
            old, new = label_text.read(form.get("was", "")), label_text.read(form.get("labels", ""))
            if changes := {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}:
                stored, changes = await run._locate_(), checked_changes(changes, {})
                await labelling.label(run._connection_, stored, changes, key=once_key(form))
        case _:
            raise ConfigurationError(f"a run has no action {action!r}")
    return action


async def _accept(handle: Run[Any], reason: str | None, key: str | None) -> None:
    connection, run, key = handle._connection_, await handle._locate_(), key and f"accept/{key}"
    if key not in await connection.store.keys(run.run_id):  # Else the form was sent twice.
        await control.accept_arguments(connection, run, reason, key)


async def _retry(handle: Run[Any], form: Form) -> bool:
    """End the run's backoffs, and say whether it had any. A repeat of the form leaves the next ones alone."""
    connection, run, key = handle._connection_, await handle._locate_(), once_key(form)
    # Named first, so that a repeat which does not see the mark yet can end only the same ones.
    names = await backoffs.retry_now(connection, run, dry_run=True)
    if key and await connection.store.reply(run.run_id, f"retry/{key}"):
        return True
    if key and names:
        await connection.store.keep_reply(run.run_id, f"retry/{key}", b"true")
    await backoffs.retry_now(connection, run, dry_run=False, only=names)
    return bool(names)


async def _is_latest(handle: Run[Any], run: StoredRun) -> bool:
    return (await reads.locate(handle._connection_, run.id, None)).run_id == run.run_id


async def _handle(visit: Visit) -> Run[Any]:
    return (await visit.client()).get(visit.query.get("id", ""), run_id=visit.query.get("run_id") or None)


def _position(visit: Visit, name: str) -> int | None:
    if (typed := visit.query.get(name)) is None:
        return None
    if not typed.isdecimal() or len(typed) > 15:
        raise ConfigurationError(f"{name} must be a position in the history, not {typed[:50]!r}")
    return int(typed)

"""The page that tries an action on many runs, and from which its job is started."""

import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import structs
from starlette.exceptions import HTTPException
from starlette.responses import Response

from durabbit.client.bulk.actions import DONE
from durabbit.client.bulk.rules import RULES
from durabbit.client.search.filters import RunFilter
from durabbit.dashboard import bulk_form, filter_form, guard
from durabbit.dashboard.guard import Form
from durabbit.dashboard.visits import Visit, once_key, redirect
from durabbit.errors import ConfigurationError, Error
from durabbit.history import events as ev
from durabbit.values import identifier

TRIED = 200
"""How many runs a dry run tries, unless it is asked to try all."""
_WORD_FOR_ALL = "all"
_DECISIVE = ("to", "name", "value", "unchecked", "set", "remove")
"""The fields on which a dry run's answer depends."""


@dataclass(frozen=True)
class _Choice:
    """The runs that a page is about: those that were ticked, or else those that match a filter."""

    ticked: list[tuple[str, str]]
    """Each one's id and run id."""
    wanted: RunFilter
    """Its times are fixed, and it takes no run that has started since the page was opened."""
    is_everything: bool = False
    """Whether the filter was empty."""

    @property
    def keywords(self) -> dict[str, Any]:
        return {"runs": self.ticked} if self.ticked else self.wanted.keywords()


async def show(visit: Visit) -> Response:
    if visit.site.read_only:
        raise HTTPException(403, guard.READ_ONLY)
    return await _page(visit, await _asked_for(visit), {})


async def change(visit: Visit) -> Response:
    form, name = await visit.form(has_payload=True), visit.query.get("act", "")
    offer, choice = bulk_form.offer_for(name), await _confirmed(visit, form)
    if form.get("step") != "start" or form.get("tried") != _digest(form):
        return await _page(visit, choice, form)
    try:
        if choice.is_everything and form.get("word", "").strip().lower() != _WORD_FOR_ALL:
            raise ConfigurationError(
                f"no filter is set, so type “{_WORD_FOR_ALL}” to take every run of the app"
            )
        id = f"{name}-{(once_key(form) or secrets.token_hex(8))[:16]}"
        job = await (await visit.client()).bulk(
            offer.action(form), id=id, rate=bulk_form.rate(form), **choice.keywords
        )
    except Error as error:
        return await _page(visit, choice, form, error)
    return redirect("job", id=job.id, done="start")


async def _asked_for(visit: Visit) -> _Choice:
    """The runs that the list, or a link, has asked for."""
    connection, query = await visit.connection(), visit.query
    if query.get("scope", "ticked" if "run" in query else "") == "ticked":
        run_ids = [identifier(each, "a run id") for each in query.getlist("run")]
        if not run_ids:
            raise ConfigurationError("no run is ticked. Go back and tick some, or choose all that match.")
        ids = {each.run_id: each.id for each in await connection.store.entries_of(connection.app, run_ids)}
        # A run that has been deleted meanwhile is left for the dry run to refuse.
        return _Choice([(ids.get(each, each), each) for each in run_ids], RunFilter())
    filter_form.refuse_misspelt(query)
    now = ev.moment(await connection.store.now())
    wanted = filter_form.read(query, now, visit.zone)
    until = min(wanted.until or now, now)
    return _Choice([], structs.replace(wanted, until=max(until, wanted.since or until)), not wanted)


async def _confirmed(visit: Visit, form: Form) -> _Choice:
    """The runs that this page has put into its form."""
    ticked = [(id, run_id) for run_id, _, id in (each.partition(" ") for each in form.getlist("run"))]
    wanted = filter_form.read(form, (await visit.connection()).now(), visit.zone)
    return _Choice(ticked, wanted, "everything" in form)


async def _page(
    visit: Visit, choice: _Choice, form: Mapping[str, str], error: Error | None = None
) -> Response:
    offer, dry_run = bulk_form.offer_for(name := visit.query.get("act", "")), None
    if form or not offer.needs_input:
        try:
            limit = None if form.get("step") == "try_all" else TRIED
            dry_run = await (await visit.client()).dry_run(offer.action(form), limit=limit, **choice.keywords)
        except Error as problem:
            error = problem
    return visit.page(
        "bulk",
        error,
        act=name,
        offer=offer,
        done_so=DONE[name],
        takes_open_runs=RULES[name].is_for_open_runs,
        choice=choice,
        form=form,
        dry_run=dry_run,
        tried=_digest(form),
        is_decisive=any(each in _DECISIVE for each in offer.fields),
        word_for_all=_WORD_FOR_ALL,
    )


def _digest(form: Mapping[str, str]) -> str:
    """It tells whether a form still has what its dry run was made with."""
    return hashlib.sha256(repr([form.get(each, "").strip() for each in _DECISIVE]).encode()).hexdigest()

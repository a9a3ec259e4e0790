"""The list of runs, and the search box that leads to it."""

from starlette.responses import Response

from durabbit.client.search import listing
from durabbit.connection.routes import BULK_WORKFLOW
from durabbit.dashboard import bulk_form, filter_form, run_list
from durabbit.dashboard.fleet import Fleet
from durabbit.dashboard.visits import Visit, redirect
from durabbit.errors import ConfigurationError
from durabbit.values import identifier

_BANNERS = {"delete": "The run was deleted."}


async def show(visit: Visit) -> Response:
    connection, typed = await visit.connection(), filter_form.typed_in(visit.query)
    fleet, now = await Fleet.read(connection), connection.now()
    try:
        filter_form.refuse_misspelt(visit.query)
        wanted = filter_form.read(typed, now, visit.zone)
        runs = await run_list.read(connection, wanted, visit.query.get("page") or None, fleet)
    except ConfigurationError as error:
        return visit.page("runs", error, typed=typed, wanted=None, fleet=fleet)
    return visit.page(
        "runs",
        banners=_BANNERS,
        typed=typed,
        wanted=wanted,
        runs=runs,
        namesake=wanted.id_prefix and await connection.find(wanted.id_prefix),
        offers=bulk_form.OFFERS,
        likely=bulk_form.likely_action(wanted),
        fleet=fleet,
        now=now,
    )


async def search(visit: Visit) -> Response:
    """Open the run that the text names, or list the ids that begin with it, or else those that have it."""
    if not (text := visit.query.get("q", "").strip()):
        return redirect("")
    connection, text = await visit.connection(), identifier(text, "the text to find")

    async def ids(field: str) -> set[str]:
        wanted = filter_form.read({field: text}, connection.now(), visit.zone)
        return {run.id for run in (await listing.page(connection, wanted, run_list.PAGE)).runs}

    if owners := await ids("run_id"):
        return redirect("run", id=owners.pop(), run_id=text.lower())
    beginning_so = await ids("id_prefix")
    if (namesake := await connection.find(text)) and beginning_so <= {text}:
        return redirect("job" if namesake.workflow == BULK_WORKFLOW else "run", id=text)
    if [each.casefold() for each in beginning_so] == [text.casefold()]:
        return redirect("run", id=beginning_so.pop())
    return redirect("", **{"id_prefix" if beginning_so else "id_contains": text})

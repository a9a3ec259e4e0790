"""The overview: how many runs there are, what has happened over time, and what is wrong."""

import asyncio
from collections.abc import Mapping

from starlette.responses import Response

from durabbit.client.search import counting, overview
from durabbit.client.search.filters import HeldBy, RunFilter
from durabbit.connection.connection import Connection
from durabbit.dashboard import chart, filter_form
from durabbit.dashboard.fleet import Fleet
from durabbit.dashboard.visits import Visit
from durabbit.errors import ConfigurationError
from durabbit.values import Count

_FIELDS = ("workflow", "since", "until")


async def show(visit: Visit) -> Response:
    connection = await visit.connection()
    typed = {field: text for field, text in filter_form.typed_in(visit.query).items() if field in _FIELDS}
    fleet, now = await Fleet.read(connection), connection.now()
    try:
        filter_form.refuse_misspelt(visit.query)
        wanted = filter_form.read(typed, now, visit.zone)
        found = await overview.read(connection, wanted, visit.zone)
    except ConfigurationError as error:
        return visit.page("overview", error, typed=typed, fleet=fleet)
    return visit.page(
        "overview",
        typed=typed,
        found=found,
        chart=chart.of(found.intervals, visit.zone),
        held=await _held(connection, wanted.workflow),
        fleet=fleet,
        now=now,
    )


async def _held(connection: Connection, workflow: str | None) -> Mapping[HeldBy, Count]:
    filters = [RunFilter(workflow=workflow, held_by=each) for each in HeldBy]
    counts = await asyncio.gather(*(counting.count(connection, each, quickly=True) for each in filters))
    return dict(zip(HeldBy, counts, strict=True))

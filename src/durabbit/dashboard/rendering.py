"""The templates, and what they may call."""

from datetime import datetime
from urllib.parse import quote, urlencode

import jinja2
from markupsafe import Markup, escape

from durabbit.client.search.overview import Figure
from durabbit.connection.routes import Route
from durabbit.dashboard import excerpts, filter_form, formats, timeline
from durabbit.operations.builds import NO_NAME
from durabbit.values import Count, Status


def link(page: str, /, **query: object) -> str:
    """A relative URL. An id goes in the query, where no proxy or browser takes its / or .. for a path's."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return (page or "./") + (f"?{urlencode(given, quote_via=quote)}" if given else "")


def _shown(value: object) -> object:
    """Every expression passes through here before it is escaped."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return formats.visible(value)
    return "" if value is None else value


def _runs(count: Count | Figure) -> str:
    return f"{count.text} run" + "s" * (count.text != "1")


def _clock(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    auto_reload=False,
    finalize=_shown,
    lstrip_blocks=True,
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
)
templates.filters.update(
    clock=_clock,
    counted=formats.counted,
    failure=timeline.failure_in,
    duration=formats.length,
    payload=formats.payload,
    payloads=timeline.payloads_in,
    relative=formats.relative,
    route=Route.parse,
    runs=_runs,
    thousands="{:,}".format,
    verbatim=escape,  # For a field that the browser sends back, in which `visible` must change nothing.
    with_moments=filter_form.with_moments,
    words=formats.words,
)
templates.globals.update(
    link=link,
    label_filter=filter_form.label_filter,
    FILTER_NAMES=filter_form.NAMES,
    HOLDS=filter_form.HOLDS,
    STATUSES=list(Status),
    NO_NAME=NO_NAME,
    PAGE=excerpts.PAGE,
    RECENT=excerpts.RECENT,
)

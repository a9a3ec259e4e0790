"""How many runs a bulk job touches at a time, and how long it then waits."""

import math

_PAGE = 50
_PAGES_A_SECOND = 10
_MOST_PAGES = 4000
"""It keeps a job's history short of the length at which a run is told to continue as new."""
_REST = 2
"""Times the work. The runs that a page has repaired need some of the rest, and live runs must keep half."""
_LONGEST_REST = 5.0


def page_size(total: int, rate: float | None) -> int:
    """The number of runs in each page of a job."""
    if rate is None:
        return _PAGE
    return max(min(math.ceil(rate / _PAGES_A_SECOND), _PAGE), math.ceil(total / _MOST_PAGES))


def next_page(began: float, now: float, runs: int, rate: float | None) -> float:
    """When the page is due that follows one of this many runs.

    With no rate, a job rests for longer than it has worked. So it slows down when the servers are busy.
    """
    return now + min(_REST * (now - began), _LONGEST_REST) if rate is None else began + runs / rate

"""Spaces starts evenly, for every kind of `rate`."""

_CATCH_UP_SECONDS = 0.05
_IDLE_SECONDS = 1.0


def next_turn(planned: float | None, now: float) -> float:
    """A timer is always a little late. Making that up keeps the rate; making up more would be a burst."""
    if planned is None or now - planned > _IDLE_SECONDS:
        return now
    return max(planned, now - _CATCH_UP_SECONDS)

"""The signals that the step in hand has yet to feed, which `Signal.pending` counts."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from durabbit.history import events as ev


class Upcoming:
    """The arrivals of one step, and how far the step has got through them."""

    def __init__(self, arrivals: Sequence[ev.Event]) -> None:
        self.taken = 0
        """How many of the arrivals lie behind."""
        self._arrivals = arrivals
        self._places: dict[str, list[int]] = {}

    @property
    def was_counted(self) -> bool:
        """Whether the code has asked how many signals there are."""
        return bool(self._places)

    def count(self, name: str, fits: Callable[[ev.SignalReceived], bool]) -> int:
        """How many signals of this name that fit are yet to be fed."""
        if name not in self._places:
            self._places[name] = [
                place
                for place, event in enumerate(self._arrivals[self.taken :], self.taken)
                if isinstance(event, ev.SignalReceived) and event.name == name and fits(event)
            ]
        return len(self._places[name]) - bisect_left(self._places[name], self.taken)

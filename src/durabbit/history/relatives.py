"""The runs that must hear of a run's end: those that wait for it, and its children."""

from msgspec import Struct

from durabbit.history import events as ev
from durabbit.values import OnParentClose


class Relatives(Struct):
    """Built from events alone, so that a terminated run needs no replay."""

    followers: list[ev.Parent] = []
    children: dict[int, ev.ChildScheduled] = {}
    """The open children that are not to be abandoned."""

    def observe(self, event: ev.Event) -> None:
        if isinstance(event, ev.RunStarted) and event.parent:
            self.followers.append(event.parent)
        elif isinstance(event, ev.RunFollowed):
            self.followers.append(event.follower)
        elif isinstance(event, ev.ChildScheduled) and event.on_parent_close != OnParentClose.ABANDON:
            self.children[event.number] = event
        elif isinstance(event, ev.ChildClosed | ev.Refused) or (
            isinstance(event, ev.ChildStarted) and not event.created
        ):
            self.children.pop(event.number, None)

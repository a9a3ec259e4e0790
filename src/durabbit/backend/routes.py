"""A route says who can do a piece of work: the workers of one app and queue that know one name."""

from typing import NamedTuple

RUNS = "runs"
ACTIVITIES = "activities"


class Route(NamedTuple):
    app: str
    queue: str
    kind: str
    name: str

    @classmethod
    def parse(cls, text: str) -> "Route":
        return cls(*text.split("/", 3))

    @property
    def transport_queue(self) -> str:
        return transport_queue(self.queue, self.kind)


def route(app: str, queue: str, kind: str, name: str) -> str:
    return f"{app}/{queue}/{kind}/{name}"


def transport_queue(queue: str, kind: str) -> str:
    return f"{queue}.{kind}"

"""What is measured, and the targets that the figures must meet."""

from dataclasses import dataclass
from typing import NamedTuple


class Case(NamedTuple):
    subject: str  # measured by benchmarks/<subject>_bench.py
    mode: str
    workload: str


Figures = dict[str, float]


@dataclass(frozen=True)
class Target:
    """A bound on the ratio of one case's figure to another's."""

    title: str
    case: Case
    baseline: Case
    figure: str
    bound: float
    at_least: bool

    def ratio(self, results: dict[Case, Figures]) -> float | None:
        if self.case not in results or self.baseline not in results:
            return None
        return results[self.case][self.figure] / results[self.baseline][self.figure]

    def missed(self, results: dict[Case, Figures]) -> bool:
        ratio = self.ratio(results)
        return ratio is not None and (ratio < self.bound if self.at_least else ratio > self.bound)


CASES = [
    Case(subject, mode, workload)
    for subject, mode, workloads in [
        ("durabbit", "queue", ["W1", "W2", "W3"]),
        ("durabbit", "local", ["W1", "W2", "W3"]),
        ("durabbit", "daemon", ["W3"]),
        ("dbos", "direct", ["W1", "W2", "W3"]),
        ("limit", "packed", ["W1", "W2", "W3"]),
        ("limit", "local", ["W1", "W2"]),
    ]
    for workload in workloads
]

TARGETS = [
    Target(
        "W1, against DBOS",
        Case("durabbit", "queue", "W1"),
        Case("dbos", "direct", "W1"),
        "per_second",
        bound=3,
        at_least=True,
    ),
    *(
        Target(
            f"W3 median in {processes}, against the limit",
            Case("durabbit", mode, "W3"),
            Case("limit", "packed", "W3"),
            "p50_ms",
            bound=4,
            at_least=False,
        )
        for mode, processes in [("queue", "one process"), ("daemon", "two processes")]
    ),
]

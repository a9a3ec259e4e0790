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
        ("durabbit", "queue", "W1 W2 W3 W4"),
        ("durabbit", "local", "W1 W2 W3"),
        ("durabbit", "daemon", "W3"),
        ("durabbit", "kombu", "W1"),
        ("dbos", "direct", "W1 W2 W3 W4"),
        ("celery", "prefork", "W1 W2 W3"),
        ("temporal", "regular", "W1 W2 W3"),
        ("temporal", "local", "W1 W2"),
        ("limit", "packed", "W1 W2 W3"),
        ("limit", "local", "W1 W2"),
    ]
    for workload in workloads.split()
]


def _target(workload: str, mode: str, figure: str, relation: str, bound: float, baseline: str) -> Target:
    title = f"{workload} {figure} of durabbit {mode}, against {baseline}"
    cases = Case("durabbit", mode, workload), Case(*baseline.split(), workload)
    return Target(title, *cases, figure, bound, at_least=relation == ">=")


TARGETS = [
    _target("W1", "queue", "per_second", ">=", 8, "dbos direct"),
    _target("W1", "local", "per_second", ">=", 12, "dbos direct"),
    _target("W1", "queue", "peak_mib", "<=", 1, "dbos direct"),
    _target("W1", "kombu", "per_second", ">=", 0.5, "durabbit queue"),
    _target("W1", "kombu", "per_second", ">=", 1, "celery prefork"),
    _target("W2", "local", "p50_ms", "<=", 1 / 3, "dbos direct"),
    _target("W2", "queue", "p50_ms", "<=", 1.3, "limit packed"),
    _target("W3", "queue", "p50_ms", "<=", 2, "limit packed"),
    _target("W3", "daemon", "p50_ms", "<=", 2, "limit packed"),
    _target("W4", "queue", "per_second", ">=", 4, "dbos direct"),
]

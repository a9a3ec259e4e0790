"""The results as Markdown tables, aligned so that they read well in a terminal too."""

from benchmarks.plan import TARGETS, Case, Figures
from benchmarks.workloads import WORKLOADS


def describe(figures: Figures | None) -> str:
    if figures is None:
        return ""
    if "per_second" in figures:
        return f"{figures['per_second']:,.0f}"
    return f"{figures['p50_ms']:.1f} / {figures['p99_ms']:.1f}"


def figures_table(results: dict[Case, Figures]) -> str:
    rows = [
        [subject, mode, *(describe(results.get(Case(subject, mode, workload))) for workload in WORKLOADS)]
        for subject, mode in dict.fromkeys((case.subject, case.mode) for case in results)
    ]
    return table(
        ["subject", "mode", "W1 workflows/s", "W2 median / p99 ms", "W3 median / p99 ms", "W4 activities/s"],
        rows,
    )


def spread_table(samples: dict[Case, list[Figures]]) -> str:
    """The lowest and the highest round of each figure that a chart or a target uses."""

    def spread(rounds: list[Figures] | None) -> str:
        values = [each.get("per_second") or each["p50_ms"] for each in rounds or ()]
        digits = 0 if rounds and "per_second" in rounds[0] else 1
        return f"{min(values):,.{digits}f} to {max(values):,.{digits}f}" if values else ""

    rows = [
        [subject, mode, *(spread(samples.get(Case(subject, mode, workload))) for workload in WORKLOADS)]
        for subject, mode in dict.fromkeys((case.subject, case.mode) for case in samples)
    ]
    return table(["subject", "mode", *WORKLOADS], rows)


def targets_table(results: dict[Case, Figures]) -> str:
    rows = []
    for target in TARGETS:
        bound = f"at {'least' if target.at_least else 'most'} {target.bound:.3g}x"
        if (ratio := target.ratio(results)) is None:
            rows.append([target.title, bound, "", "not measured"])
        else:
            rows.append([target.title, bound, f"{ratio:.2f}x", "MISSED" if target.missed(results) else "met"])
    return table(["target", "bound", "ratio", "verdict"], rows)


def table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)

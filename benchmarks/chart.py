"""The README's chart, as SVG that reads in light and dark."""

from benchmarks.plan import Case, Figures

PANELS = [
    ("W1", "per_second", "Workflows a second", "three activities each; more is better"),
    ("W3", "p50_ms", "Milliseconds to cancel a running activity", "median; less is better"),
]
NAMES = {
    ("durabbit", "local"): "durabbit, local=True",
    ("durabbit", "queue"): "durabbit, through RabbitMQ",
    ("dbos", "direct"): "DBOS",
    ("celery", "prefork"): "Celery (not durable)",
    ("temporal", "local"): "Temporal dev server, local",
    ("temporal", "regular"): "Temporal dev server",
}
STYLE = """text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.title { font-weight: 600; font-size: 14px }
.note { fill: #59636e } rect { fill: #9aa4af } rect.durabbit { fill: #e8590c } rect.ground { fill: #fff }
@media (prefers-color-scheme: dark) {
    text { fill: #e6edf3 } .note { fill: #9198a1 } rect.ground { fill: #0d1117 }
}"""
LABELS, PANEL, LONGEST_BAR, TOP, ROW = 200, 320, 240, 58, 28


def draw(results: dict[Case, Figures]) -> str:
    width, height = LABELS + PANEL * len(PANELS), TOP + ROW * len(NAMES) + 6
    parts = [f'<rect class="ground" width="{width}" height="{height}"/>']
    for row, name in enumerate(NAMES.values()):
        parts.append(f'<text x="{LABELS - 12}" y="{TOP + ROW * row + 14}" text-anchor="end">{name}</text>')
    for column, (workload, figure, title, note) in enumerate(PANELS):
        x = LABELS + PANEL * column
        parts.append(f'<text class="title" x="{x}" y="22">{title}</text>')
        parts.append(f'<text class="note" x="{x}" y="41">{note}</text>')
        cases = {row: Case(*key, workload) for row, key in enumerate(NAMES) if (*key, workload) in results}
        most = max(results[case][figure] for case in cases.values())
        for row, case in cases.items():
            value, y = results[case][figure], TOP + ROW * row
            length, label = max(LONGEST_BAR * value / most, 2), f"{value:,.{0 if value >= 10 else 1}f}"
            parts.append(f'<rect class="{case.subject}" x="{x}" y="{y}" width="{length:.1f}" height="19"/>')
            parts.append(f'<text x="{x + length + 6:.1f}" y="{y + 14}">{label}</text>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}">'
    return "\n".join([head, f"<style>{STYLE}</style>", *parts, "</svg>\n"])

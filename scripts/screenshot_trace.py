"""Runs the demo with its spans going to a private Jaeger, and saves Jaeger's view of the subscription.

    pip install opentelemetry-exporter-zipkin-json
    python -m scripts.screenshot_trace

The Jaeger that conda-forge has takes Zipkin's format and not OTLP, hence that exporter.
"""

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import entry_points
from pathlib import Path

from opentelemetry import trace
from playwright.sync_api import sync_playwright

import durabbit
from durabbit.telemetry.exporting import exporting
from examples import demo
from scripts.chromium import launch_options
from scripts.installers import install
from scripts.ports import HOST, Port
from scripts.processes import ServerError, ServerProcess

ROOT = Path(__file__).resolve().parent.parent
IMAGE = ROOT / "docs/images/trace.png"

_EXPORTER = "zipkin_json"
_UNUSED_LISTENERS = (
    "admin.http.host-port",
    "collector.http-server.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
    "query.grpc-server.host-port",
)


@contextlib.contextmanager
def jaeger(directory: Path) -> Iterator[tuple[str, str]]:
    """Gives the URLs for spans and for people. Every listener is on loopback."""
    spans, pages = Port(), Port()
    ports = {name: Port() for name in (*_UNUSED_LISTENERS, "collector.grpc-server.host-port")}
    ports |= {"collector.zipkin.host-port": spans, "query.http-server.host-port": pages}
    flags = [f"--{name}={HOST}:{port.number}" for name, port in ports.items()]
    flags.append(f"--reporter.grpc.host-port={HOST}:{ports['collector.grpc-server.host-port'].number}")
    program = install("Jaeger", {"conda": "jaeger"}) / "bin/jaeger-all-in-one"
    server = ServerProcess(
        [program, *flags],
        log=directory / "jaeger.log",
        stop_signal=signal.SIGKILL,
        env={"JAEGER_DISABLED": "true"},
    )
    try:
        server.wait_until(lambda: spans.listening() and pages.listening())
        yield f"http://{HOST}:{spans.number}/api/v2/spans", f"http://{HOST}:{pages.number}"
    finally:
        server.stop()


async def story() -> str:
    """A subscription outlives a killed worker, and is cancelled. Returns the id of its trace."""
    async with demo.app.connect() as client:
        with trace.get_tracer(__name__).start_as_current_span("a subscription, from start to cancel") as span:
            os.environ["OTEL_SERVICE_NAME"] = "worker-1"
            async with demo.command("worker", "--lease", "5s") as first:
                await demo.relay(first, until="is ready")
                run = await client.start(demo.subscription.options(id="sub-ada"), "ada")
                await demo.relay(first, until="charged ada")
                await asyncio.sleep(demo.MONTH / 3)
                first.kill()
                await first.wait()
            os.environ["OTEL_SERVICE_NAME"] = "worker-2"
            async with demo.command("worker", "--lease", "5s") as second:
                await demo.relay(second, until="the bank does not answer")
                await asyncio.sleep(demo.MONTH / 2)
                await run.cancel("moved abroad")
                with contextlib.suppress(durabbit.WorkflowCancelled):
                    await run.result()
    return trace.format_trace_id(span.get_span_context().trace_id)


def photograph(url: str) -> None:
    with sync_playwright() as playwright, playwright.chromium.launch(**launch_options()) as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 900}, device_scale_factor=1.5)
        page.goto(url)
        page.add_style_tag(content=".anticon { visibility: hidden }")  # Their font is on the internet.
        page.get_by_text("activity say_goodbye").first.wait_for()
        page.get_by_text("activity charge").last.click()
        page.get_by_text("Tags").first.wait_for()
        last = page.locator(".span-row").last.bounding_box()
        assert last
        IMAGE.parent.mkdir(exist_ok=True)
        page.screenshot(
            path=IMAGE, clip={"x": 0, "y": 0, "width": 1280, "height": last["y"] + last["height"] + 8}
        )


def main() -> None:
    if _EXPORTER not in entry_points(group="opentelemetry_traces_exporter").names:
        raise ServerError("First run: pip install opentelemetry-exporter-zipkin-json")
    for name in [name for name in os.environ if name.startswith(("OTEL_", "DURABBIT_"))]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as directory, jaeger(Path(directory)) as (for_spans, for_people):
        os.environ.update(
            DURABBIT_STORE=f"sqlite:///{directory}/demo.db",
            OTEL_TRACES_EXPORTER=_EXPORTER,
            OTEL_EXPORTER_ZIPKIN_ENDPOINT=for_spans,
            OTEL_BSP_SCHEDULE_DELAY="50",
        )
        with exporting("storefront"):
            trace_id = asyncio.run(story())
        photograph(f"{for_people}/trace/{trace_id}")
    print(f"Saved {IMAGE.relative_to(ROOT)}")


if __name__ == "__main__":
    try:
        main()
    except (ServerError, durabbit.Error) as error:
        sys.exit(f"error: {error}")

"""The instruments. An attribute is a name from the code or an outcome, and never an id."""

from opentelemetry import metrics

_meter = metrics.get_meter("durabbit")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


enabled = False
"""Whether an SDK was there when a worker last looked. To ask at each attempt would cost too much."""


def look_for_sdk() -> None:
    global enabled
    enabled = not type(metrics.get_meter_provider()).__module__.startswith("opentelemetry.metrics.")


def _durations(name: str, description: str) -> metrics.Histogram:
    return _meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS)


runs = _meter.create_counter("durabbit.runs", "{run}", "Histories that have ended, by outcome")
attempts = _meter.create_counter("durabbit.attempts", "{attempt}", "Attempts that have ended, by outcome")
findings = _meter.create_counter("durabbit.findings", "{finding}", "Antipatterns that workers have noticed")
attempt_duration = _durations("durabbit.attempt.duration", "How long an attempt ran")
queue_wait = _durations("durabbit.queue.wait", "From an activity's scheduling to its first attempt")
timer_lag = _durations("durabbit.timer.lag", "From a timer's due time to its firing")
cancel_latency = _durations("durabbit.cancel.latency", "From a cancel to its delivery to a running attempt")
backlog = _meter.create_gauge("durabbit.backlog", "{task}", "Activity tasks that no worker holds")
stalled_runs = _meter.create_gauge("durabbit.runs.stalled", "{run}", "The app's runs that are stalled")
slots_used = _meter.create_gauge("durabbit.slots.used", "{slot}", "This worker's slots that are in use")
hung_attempts = _meter.create_gauge("durabbit.attempts.hung", "{attempt}", "Given up, and still running")
slots_limit = _meter.create_gauge("durabbit.slots.limit", "{slot}", "This worker's concurrency")

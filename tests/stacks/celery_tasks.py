"""Tasks for the Celery worker of these tests. They know nothing of durabbit."""

import datetime
import decimal
import time
import uuid
from pathlib import Path

from celery.backends.base import DisabledBackend

from examples.from_celery.tasks import celery


def write(path, line):
    with open(path, "a") as file:
        file.write(f"{line}\n")


@celery.task(name="echo", bind=True, track_started=True)
def echo(self, *args, **kwargs):
    self.update_state(state="PROGRESS", meta={"done": 1})
    return {"args": args, "kwargs": kwargs, "headers": self.request.headers}


@celery.task(name="rich")
def rich():
    return [decimal.Decimal("9.90"), {"on": datetime.date(2030, 1, 2)}, uuid.UUID(int=7)]


@celery.task(name="fail", bind=True)
def fail(self, path):
    write(path, self.request.idempotency_key)
    raise KeyError("no such customer")


@celery.task(name="retry_itself", bind=True)
def retry_itself(self):
    if self.request.retries < 2:
        raise self.retry(countdown=0)
    return self.request.retries


@celery.task(name="divide", backend=DisabledBackend(celery))
def divide(a, b):
    return a / b


@celery.task(name="hold")
def hold(path):
    write(path, "started")
    try:
        while "release" not in Path(path).read_text():
            time.sleep(0.01)
    except BaseException:
        write(path, "interrupted")
        raise
    return "held"

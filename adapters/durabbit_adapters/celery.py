"""Celery tasks as activities. It speaks Celery's protocol, version 2, and needs no Celery installed."""

import uuid
from dataclasses import dataclass
from typing import Any, Unpack

from aiormq.abc import DeliveredMessage
from msgspec import Struct

from durabbit import App
from durabbit.definitions.activity import Activity
from durabbit.errors import InvalidPayload
from durabbit.history.failures import Failure
from durabbit.ports.gateway import Outcome, Request, Returned, Stopped
from durabbit.values import Duration
from durabbit_adapters.amqp import bodies, remotes
from durabbit_adapters.amqp.bodies import Outgoing
from durabbit_adapters.amqp.gateway import REPLIES
from durabbit_adapters.amqp.topology import Topology

__all__ = ["task"]

_CONTROL_EXCHANGE = "celery.pidbox"
_SUCCEEDED, _FAILED = "durabbit.succeeded", "durabbit.failed"


def task(
    app: App,
    name: str,
    *,
    queue: str = "celery",
    timeout: Duration,
    rpc: bool = True,
    **options: Unpack[remotes.RemoteOptions],
) -> Activity[..., Any]:
    """Declare an activity that is the Celery task of this name.

    Give `rpc=False` if its workers' result backend is not rpc://. Errors then come without their type.
    """
    return remotes.declare(app, name, _Celery(bodies.checked_name(queue, "queue"), rpc), timeout, options)


class _State(Struct):
    status: str
    result: Any = None
    traceback: str | None = None


@dataclass(frozen=True)
class _Celery:
    queue: str
    rpc: bool

    def request(self, request: Request, topology: Topology) -> Outgoing:
        headers = {
            "lang": "py",
            "task": request.name,
            "id": request.id,
            "root_id": request.id,
            "origin": "durabbit",
            "ignore_result": not self.rpc,  # Whatever the task's own setting is.
            "idempotency_key": request.idempotency_key,
        }
        canvas: dict[str, object] = {"callbacks": None, "errbacks": None, "chain": None, "chord": None}
        if not self.rpc:  # The worker calls these as it would any linked task, and so sends us a message.
            route = {"exchange": topology.exchange, "routing_key": REPLIES, "correlation_id": request.id}
            for field, name in (("callbacks", _SUCCEEDED), ("errbacks", _FAILED)):
                canvas[field] = [{"task": name, "args": [], "kwargs": {}, "options": route}]
        return remotes.request_to(
            self.queue, request, topology, [request.args, request.kwargs, canvas], headers
        )

    def cancellation(self, request: Request, reason: str | None) -> Outgoing:
        arguments = {"task_id": request.id, "terminate": True}
        body = {"method": "revoke", "arguments": arguments, "destination": None}
        return bodies.outgoing(
            _CONTROL_EXCHANGE, "", body, mandatory=False, headers={"clock": 0, "expires": 0}
        )

    def read(self, reply: DeliveredMessage) -> Outcome | None:
        linked = (reply.header.properties.headers or {}).get("task")
        if linked == _FAILED:
            return Failure("TaskFailed", "the Celery task raised an exception, which its worker has logged")
        if linked == _SUCCEEDED:
            [result], _, _ = bodies.json_of(reply, "Celery's reply", tuple[tuple[Any], Any, Any])
            return _returned(result)
        state: _State = bodies.json_of(reply, "Celery's reply", _State)
        if state.status == "SUCCESS":
            return _returned(state.result)
        if state.status == "FAILURE":
            return _failure(state)
        if state.status == "REVOKED":
            return Stopped("the Celery task was revoked")
        return None  # STARTED, RETRY, or a state of the task's own.


def _returned(result: object) -> Returned:
    try:
        return Returned(_plain(result))
    except RecursionError:
        raise InvalidPayload("Celery's reply is nested too deep") from None


def _failure(state: _State) -> Failure:
    match state.result:
        case {"exc_type": str(kind), "exc_message": [only] | (str() as only)}:
            return Failure(kind, str(only), state.traceback or "")
        case {"exc_type": str(kind), "exc_message": list(several)}:
            return Failure(kind, ", ".join(map(str, several)), state.traceback or "")
    return Failure("Error", str(state.result), state.traceback or "")


def _plain(value: Any) -> Any:
    """Without the wrappers in which kombu's JSON puts a date, a Decimal, a UUID or bytes."""
    match value:
        case {"__type__": "uuid", "__value__": {"hex": str(digits)}} if len(digits) == 32:
            return str(uuid.UUID(digits))
        case {"__type__": str(), "__value__": wrapped}:
            return _plain(wrapped)
        case dict():
            return {key: _plain(each) for key, each in value.items()}
        case list():
            return [_plain(each) for each in value]
    return value

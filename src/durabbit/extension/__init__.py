"""The interface between the core and its features, which are `machines` and `batches`.

A feature imports this module, `durabbit.errors` and `durabbit.values`, and nothing else of the core. The core
imports no feature: `app.py` joins the two. `lint-imports` holds both rules. This is no public API.

The core calls a feature in three ways. It runs the feature's workflows as it runs any other. A client asks a
`FeatureWorkflow` to commit a start and to make a handle. An activity worker asks `Catalog.extend_attempts`
what to add to the attempts of a call that has an `ActionContext`.
"""

from durabbit.cancellation import CancelScope
from durabbit.client.feature_workflows import FeatureWorkflow
from durabbit.client.run import Run, checked_key
from durabbit.client.sync import SyncRun, blocking
from durabbit.client.waiting import POLL_SECONDS
from durabbit.connection.connection import Connection
from durabbit.connection.routes import Route
from durabbit.connection.task_specs import TaskSpec
from durabbit.definitions.activity import Activity
from durabbit.definitions.catalog import Catalog
from durabbit.definitions.messages import Signal
from durabbit.definitions.options import WorkflowOptions, WorkflowSettings
from durabbit.definitions.retries import NEVER
from durabbit.definitions.workflow import Workflow
from durabbit.diagnostics.findings import Finding, failed_pass
from durabbit.extension.by_name import NamedCall
from durabbit.extension.client_side import read_run, start_again
from durabbit.extension.workflow_side import (
    call_encoded,
    catalog,
    coding,
    end_update,
    in_workflow,
    mark,
    note,
    note_missing_code,
    note_value,
    own_build,
    own_queue,
    payload_of,
    prefer_newest_code,
    queue_updates,
    require_workflow,
    set_aside,
    settled,
    take_update,
    time_left,
)
from durabbit.history import chunks, events, failures
from durabbit.history.chunks import ItemEnd
from durabbit.history.failures import Failure
from durabbit.history.leftovers import COMMANDS
from durabbit.history.payloads import UNLIMITED, ByName, Codec, Coding, Loss, Signature, Stored, plain
from durabbit.operations.control import fire_token, post, token_now
from durabbit.operations.reads import locate
from durabbit.operations.starts import StartRequest, start
from durabbit.pacing import next_turn
from durabbit.ports.store import StoredRun
from durabbit.ports.token_sources import link
from durabbit.runtime.api import detached, now, until
from durabbit.runtime.instance import Program
from durabbit.runtime.journal import Interval
from durabbit.telemetry import names as span_attributes
from durabbit.telemetry.spans import current as current_trace
from durabbit.tokens import CancellationToken

# fmt: off
__all__ = [  # noqa: RUF022
    # Declaring a feature's workflows, and naming the user's
    "Activity", "Catalog", "FeatureWorkflow", "NamedCall", "NEVER", "Program", "Signal", "Workflow",
    "WorkflowOptions", "WorkflowSettings",
    # What is stored
    "ByName", "Codec", "Coding", "COMMANDS", "Failure", "ItemEnd", "Loss", "Signature", "Stored", "UNLIMITED",
    "chunks", "events", "failures", "plain",
    # In workflow code: the public API
    "CancelScope", "detached", "now", "until",
    # In workflow code: the run and its app
    "catalog", "coding", "in_workflow", "own_build", "own_queue", "require_workflow", "time_left",
    # In workflow code: decisions, calls and spans
    "Interval", "call_encoded", "mark", "next_turn", "note", "settled", "span_attributes",
    # In workflow code: what another build may do better
    "note_missing_code", "note_value", "prefer_newest_code",
    # In workflow code: updates that wait in line
    "end_update", "payload_of", "queue_updates", "set_aside", "take_update",
    # In a client: handles
    "Finding", "POLL_SECONDS", "Run", "SyncRun", "blocking", "checked_key", "failed_pass",
    # In a client or a worker: operations on the store
    "Connection", "StartRequest", "StoredRun", "current_trace", "locate", "post", "read_run", "start",
    "start_again",
    # In a client or a worker: a task and its token
    "CancellationToken", "Route", "TaskSpec", "fire_token", "link", "token_now",
]
# fmt: on

"""Replaces all that the engine takes from its surroundings, for the length of one seed."""

import asyncio
import contextlib
import gc
import logging
import os
import random
import sys
import time
import traceback
from functools import cache
from types import SimpleNamespace

from durabbit import redirects
from durabbit.connection import batcher, outbox
from durabbit.connection.encryption.store import EncryptedStore
from durabbit.errors import NondeterminismError
from durabbit.history import stalls
from durabbit.history.events import Hashing
from durabbit.history.payloads import references
from durabbit.machines import pass_tokens, scheduler
from durabbit.operations import starts
from durabbit.ports import registry
from durabbit.redirects import chance
from durabbit.runtime import hashing
from durabbit.telemetry import privacy
from durabbit.telemetry.logs import log
from durabbit.worker import sweeper
from durabbit.worker.activities import django_threads, slotless, slots, turns
from durabbit.worker.builds import judge
from durabbit.worker.builds.watch import FleetWatch
from durabbit.worker.workflows import admission, affinity, commit, steps, watchdog, worker
from durabbit.worker.workflows.steps import Stepper
from tests.simulation import shipments, workflows
from tests.simulation.ledger import Balked, Looked
from tests.simulation.world import broker, loops, store

_PLANNED_STALL = "the simulation stalls it"
_KNOBS = [
    (batcher, "MAX_ITEMS", [1, 2]),
    (outbox, "HINTS_PER_MESSAGE", [1, 2]),
    (scheduler, "TURNS_PER_HISTORY", [1, 3]),
    (commit, "FAIR_SHARE", [1, 2]),
    (commit, "FEW_CHILDREN", [0, 1]),
    (admission, "MAX_BUSY", [1, 2]),
    (worker, "MAX_CACHED_BYTES", [0, 2000]),
    (commit, "TASKS_AT_ONCE", [1]),
    (affinity, "MAX_FORWARDED_BYTES", [0]),
    (judge, "PAGE", [1]),
    (sweeper, "_PAGE", [1, 2]),
    (watchdog, "_SLICE_SECONDS", [-1.0]),
]
"""Sizes that a small simulation would never reach, and values at which it does."""
_LITTLE_IN_HAND = [
    (slots, "MOST_BYTES", 500),
    (slots, "ROUTE_BYTES", 1),
    (slotless, "RUN_TASKS", 2),
    (slotless, "MOST_BYTES", 500),
    (turns, "LIGHT_TASKS", 1),
]
"""These go together, in one seed of eight, since a seed that is cramped escapes the rules on promptness."""
_LOW_THRESHOLDS = [8, 40, 200]
"""In one seed of five, most values are large ones, or many, or only a program's nodes."""


@contextlib.contextmanager
def replaced(replacements):
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in replacements]
    for owner, name, value in replacements:
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, name, value in reversed(originals):
            setattr(owner, name, value)


@contextlib.contextmanager
def installed(world):
    timeline, entropy = world.timeline, random.Random(world.random.getrandbits(64))

    def host():
        return world.hosts[timeline.current.name]

    def remember(self, started, execution_of=Stepper.new_execution):
        world.executions.append(execution := execution_of(self, started))
        return execution

    async def replay_or_stall(self, run, loaded, replay=Stepper.replay, **options):
        try:
            execution = await replay(self, run, loaded, **options)
        except NondeterminismError:
            world.ledger.write(Balked(run.run_id, loaded.run.seq))
            raise
        # The model must know which builds can take a shipment.
        if loaded.run.workflow not in shipments.WORKFLOWS and world.strikes("stall", host(), run.run_id):
            raise NondeterminismError(_PLANNED_STALL)
        return execution

    async def note_look(self, callers, read=FleetWatch._read_once):
        since = world.ledger.now()
        answers = await read(self, callers)
        world.ledger.write(Looked(since))
        return answers

    async def under_one_keyring(self, owner, values, encrypt=EncryptedStore._large):
        """A real process keeps its keys for life, but a `Rotation` changes them in place."""
        while True:
            keyring, encrypted = self._encryption.keyring, await encrypt(self, owner, values)
            if keyring is self._encryption.keyring:
                return encrypted

    def in_either_format(*args, first_event=starts.first_event):
        started = first_event(*args)
        started.format = 1 if world.strikes("old_start", started.id) else started.format
        return started

    redirects.install()
    random.seed(entropy.random())
    urandom = chance.in_workflows(chance._bytes)(entropy.randbytes)

    # Each process's wall clock is wrong by up to a week.
    clocks = SimpleNamespace(monotonic=lambda: timeline.current.time())
    clocks.time = lambda: world.store_time() + clocks.monotonic() - 5e5
    clocks.clock_gettime = lambda which: timeline.current.time_since_boot()
    clocks.time_ns, clocks.perf_counter = lambda: int(clocks.time() * 1e9), clocks.monotonic
    replacements = [
        *((module, "time", clocks) for module in _readers_of_time()),
        (os, "urandom", urandom),
        (random, "_urandom", urandom),
        (hashing, "_current", Hashing("simulated")),
        (workflows, "setting", 0),
        (starts, "first_event", in_either_format),
        (asyncio, "Task", loops.Task),
        (Stepper, "replay", replay_or_stall),
        (EncryptedStore, "_large", under_one_keyring),
        (FleetWatch, "_read_once", note_look),
        (Stepper, "new_execution", remember),
        (registry, "store_for", lambda url: store.Connection(world, host())),
        (registry, "transport_for", lambda url, wiring: broker.Transport(world, host(), wiring)),
        (pass_tokens, "_linked", _PerProcess(timeline)),
        (watchdog.Watchdog, "__enter__", lambda self: None),  # Its thread goes by real time.
        (django_threads, "adopt", lambda loop: None),  # Another test may have loaded Django.
        (log, "handlers", [_Listener(world)]),
        *(_LITTLE_IN_HAND if world.seed % 8 == 7 else ()),
        *([(references, "THRESHOLD", _LOW_THRESHOLDS[world.seed % 3])] if world.seed % 5 == 3 else ()),
        (log, "propagate", False),
        (privacy, "holders", _Nobody()),
        (log, "isEnabledFor", lambda level: level >= (logging.INFO if world.tracing else logging.ERROR)),
        (steps, "_SHARED_SECONDS", world.random.choice([0, steps._SHARED_SECONDS])),
        *(
            (owner, name, world.random.choice(small))
            for owner, name, small in _KNOBS
            if world.random.random() < 0.2
        ),
    ]
    gc.disable()  # When it runs depends on earlier seeds, and it runs code.
    try:
        with replaced(replacements):
            yield
    finally:
        gc.enable()
        random.seed()


def is_cramped():
    """Whether a knob makes work wait in line, and so come late with no fault."""
    return (
        references.THRESHOLD in _LOW_THRESHOLDS
        or min(batcher.MAX_ITEMS, admission.MAX_BUSY, sweeper._PAGE, slotless.RUN_TASKS) <= 2
    )


@cache
def _readers_of_time():
    modules = [module for name, module in sys.modules.items() if name.startswith("durabbit.")]
    return [module for module in modules if getattr(module, "time", None) is time]


class _Nobody(set):
    """Keeps the log's text, by which a planned stall is known."""

    def add(self, holder):
        pass


class _PerProcess:
    """Stands for a module's dictionary, which real processes do not share."""

    def __init__(self, timeline):
        self._timeline = timeline
        self._items = {}

    def __setitem__(self, key, value):
        self._items[self._timeline.current, key] = value

    def get(self, key):
        return self._items.get((self._timeline.current, key))


class _Listener(logging.Handler):
    """The engine mends many of its own faults, and only its log shows them."""

    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        text = record.getMessage() + "".join(
            traceback.format_exception(record.exc_info[1]) if record.exc_info else ()
        )
        self._world.trace(self._world.timeline.current.name, "logs", text)
        is_planned = _PLANNED_STALL in text or (workflows.setting and "differ on replay" in text)
        is_planned = is_planned or (text.startswith(f"run '{shipments.ID}") and "is stalled" in text)
        if f"is stalled: {stalls.KILLING}" in text:  # `only_faults_convict_a_run` judges it.
            self._world.counts["convictions"] += 1
        elif record.levelno >= logging.ERROR and not is_planned:
            self._world.complain(text)

"""Drives one run with no I/O. The test decides what happens next, and reads the commands that follow."""

import asyncio
import contextlib
from datetime import UTC, datetime, timedelta
from weakref import WeakKeyDictionary

import msgspec

import durabbit
from durabbit import redirects
from durabbit.history import events as ev
from durabbit.history.failures import answer_of, failure_of
from durabbit.history.payloads import Coding
from durabbit.runtime.execution import Execution
from durabbit.runtime.instance import running_instance
from durabbit.worker.workflows.watchdog import Watchdog

redirects.install()

EPOCH = datetime(2030, 1, 1, tzinfo=UTC)
MAX_PAYLOAD = 10_000

_app = durabbit.App("harness")
_notes = WeakKeyDictionary()


@_app.activity
async def _activity(*args): ...


@_app.workflow
async def child(): ...


def work(name, *args, **options):
    """A call of an activity with this name."""
    return _activity.options(name=name, **options)(*args)


def note(value):
    """Record what the workflow's code saw. A replay must see the same."""
    _notes[running_instance()].append(value)


@contextlib.contextmanager
def noting(label):
    """Note the exception that leaves the block, and let it go on."""
    try:
        yield
    except BaseException as error:
        note(f"{label}: {type(error).__name__}")
        raise


async def noted(label, awaitable):
    with noting(label):
        return await awaitable


async def forever(label="forever"):
    await noted(label, asyncio.Event().wait())


def cancel_after(seconds, target):
    asyncio.get_running_loop().call_later(seconds, target.cancel)


def raw(value):
    return msgspec.Raw(msgspec.json.encode(value))


def _describe(command):
    match command:
        case ev.ActivityScheduled():
            return command.name
        case ev.ActivityCancelRequested():
            return f"cancel {command.name}"
        case ev.TimerStarted():
            return f"timer {(command.due - command.at).total_seconds():g}"
    return command.kind.removeprefix("run_")


class Run:
    """Each method that feeds the run returns the commands that came of it, in short form."""

    def __init__(self, function, *args, arrivals=(), run_id="run-1", format=ev.FORMAT, **started):
        self.function = function
        self.now = EPOCH
        self.history = [
            ev.RunStarted(
                at=EPOCH,
                format=format,
                id="order-1",
                run_id=run_id,
                workflow="flow",
                queue="default",
                args=[raw(arg) for arg in args],
                **started,
            )
        ]
        self._arrivals = arrivals
        self._builds = {}
        self.execution = self._execution_of(function)

    def enter(self):
        return self.feed(*self._arrivals)

    # What the run has done

    @property
    def notes(self):
        return _notes[self.execution.instance]

    @property
    def commands(self):
        return [_describe(event) for event in self.events(ev.Command)]

    @property
    def warnings(self):
        return list(self.execution.instance.journal.notices)

    @property
    def status(self):
        return _describe(self.execution.ending) if self.execution.ending else "running"

    @property
    def result(self):
        assert self.status == "completed", self.execution.ending or self.commands
        return msgspec.json.decode(self.execution.ending.result)

    @property
    def failure(self):
        assert self.status == "failed", self.execution.ending or self.commands
        return self.execution.ending.failure

    def events(self, kind):
        return [event for event in self.history if isinstance(event, kind)]

    def unanswered(self, kind=ev.Call):
        answered = {reply.number for reply in self.events(ev.Reply)}
        return [call for call in self.events(kind) if call.number not in answered]

    # What happens to it

    def feed(self, *arrivals):
        *_, progress = self.execution.advance(arrivals, self.now, timers_until=self.now)
        self.history += progress.events
        return [_describe(event) for event in progress.events if isinstance(event, ev.Command)]

    def wait(self, seconds):
        end, commands = self.now + timedelta(seconds=seconds), []
        while self.status == "running" and (due := self.execution.due) and due <= end:
            self.now = max(self.now, due)
            commands += self.feed()
        self.now = end
        return commands

    def cancel(self, reason=None):
        return self.feed(ev.CancelRequested(at=self.now, reason=reason))

    def signal(self, name, value=None):
        return self.feed(ev.SignalReceived(at=self.now, name=name, value=raw(value)))

    def complete(self, name, result=None):
        return self._end(name, ev.ActivityCompleted, result=raw(result))

    def fail(self, name, error=None, *, answer=False):
        error = ValueError("broken") if error is None else error
        return self._end(
            name, ev.ActivityGaveUp, failure=failure_of(error, answer_of(error) if answer else None)
        )

    def stop(self, name):
        """The attempt that was told to cancel has ended."""
        assert f"cancel {name}" in self.commands, self.commands
        return self._end(name, ev.ActivityCancelled)

    def start_child(self):
        number = self.unanswered(ev.ChildScheduled)[0].number
        return self.feed(ev.ChildStarted(at=self.now, number=number, run_id=f"child-{number}"))

    def close_child(self, kind, **fields):
        number = self.events(ev.ChildStarted)[-1].number
        return self.feed(ev.ChildClosed(at=self.now, number=number, outcome=kind(at=self.now, **fields)))

    def deliver(self):
        message = self.unanswered(ev.SignalSent | ev.CancelSent)[0]
        return self.feed(ev.Delivered(at=self.now, number=message.number))

    def _end(self, name, kind, **fields):
        call = next(call for call in self.unanswered(ev.ActivityScheduled) if call.name == name)
        return self.feed(kind(at=self.now, number=call.number, name=name, **fields))

    # Replay

    def recorded_by_format_1(self, *events):
        """Take up a history of the released version. A name stands for the call of that activity."""
        self.history.append(ev.RunEntered(at=EPOCH, seen=EPOCH, python="3.11"))
        for event in events:
            if isinstance(event, str):
                number = len(self.events(ev.Call | ev.TimerStarted)) + 1
                event = ev.ActivityScheduled(at=self.now, number=number, name=event)
            elif isinstance(event, ev.Input):
                self.now = event.seen = event.at
            self.history.append(event)
        self.reload()

    def unload(self):
        self.execution.instance.loop.unwind()

    def reload(self, function=None):
        """As after a crash: drop the code, and rebuild it from the stored history. Perhaps with new code."""
        self.unload()
        self.function = function or self.function
        self.execution = self._execution_of(self.function)
        list(self.execution.replay([ev.decode(ev.encode(event)) for event in self.history[1:]], self.now))
        if difference := self.execution.arguments.difference:
            raise durabbit.NondeterminismError(difference)

    def assert_replays(self):
        def state():
            execution = self.execution
            return list(self.notes), self.status, execution.due, execution.length

        live = state()
        self.reload()
        assert state() == live, f"live {live}, replayed {state()}"
        assert not self.warnings, self.warnings

    def _execution_of(self, function):
        workflow = durabbit.App("harness").workflow(name="flow")(function)
        build = f"build-{self._builds.setdefault(function, len(self._builds))}"
        execution = Execution(self.history[0], workflow._program_(Coding(MAX_PAYLOAD)), build)
        _notes[execution.instance] = []
        return execution


async def guarded(flow, step_timeout=600):
    """Take the first step of a flow under a watchdog, as a worker does."""
    run = Run(flow)
    instance = run.execution.instance
    with (watchdog := Watchdog(step_timeout)):
        try:
            return await watchdog.drive(instance, run.execution.advance([], run.now))
        finally:
            watchdog.unload(instance)

"""What one run does to another. Each errand is a task, so it survives a crash, and is safe to repeat."""

from durabbit.backend import steering, tickets
from durabbit.backend.backend import Backend
from durabbit.backend.families import Family
from durabbit.backend.tickets import Ticket, WindUp
from durabbit.errors import AlreadyStarted, NotFound, RunClosed, RunFull
from durabbit.history import events as ev
from durabbit.history.failures import Failure


class Errand:
    def __init__(self, backend: Backend, run_id: str, ticket: Ticket) -> None:
        self._backend = backend
        self._run_id = run_id
        self._ticket = ticket
        self._family = Family(backend, run_id, ticket)

    async def carry_out(self) -> ev.Reply | None:
        backend, job, trace = self._backend, self._ticket.job, self._ticket.trace
        if isinstance(job, WindUp):
            await self._family.wind_up(job)
            return None
        try:
            if isinstance(job, ev.ChildScheduled):
                return await self._family.start_child(job)
            assert isinstance(job, ev.SignalSent | ev.CancelSent)
            target = await steering.locate(backend, job.id, job.run_id)
            if isinstance(job, ev.CancelSent):
                await steering.cancel(backend, target, job.reason, trace)
            else:
                key = job.key or tickets.task_id(self._run_id, job.number)
                await steering.signal(backend, target, job.name, job.value, key, trace)
        except (AlreadyStarted, NotFound, RunClosed, RunFull) as error:
            return ev.Refused(
                at=backend.now(), number=job.number, failure=Failure(type(error).__name__, str(error))
            )
        return ev.Delivered(at=backend.now(), number=job.number)

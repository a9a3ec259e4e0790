"""Writes to the ledger which process the store has given each task to, and until when."""

from durabbit.ports.store import Task
from tests.simulation.ledger import Leased


class Leases:
    """Watches the calls that land at the store, so it knows of claims whose answers were lost too."""

    def __init__(self, ledger):
        self._ledger = ledger
        self._latest = {}

    def watch(self, name, args, result, now):
        if name == "renew":
            for renewal in result:
                self._latest[renewal.task_id].until = now + args[1]
        elif name == "reclaim":
            for task in result:
                self._latest[task.id].until = task.due
        elif name == "commit":
            made = (task for step, won in zip(args[0], result, strict=True) if won for task in step.new_tasks)
            for task in made:
                if task.holder:
                    self._grant(Leased(task.id, task.holder, task.due))
        elif isinstance(result, list):
            for task in result:
                if isinstance(task, Task):
                    self._grant(Leased(task.id, task.holder, task.due, taken_over=task.lost))

    def _grant(self, lease):
        self._latest[lease.task] = lease
        self._ledger.write(lease)

"""The flags with which a command that changes a run takes many, and what it then does."""

import asyncio
import sys
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import typer
from msgspec import structs

from durabbit.cli import arguments, jobs, output, reading, run_files, text
from durabbit.cli.arguments import UsageError
from durabbit.cli.filters import filtered
from durabbit.cli.text import counted
from durabbit.client.bulk.actions import DONE, BulkAction
from durabbit.client.bulk.jobs import DryRun, apply_unrecorded, dry_run, start
from durabbit.client.bulk.rules import RULES
from durabbit.client.bulk.selection import Selection, select
from durabbit.client.client import Client
from durabbit.client.run import Run
from durabbit.client.search.filters import RunFilter
from durabbit.errors import Error, Unavailable
from durabbit.values import identifier, per_second

OptionalId: TypeAlias = Annotated[
    str | None, typer.Argument(metavar="ID", help="The run's id. Or give filters, --ids or --all.")
]


@dataclass(frozen=True)
class Many:
    """Which runs a command was given in place of an id, and how it is to go about them."""

    chosen: RunFilter
    everything: bool
    ids: str | None
    dry_run: bool
    yes: bool
    rate: float | None
    wait: bool
    job_id: str | None

    @property
    def _replaces_id(self) -> bool:
        """Whether the flags say which runs. `--run-id` alone may also go with an id."""
        return bool(structs.replace(self.chosen, run_id=None) or self.everything or self.ids is not None)

    async def leaves_no_id(self, client: Client, first: str) -> bool:
        """Whether the flags stand for the id, so that the command's first argument is its second."""
        if self._replaces_id or not (run_id := self.chosen.run_id):
            return self._replaces_id
        owners = await client._connection_.store.entries_of(client._connection_.app, [run_id])
        return any(each.id != first.strip() for each in owners)

    def single(self, client: Client, id: str | None) -> Run[Any] | None:
        """The run that the command is to change by itself. If there is none, it must call `apply`."""
        is_clear = not self._replaces_id if id is not None else self._replaces_id or self.chosen
        if not is_clear or (self.ids is not None and (self.chosen or self.everything)):
            raise UsageError("give either a run's id, or else filters such as --workflow, or --ids, or --all")
        return (
            None
            if id is None or self.dry_run or self._needs_job
            else client.get(id, run_id=self.chosen.run_id)
        )

    @property
    def _needs_job(self) -> bool:
        return bool(self.rate or self.job_id or not self.wait)

    async def apply(self, client: Client, id: str | None, action: BulkAction, as_json: bool) -> None:
        """Try the action on the runs, or start a job for it and follow that."""
        connection, means, done = client._connection_, client._bulk_means_, DONE[action.name]
        selection = await self._selection(client, id, action)
        if self.dry_run:
            return _show_dry_run(await dry_run(means, action, selection, None), done, as_json)
        if not (total := len(await selection.runs())) and not self._needs_job:
            return jobs.show_outcomes([], done, as_json)
        if total and not self.yes:
            verb = action.name.partition("_")[0].title()
            await _confirm(f"{verb} {counted(total, 'run')} of app {connection.app!r}?")
        has_no_key = connection.encryption and not connection.encryption.may_write
        if has_no_key and not (RULES[action.name].needs_key or self._needs_job):
            text.tell("this process has no key, so it stores no job. If it is cut short, repeat the command.")
            outcomes = [each async for each in apply_unrecorded(means, action, selection)]
            jobs.show_outcomes(outcomes, done, as_json)
            return jobs.fail_if_refused(outcomes)
        try:
            job = await start(means, client._bulk_driver_, action, selection, self.job_id, self.rate)
        except (asyncio.CancelledError, Unavailable):
            text.tell("the job may have been stored all the same. `durabbit jobs` then lists it.")
            raise
        if not job.created:
            text.tell(f"job {job.id!r} had been started already, so no other was")
        if self.wait:
            return await jobs.follow(job, as_json)
        jobs.tell_how_it_goes_on(job)
        return output.json(await job.describe()) if as_json else output.line(job.id)

    async def _selection(self, client: Client, id: str | None, action: BulkAction) -> Selection:
        if id is not None:
            run = await client.get(id, run_id=self.chosen.run_id)._locate_()
            return select(client._connection_, action, [run], False, RunFilter())
        named = None if self.ids is None else run_files.read(self.ids)
        return select(client._connection_, action, named, self.everything, self.chosen)


@filtered
def _many(
    *,
    chosen: RunFilter,
    everything: Annotated[bool, typer.Option("--all", help="Every run of the app.")] = False,
    ids: Annotated[
        str | None,
        typer.Option(
            "--ids", metavar="FILE", help="An id to a line, or what `list --json` prints. - is stdin."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be changed and refused, and change nothing.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    rate: Annotated[
        float | None, typer.Option(metavar="N", help="Runs a second. By default it gives way to live runs.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait/--no-wait", help="Wait for the job, or print its id.")] = True,
    job_id: Annotated[
        str | None, typer.Option(metavar="JOB", help="Equal commands with one job id take effect once.")
    ] = None,
) -> Many:
    rate = None if rate is None else per_second(rate, "--rate")
    job_id = None if job_id is None else identifier(job_id, "--job-id")
    return Many(chosen, everything, ids, dry_run, yes, rate, wait, job_id)


for_many = arguments.flag_group(_many, "many")


def _show_dry_run(dry: DryRun, done: str, as_json: bool) -> None:
    if dry.accepted or as_json or not dry.refused:
        reading.show_runs(dry.accepted, as_json)
    jobs.tell_refusals(dry.refused, "would be refused")
    refused = f", and {len(dry.refused)} refused" if dry.refused else ""
    text.tell(f"{counted(len(dry.accepted), 'run')} would be {done}{refused}. Nothing was changed.")


async def _confirm(question: str) -> None:
    """Ask the person before many runs are changed.

    A script is not asked. The loop runs on meanwhile, and so keeps its connections.
    """
    if not sys.stdin.isatty():
        return
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    loop, typed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, typed.set)
    try:
        await typed.wait()
    finally:
        loop.remove_reader(sys.stdin)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Error("nothing was changed")

"""Moves a resting process to the definition that the code has today."""

from collections.abc import Mapping
from datetime import datetime

from durabbit import extension
from durabbit.machines.code import MachineCode
from durabbit.machines.definition import MachineDefinition, spelled
from durabbit.machines.process_state import Declined, Defined, Entered, ProcessState


def consider(
    process_state: ProcessState,
    code: MachineCode,
    new: MachineDefinition,
    renamed: Mapping[str, str],
    now: datetime,
) -> Defined | Declined:
    """Decide a migration, or why there can be none.

    A timer that both definitions have keeps its deadline, or stays spent. A new one counts from now.
    """
    extension.prefer_newest_code("the process is to get the definition of the newest code")
    old, moved = process_state.definition, {}
    renamed = {spelled(before, old.states): spelled(after, new.states) for before, after in renamed.items()}
    if unknown := next((name for name in renamed if name not in old.states), None):
        return Declined(old.no_such_state(unknown))
    for branch in process_state.branches.values():
        if branch.state is None:
            continue
        if (state := renamed.get(branch.state, branch.state)) not in new.states:
            return Declined(
                f"under the new definition {new.no_such_state(state)} "
                f"Say where the process belongs: migrate({{{branch.state!r}: ...}})."
            )
        try:
            code.read(branch.data)
            fresh = code.deadlines(new, state, branch.data, now)
        except Exception as error:
            return Declined(f"it does not fit the new definition: {type(error).__name__}: {error}")
        spent = {each.timer for each in old.leaving(branch.state)} - branch.deadlines.keys()
        deadlines = {
            timer: branch.deadlines.get(timer, due) for timer, due in fresh.items() if timer not in spent
        }
        moved[branch.number] = Entered(branch.number, state, deadlines=deadlines)
    return Defined(new, moved)

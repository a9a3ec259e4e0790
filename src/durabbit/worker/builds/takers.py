"""The rule for which builds may take a task. It does no I/O.

Of the builds that live on the task's route and have not left it, the first group that has any:

1. the caller's own build, and those first seen after it;
2. those first seen after it, but which a rollback has put behind it;
3. older ones, which check that they decode the call whole;
4. the workers from before builds. They check nothing, so they get no task that another build has left.
"""

from collections.abc import Collection, Sequence

from durabbit.ports.store import StoredBuild


def takers(live: Sequence[StoredBuild], caller: StoredBuild, left: Collection[str]) -> list[str]:
    """The builds that may take a task. With none, it waits for another build."""
    groups: dict[int, list[str]] = {}
    for build in live:
        if build.name in left:
            continue
        if build.first_seen >= caller.first_seen:
            group = 1 if build.rank >= caller.rank or build.name == caller.name else 2
        elif build.name:
            group = 3
        elif not left:
            group = 4
        else:
            continue
        groups.setdefault(group, []).append(build.name)
    return groups[min(groups)] if groups else []

"""Bulk jobs, which apply one action to many runs.

Theory of operation
-------------------

A job is a run of durabbit's own workflow, `durabbit.bulk`. So it has an id and a history, is encrypted and
pruned, and can be paused and cancelled like any run. But none of the user's code takes its steps, and each
step reads only the last one's record. It needs no replay, no queue and no build, and every worker's sweeper
and every client that waits for it may take its next step, under a lease.

Its start stores its selection, in the same commit. It then goes through that a *page* at a time:

| step    | it does this to each run of the page       | it commits                                     |
|---------|--------------------------------------------|------------------------------------------------|
| judge   | reads it, and applies the action's rule    | the refusals, and a *mark* for each other run  |
| perform | changes it, unless that has been done      | the counts, and when the next page is due      |

A dry run is the first of these alone. Only the second changes a run, and it may be repeated: after a
crash, or by a process that has lost its lease and does not know. The mark, or a key, makes that harmless.

| file           | its job                                                  |
|----------------|----------------------------------------------------------|
| `actions.py`   | What a user can ask for                                  |
| `selection.py` | Which runs that is for                                   |
| `families.py`  | In which order parents and their children are taken      |
| `parents.py`   | Whether a child's parent has gone on without it          |
| `rules.py`     | When each action is refused, and how it is done once     |
| `pace.py`      | How large a page is, and when the next is due            |
| `records.py`   | What a job stores                                        |
| `driver.py`    | The steps                                                |
| `jobs.py`      | The start, the dry run and the handle                    |
"""

"""The checker can fail: each test breaks one of the engine's safeguards, and a rule must notice."""

import asyncio
import math
import os
from datetime import timedelta
from pathlib import Path

import pytest
from durabbit_adapters.sqlite.tables import Tables
from msgspec import structs

from durabbit.client.run import Run
from durabbit.connection.connection import Connection
from durabbit.connection.notifier import Notifier
from durabbit.definitions.retries import Policy
from durabbit.errors import NotFound
from durabbit.history import events as ev
from durabbit.history import leftovers, stalls
from durabbit.operations import control
from durabbit.operations.transactions import _Enlisted
from durabbit.ports.store import Step
from durabbit.runtime.arguments import Arguments
from durabbit.runtime.calls import CallFuture
from durabbit.runtime.chance import Chance, new_seed
from durabbit.runtime.execution import Execution
from durabbit.runtime.instance import Instance
from durabbit.runtime.mailbox import Mailbox
from durabbit.runtime.upcoming import Upcoming
from durabbit.schedules import rules
from durabbit.schedules import state as schedule_states
from durabbit.values import CancelMode
from durabbit.worker.activities import fetcher
from durabbit.worker.activities.attempt import Attempt
from durabbit.worker.activities.claiming import Claimer
from durabbit.worker.activities.leases import Claim, Leases
from durabbit.worker.activities.suspects import SuspectAttempts
from durabbit.worker.sweeper import Agenda
from durabbit.worker.workflows import next_run
from durabbit.worker.workflows.affinity import Affinity
from durabbit.worker.workflows.commit import StepCommit
from durabbit.worker.workflows.steps import Stepper
from durabbit.worker.workflows.suspects import Suspects
from tests.simulation import stories, tills, workflows
from tests.simulation.world import world
from tests.simulation.world.weather import Weather

MOST_SEEDS = 400
FAIR = Weather()
CATCHING_SEEDS = Path(__file__).with_name("catching_seeds.txt")
"""The seed that each search tries first. One that is out of date costs only time."""


def is_caught(rule, weather):
    """Whether a seed breaks this rule."""
    search = f"{os.environ['PYTEST_CURRENT_TEST'].partition('::')[2].removesuffix(' (call)')} {rule}"
    noted = (line.partition(" ") for line in CATCHING_SEEDS.read_text().splitlines())
    for seed in [*(int(seed) for seed, _, each in noted if each == search), *range(MOST_SEEDS)]:
        if any(violation.rule == rule for violation in world.simulate(seed, weather=weather).violations):
            if os.environ.get("DURABBIT_TEST_NOTE_SEEDS"):
                with CATCHING_SEEDS.open("a") as file:
                    file.write(f"{seed} {search}\n")
            return True
    return False


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    """A broken engine leaves many runs open, and waiting for them is what takes the time."""
    monkeypatch.setattr(world, "PATIENCE", 40)


@pytest.fixture
def wrap(monkeypatch):
    """Replace a function with one that gets the original as its first argument."""

    def replace(owner, name, broken):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: broken(original, *args, **kwargs))

    return replace


@pytest.fixture
def only_stories(wrap):
    """For a safeguard that few stories lean on."""

    def restrict(wanted):
        def first_wanted(generate, *args, **kwargs):
            return next(filter(wanted, iter(lambda: generate(*args, **kwargs), None)))

        wrap(stories, "generate", first_wanted)

    return restrict


def test_a_store_that_ignores_the_fence(wrap):
    def any_fence_will_do(is_latest, tables, lease):
        run_id = lease.task_id.partition(":")[0]
        return any(row[0] == lease.task_id for row in tables._query("tasks", run_id=run_id, holder=None))

    wrap(Tables, "_is_latest", any_fence_will_do)
    assert is_caught("no_outcome_is_recorded_twice", Weather(freeze=0.1, partition=0.2))


@pytest.mark.parametrize("unswept", ["runs", "activities"])
def test_a_sweeper_that_overlooks_work(wrap, unswept):
    def overlook(due_now, agenda, rows):
        return due_now(agenda, [row for row in rows if f"/{unswept}/" not in row.route])

    wrap(Agenda, "due_now", overlook)
    assert is_caught("every_run_closes", Weather(lost_message=0.5))


@pytest.mark.parametrize(
    ("forgotten", "nothing", "weather"),
    [
        ("reclaim", [], Weather(lost_answer=0.2)),
        ("committed_tasks", {}, Weather(lost_answer=0.2)),
        ("_watch_for", None, Weather(late_commit=1.0, lost_message=0.3)),
    ],
)
def test_a_worker_that_does_not_look_for_what_a_lost_answer_gave_it(wrap, forgotten, nothing, weather):
    wrap(Claimer, forgotten, lambda *args: asyncio.sleep(0, nothing))
    assert is_caught("a_living_worker_loses_no_task", weather)


def test_a_worker_that_forgives_a_first_loss(wrap):
    wrap(SuspectAttempts, "forgives", lambda *args: True)
    assert is_caught("an_attempt_runs_once", Weather(kill=0.3))


def test_a_worker_that_convicts_every_suspect(wrap):
    wrap(Suspects, "verdict", lambda *args: stalls.KILLING)
    assert is_caught("only_faults_convict_a_run", Weather(kill=0.3, crash=0.06))


def test_a_store_that_appends_at_any_position(wrap):
    def append_at_the_end(commit, tables, step):
        run = tables._load(step.run_id, 0, math.inf).run
        return commit(
            tables,
            structs.replace(
                step, seq=run.seq, taken=run.taken, takes=min(step.takes, step.taken + step.takes - run.taken)
            ),
        )

    wrap(Tables, "_commit", append_at_the_end)
    assert is_caught("no_outcome_is_recorded_twice", Weather(lost_answer=0.2))


def test_a_replay_that_draws_anew(wrap, only_stories):
    only_stories(lambda story: "Lottery" in repr(story.phases))
    wrap(Chance, "go_to", lambda go_to, chance, position, seed: go_to(chance, position, new_seed()))
    assert is_caught("no_process_errs", FAIR)  # The engine notices by itself, and stalls the run.
    wrap(Arguments, "compare", lambda *args: None)
    # So does the program, by its receipts, and it would fail before its next call.
    wrap(
        workflows._Interpreter,
        "_work",
        lambda _, self, work, label, role: workflows.perform(label, work, role),
    )
    assert is_caught("a_replay_draws_what_was_drawn", FAIR)


def test_a_cancellation_that_never_reaches_the_attempt(wrap):
    wrap(Claim, "cancel", lambda *args: None)
    assert is_caught("a_cancel_reaches_the_attempt", Weather(doubled_message=0.1))


def test_a_cancellation_that_comes_only_with_the_next_renewal(wrap):
    wrap(Leases, "deliver_cancel", lambda *args: None)
    assert is_caught("a_cancel_reaches_the_attempt", FAIR)


def test_a_lost_cancellation_that_no_renewal_makes_up_for(wrap, only_stories):
    async def say_nothing(renew, *args, **kwargs):
        return [structs.replace(renewal, cancelled=False) for renewal in await renew(*args, **kwargs)]

    only_stories(lambda story: "Work(seconds=5.0" in repr(story) and "'cancel')" in repr(story))
    wrap(Tables, "renew", say_nothing)
    assert is_caught("a_cancel_reaches_the_attempt", Weather(lost_message=1.0))


def test_a_step_that_waits_for_the_sweeper(wrap):
    wrap(Notifier, "wake", lambda *args: None)
    assert is_caught("nothing_waits_for_the_sweeper", FAIR)


def test_a_holder_that_waits_for_its_receipt_for_ever(wrap):
    wrap(Affinity, "_give_up_on_overdue", lambda *args: None)
    assert is_caught("every_run_closes", Weather(lost_message=0.3))


def test_a_holder_that_takes_a_refusal_for_a_receipt(wrap):
    def credulous(take_receipt, affinity, receipt):
        take_receipt(affinity, structs.replace(receipt, recorded=True))

    wrap(Affinity, "take_receipt", credulous)
    assert is_caught("nothing_waits_for_the_sweeper", FAIR)


def test_a_step_that_takes_both_copies_of_a_forwarded_result(wrap):
    def each_alone(may_skip_inbox, worker, run, results, now):
        return all(may_skip_inbox(worker, run, [result], now) for result in results)

    wrap(Stepper, "may_skip_inbox", each_alone)
    assert is_caught("no_outcome_is_recorded_twice", Weather(doubled_message=1.0))


def test_signals_without_their_keys(wrap):
    wrap(control, "signal_key", lambda *args: None)
    assert is_caught("a_signal_arrives_once", Weather(lost_answer=0.3))


def test_a_workflow_that_does_not_wait_for_its_cancelled_work(wrap):
    def resume_at_once(initialise, wait, calls, mode, tell):
        initialise(wait, calls, CancelMode.REQUEST, tell)

    wrap(CallFuture, "__init__", resume_at_once)
    assert is_caught("cleanup_follows_the_work", FAIR)


def test_timers_that_fire_early(wrap):
    def hasty(advance, execution, arrivals, now, *, timers_until=None, more=False):
        early = timers_until and now + timedelta(seconds=0.05)
        return advance(execution, arrivals, now, timers_until=early, more=more)

    wrap(Execution, "advance", hasty)
    assert is_caught("no_timer_is_early", FAIR)


def test_attempts_that_time_out_early(wrap):
    wrap(
        Attempt,
        "_set_alarm",
        lambda set_alarm, attempt, seconds, then: set_alarm(attempt, seconds / 10, then),
    )
    assert is_caught("no_timeout_is_early", FAIR)


def test_runs_that_time_out_early(monkeypatch):
    def hasty(started):
        return started.timeout and started.at + timedelta(seconds=started.timeout / 10)

    monkeypatch.setattr(ev.RunStarted, "deadline", property(hasty))
    assert is_caught("no_timeout_is_early", FAIR)


@pytest.mark.parametrize("wait", [None, 0.01], ids=["never", "always"])
def test_retries_that_ignore_the_policy(wrap, wait):
    wrap(Policy, "next_wait", lambda *args, **kwargs: wait)
    assert is_caught("attempts_follow_the_policy", FAIR)


def test_an_engine_that_refuses_every_query(wrap):
    async def refuse(*args, **kwargs):
        raise NotFound("no such query")

    wrap(Run, "query", refuse)
    assert is_caught("a_refusal_has_its_cause", FAIR)


def test_a_fleet_that_admits_one_too_many(wrap, only_stories):
    only_stories(lambda story: repr(story).count("scarce") > 5)
    wrap(
        fetcher,
        "claim_request",
        lambda admit, share, limiter: admit(
            share._replace(backlog=structs.replace(share.backlog, held=share.backlog.held - 1)), limiter
        ),
    )
    assert is_caught("fleet_limits_hold", FAIR)


def test_a_schedule_that_fires_each_tick_twice(wrap, only_stories):
    only_stories(lambda story: isinstance(story, stories.ScheduleStory))
    wrap(rules, "offer", lambda offer, *args: offer(*args) or offer(*args))
    assert is_caught("a_tick_starts_one_run", FAIR)


@pytest.fixture
def tills_alone(monkeypatch):
    async def nothing(*args):
        pass

    monkeypatch.setattr(tills, "SHARE", 1)
    monkeypatch.setattr(stories.Story, "play", nothing)
    monkeypatch.setattr(stories.ScheduleStory, "play", nothing)


def test_a_run_that_closes_over_a_signal_which_it_never_read(monkeypatch, tills_alone):
    monkeypatch.setattr(
        Step, "last_bounded", property(lambda step: step.taken if step.skipped_inbox else None)
    )
    assert is_caught("a_run_that_drains_leaves_no_signal", FAIR)


def test_pending_that_counts_only_what_was_fed(wrap, tills_alone):
    wrap(Upcoming, "count", lambda *args: 0)
    assert is_caught("a_run_that_drains_leaves_no_signal", FAIR)


def test_a_run_that_takes_signals_after_its_function_has_ended(wrap, tills_alone):
    wrap(StepCommit, "_seal", lambda *args: None)
    assert is_caught("a_run_that_drains_leaves_no_signal", FAIR)


def test_a_leftover_signal_that_starts_no_run(wrap, tills_alone):
    wrap(next_run, "passed_on", lambda *args: [])
    assert is_caught("a_signal_with_a_start_is_received", FAIR)


def test_leftovers_that_nothing_reports(wrap, tills_alone):
    wrap(leftovers, "unreceived", lambda *args: {})
    assert is_caught("a_leftover_signal_is_reported", FAIR)


def test_a_close_that_always_gives_way_to_signals(wrap, tills_alone):
    wrap(Stepper, "_hold_off_senders", lambda *args: asyncio.sleep(0))
    assert is_caught("a_stream_cannot_prevent_a_close", Weather(close_race=1.0))


def test_an_update_that_is_answered_after_continue_as_new(monkeypatch, tills_alone):
    monkeypatch.setattr(Mailbox, "continuing", False)
    assert is_caught("an_answered_update_reaches_the_next_run", FAIR)


def test_handlers_that_wait_for_ever(wrap, tills_alone):
    wrap(Instance, "_cancel_idle_handlers", lambda *args: None)
    assert is_caught("no_idle_handler_keeps_a_run_open", FAIR)


def test_a_retry_that_forgets_its_starting_signal(wrap, tills_alone):
    wrap(next_run, "_starting_signal", lambda *args: None)
    assert is_caught("a_retry_gets_its_starting_signal", FAIR)


def test_a_reset_that_forgets_the_keys(wrap, only_stories):
    only_stories(lambda story: getattr(story, "reset", None) and "'note')" in repr(story))
    wrap(control, "lasting_keys", lambda *args: asyncio.sleep(0, {}))
    assert is_caught("a_key_holds_after_a_reset", FAIR)


def test_a_caller_that_must_announce_its_own_write(monkeypatch, tills_alone):
    for write in ("_batched", "shield"):  # As in a transaction, where the caller's own task writes.
        monkeypatch.setattr(Connection, write, getattr(_Enlisted, write))
    assert is_caught("nothing_waits_for_the_sweeper", FAIR)


def test_a_late_pause_that_the_store_takes(wrap, only_stories):
    def whatever_came_since(set_paused, tables, run_id, paused, event, steered):
        return set_paused(
            tables, run_id, paused, event, tables._load(run_id, 0, math.inf).run.control_requests
        )

    only_stories(lambda story: "'pause')" in repr(story) and "Gate" in repr(story))
    wrap(Tables, "set_paused", whatever_came_since)
    assert is_caught("a_late_call_undoes_nothing", Weather(late_commit=0.3))


def test_a_late_declaration_that_makes_a_whole_schedule(wrap, only_stories):
    only_stories(lambda story: isinstance(story, stories.ScheduleStory))
    wrap(schedule_states, "is_draft", lambda *args: False)
    assert is_caught("a_late_call_undoes_nothing", Weather(late_commit=0.3))


@pytest.mark.parametrize(
    ("statement", "rule"),
    [("weigh_task", "no_large_value_is_orphaned"), ("copy_value", "no_large_value_is_lost")],
)
def test_a_task_that_keeps_its_large_values_or_a_run_that_gets_no_copy(wrap, statement, rule):
    wrap(
        Tables,
        "_query",
        lambda query, own, name, /, **values: [(1,)] if name == statement else query(own, name, **values),
    )
    reports = (world.simulate(seed, weather=FAIR) for seed in range(3, MOST_SEEDS, 5))
    assert any(violation.rule == rule for report in reports for violation in report.violations)

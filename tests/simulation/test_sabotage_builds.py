"""Each test breaks one safeguard of deploys, and a rule must notice."""

import asyncio

import pytest
from durabbit_adapters.sqlite.tables import Tables
from msgspec import structs

from durabbit.history import refusals
from durabbit.ports.store import Verdict
from durabbit.worker.activities import placement
from durabbit.worker.activities.placement import Placement
from durabbit.worker.builds import candidates
from durabbit.worker.builds.candidates import Standing
from durabbit.worker.builds.judge import Judge
from durabbit.worker.builds.rerouting import Rerouter
from durabbit.worker.builds.runs import RunPlacement
from durabbit.worker.workflows.deferrals import Deferrals
from tests.simulation import orders, shipments, stories, tills
from tests.simulation.programs import Steps, Work
from tests.simulation.shipments import Leg
from tests.simulation.test_sabotage import is_caught
from tests.simulation.test_sabotage import little_patience as little_patience
from tests.simulation.test_sabotage import wrap as wrap
from tests.simulation.world.weather import Weather
from tests.simulation.world.world import World

DEPLOYS = Weather(deploy=0.7)
DEATHS = Weather(deploy=0.7, lost_build=0.7)


@pytest.fixture(autouse=True)
def small_world(wrap, monkeypatch):
    """A small world finds a breach soonest."""
    wrap(World, "_fleet", lambda fleet, world: [fleet(world)[0] | {"queues": None, "concurrency": 100}])
    monkeypatch.setattr(tills, "SHARE", 0)
    monkeypatch.setattr(orders, "SHARE", 0)
    wrap(stories, "generate", lambda _, random, id: stories.Story(id, [Steps([Work(0.1)] * 8)]))


@pytest.fixture
def only_shipments(wrap):
    """For a safeguard that only one kind of shipment leans on."""

    def restrict(workflow, *routes):
        wrap(
            shipments,
            "generate",
            lambda *args: [shipments.Story(shipments.ID, workflow, [*routes], 0.0, 1.0)],
        )

    return restrict


def legs(change, count=4, work=0.01, sleep=0.4):
    return [Leg(change, 1, "carry", work, sleep)] * count


def test_a_refusal_that_stalls_the_run(wrap, only_shipments):
    only_shipments("shipment", legs("unpatched"))
    wrap(Judge, "_needs_verdict", lambda *args: False)  # Or it mostly finds the difference before a step.
    wrap(RunPlacement, "is_stalled", lambda *args: True)
    assert is_caught("no_run_stalls_while_a_build_can_take_it", DEPLOYS)


def test_a_stalled_run_that_waits_out_its_backoff(wrap, only_shipments):
    only_shipments("pinned_shipment", legs("none"))
    wrap(Tables, "revive", lambda revive, tables, routes: revive(tables, []))
    wrap(Deferrals, "_next_try", lambda _, deferrals, loaded, cause: loaded.now + 20)
    assert is_caught("a_stalled_run_goes_on_when_a_build_appears", DEATHS)


def test_runs_that_go_to_the_oldest_build(wrap):
    wrap(candidates, "eligible", lambda _, run, live: live if run.build is None else live[::-1])
    assert is_caught("no_run_moves_back_while_its_build_lives", DEPLOYS)


def test_a_pin_that_is_ignored(wrap, only_shipments):
    only_shipments("pinned_shipment", legs("none"))
    wrap(Standing, "of", lambda of, run: of(structs.replace(run, pinned=False)))
    assert is_caught("a_pinned_run_stays", DEPLOYS)


def test_a_pin_that_outlasts_its_history(wrap, only_shipments):
    def still_pinned(of, run):
        return of(structs.replace(run, pinned=bool(run.build and shipments.WORKFLOWS.get(run.workflow))))

    only_shipments("pinned_shipment", legs("none"), legs("none", 1))
    wrap(Standing, "of", still_pinned)
    assert is_caught("a_history_begins_on_the_newest_build", DEPLOYS)


def test_a_refusal_that_holds_for_one_step(wrap, only_shipments):
    def of_this_step(read, body, base, next_step=(0, 0)):
        return {name: each for name, each in read(body, base, next_step).items() if each.seq == next_step[0]}

    only_shipments("shipment", legs("unpatched", 8))
    wrap(refusals, "read", of_this_step)
    assert is_caught("a_run_that_stays_behind_is_left_alone", DEPLOYS)


def test_tasks_that_go_to_any_build_that_decodes_them(wrap):
    wrap(
        placement,
        "takers",
        lambda _, live, caller, left: [each.name for each in live if each.name not in left],
    )
    assert is_caught("no_task_goes_to_older_code", DEPLOYS)


@pytest.mark.parametrize("version", [1, 2], ids=["argument", "field"])
def test_a_worker_that_does_not_check_a_call(wrap, monkeypatch, only_shipments, version):
    """Version 0 refuses a new argument, and version 1 would drop a new field without a word."""
    for build, code in {"one": version - 1, "another": version - 1, "second": version}.items():
        monkeypatch.setitem(shipments.VERSIONS, build, code)
    only_shipments("shipment", legs("none", 8, work=0.4, sleep=0.01))
    wrap(Placement, "_loss", lambda *args: None)
    assert is_caught("no_argument_is_refused_or_dropped", DEATHS)


def test_tasks_that_stay_reserved_for_a_dead_build(wrap):
    wrap(Rerouter, "move", lambda *args: asyncio.sleep(0, False))
    assert is_caught("every_run_closes", DEATHS)


def test_a_judge_that_replays_nothing(wrap, only_shipments):
    async def fits(_, judge, loaded):
        return Verdict(loaded.run.run_id, loaded.run.seq, fits=judge._settings.build)

    only_shipments("shipment", legs("unpatched", 2, sleep=3.0))
    wrap(Judge, "_judge", fits)
    assert is_caught("a_needed_build_is_counted", DEPLOYS)

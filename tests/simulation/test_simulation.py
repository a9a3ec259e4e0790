"""The quick set of seeds. `make simulate` runs 100,000."""

import os
import subprocess
import sys
from collections import Counter
from dataclasses import fields
from random import Random

import msgspec
import pytest

from durabbit.history import events as ev
from durabbit.worker.workflows import suspects
from tests.simulation import __main__ as command_line
from tests.simulation import invariants, programs
from tests.simulation.rules import runs
from tests.simulation.world.broker import AFFINITY_COUNTS
from tests.simulation.world.weather import Weather
from tests.simulation.world.world import simulate
from tests.support.stacks import ROOT

FEWEST_SEEDS, MOST_SEEDS = 100, 800
NEVER_RECORDED = {ev.SignalSetAside, ev.CommandSetAside}


@pytest.mark.timeout(300)
def test_no_seed_breaks_an_invariant_and_the_seeds_meet_every_fault_and_event():
    """Some events come once in a hundred seeds, and each change to the engine draws those seeds anew."""
    met, unrecorded = Counter(), set(ev.AnyEvent.__args__)
    for seed in range(MOST_SEEDS):
        report = simulate(seed)
        assert not report.violations, f"See `python -m tests.simulation --store sqlite --show {seed}`."
        met += report.counts
        unrecorded -= {type(event) for run in report.evidence.runs for event in run.events + run.inbox}
        if seed + 1 >= FEWEST_SEEDS and unrecorded <= NEVER_RECORDED:
            break

    assert unrecorded == NEVER_RECORDED
    assert {each.name for each in fields(Weather)} - met.keys() == {"drift"}
    assert met.keys() >= AFFINITY_COUNTS
    assert met["excused effects"] and met["reencrypted values"]
    assert not invariants.excuses_too_much(met)


def test_a_run_that_faults_have_convicted_ends_once_it_is_resumed(monkeypatch):
    """Two deaths in one run's trials take thousands of seeds, so here one is enough."""
    monkeypatch.setattr(suspects, "DEATHS", 1)
    monkeypatch.setattr(runs, "DEATHS", 1)
    reports = (simulate(seed, weather=Weather(crash=0.06)) for seed in range(MOST_SEEDS))
    assert not next(each for each in reports if each.counts["convictions"]).violations


def test_a_program_that_is_too_deep_to_start_is_drawn_again(monkeypatch):
    def deepest():
        drawn = (programs.Generator(Random(seed)).program(3, gates=True) for seed in range(50))
        return max(programs.nesting(msgspec.to_builtins(each)) for each in drawn)

    assert deepest() > 8
    monkeypatch.setattr(programs, "DEEPEST", 8)
    assert deepest() <= 8


def test_a_seed_runs_alike_in_another_process_and_after_other_seeds():
    seeds = range(1000, 1008)
    script = f"from {simulate.__module__} import *; print(*(simulate(seed).digest for seed in {seeds[::-1]}))"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    there = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment, text=True)
    here = [simulate(seed).digest for seed in seeds]
    assert there.split()[::-1] == here
    assert len(set(here)) == len(seeds)


def test_the_command_runs_a_range_and_shows_a_seed():
    def command(*flags):
        line = [sys.executable, "-m", "tests.simulation", *flags]
        return subprocess.check_output(line, cwd=ROOT, text=True)

    swept = " ".join(command("--seeds", "3", "--first", "49", "--jobs", "2").split())
    assert "0 of 3 seeds failed" in swept
    assert "on postgresql 1 on sqlite 2" in swept
    shown = command("--show", "7")
    assert " commit " in shown
    assert f"digest {simulate(7).digest}" in shown


def test_the_command_fails_when_the_rules_excuse_too_much(monkeypatch, capsys):
    counts = Counter({"effects": 2000, "excused effects": 120})
    monkeypatch.setattr(command_line, "run_block", lambda *args: (counts, [], 0.0))
    assert command_line.sweep(range(1), 1, "sqlite")
    assert "over the ceiling" in capsys.readouterr().out

"""Which faults a seed has, and how often. Most seeds have only some, so that none hides another."""

from dataclasses import dataclass, fields, replace


@dataclass
class Weather:
    # The chance for each message
    lost_message: float = 0.0
    doubled_message: float = 0.0
    late_message: float = 0.0
    # The chance for each call to the store
    lost_request: float = 0.0
    lost_answer: float = 0.0
    slow_answer: float = 0.0
    late_commit: float = 0.0
    """The caller is told that the store is away, and the call lands all the same, later."""
    # The chance just before and just after each commit and each publish
    crash: float = 0.0
    freeze: float = 0.0
    # The chance that a replay stalls, as under code that does not match
    stall: float = 0.0
    # The chance that a run is started in format 1
    old_start: float = 0.0
    # The chance that a stream of signals races each try to close a run
    close_race: float = 0.0
    # The chance in each tick of the storm
    kill: float = 0.0
    stop: float = 0.0
    suspension: float = 0.0
    partition: float = 0.0
    store_outage: float = 0.0
    broker_outage: float = 0.0
    broker_wipe: float = 0.0
    clock_step: float = 0.0
    changed_setting: float = 0.0
    """Runs that have passed it on stall, until an operator accepts their arguments."""
    deploy: float = 0.0
    """Of changed code. The next four come only with it."""
    lost_build: float = 0.0
    """All its workers are killed or stopped, whatever needs them."""
    comeback: float = 0.0
    # The chance for each old build, whenever the operator looks
    rollback: float = 0.0
    retirement: float = 0.0
    """If no run needs it."""
    # The most by which a process's clock runs fast or slow
    drift: float = 0.0

    @classmethod
    def of(cls, random):
        share = random.choice([0.0, 0.15, 0.3, 0.3, 0.5, 0.5, 0.8, 1.0])
        names = [each.name for each in fields(cls) if each.name not in DEPLOYS and random.random() < share]
        chances = {name: _WORST.get(name, 0.06) * random.choice([0.2, 0.5, 1.0]) for name in names}
        if random.random() < _DEPLOY_SHARE:
            chances |= {name: worst * random.choice([0.5, 1.0]) for name, worst in DEPLOYS.items()}
        return cls(**chances)

    @property
    def is_fair(self):
        return self == Weather()

    @property
    def has_only_deploys(self):
        return replace(self, **dict.fromkeys(DEPLOYS, 0.0)).is_fair


DEPLOYS = {"deploy": 0.3, "lost_build": 0.15, "comeback": 0.2, "rollback": 0.4, "retirement": 0.8}
_DEPLOY_SHARE = 0.2
_WORST = {
    "lost_message": 1.0,
    "doubled_message": 0.5,
    "late_message": 0.5,
    "lost_answer": 0.2,
    "late_commit": 0.1,
    "slow_answer": 0.02,
    "crash": 0.02,
    "freeze": 0.03,
    "old_start": 0.5,
    "close_race": 0.3,
    "changed_setting": 0.3,
    "drift": 0.002,
}

"""What a worker process is told, by its command line or by its supervisor."""

from msgspec import Struct

from durabbit.cli.logs import LogFormat, LogLevel
from durabbit.cli.target import Target

_WIND_DOWN_SECONDS = 30


class Orders(Struct, frozen=True, kw_only=True):
    """The settings of one worker process."""

    target: Target
    queues: list[str] | None
    concurrency: int
    lease: float
    grace: float
    cache: int
    step_timeout: float
    build: str | None
    activity_processes: int | None
    process_attempts: int
    process_memory: int
    max_hung: int
    log_level: LogLevel | None
    log_format: LogFormat | None
    health: tuple[str, int] | None
    reload: bool = False

    @property
    def longest_stop(self) -> float:
        """A process that takes longer than this to stop is stuck."""
        return self.grace + _WIND_DOWN_SECONDS

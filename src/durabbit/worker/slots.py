"""Counts the attempts that a worker may still start."""

from collections.abc import Callable


class Slots:
    def __init__(self, size: int) -> None:
        self.free = size
        self.on_release: Callable[[], None] = lambda: None

    def take(self, count: int = 1) -> None:
        self.free -= count

    def release(self, count: int = 1) -> None:
        self.free += count
        self.on_release()

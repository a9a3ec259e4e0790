"""Bounds the bytes of heavy work by giving it seats. Light work needs none, and so never waits for it."""

import asyncio
import math
from collections import deque

_CEILINGS = (2**18, 2**20, 2**22, 2**24, math.inf)


class NoSeat(Exception):
    """Raised in place of a wait for a seat, once the worker has no time left for that."""


class Seats:
    """A semaphore that can also be tried. Those who wait are served in order."""

    def __init__(self, count: int, ceiling: float = math.inf) -> None:
        self.ceiling = ceiling
        """The bytes that one seat is good for."""
        self._free = count
        self._line: deque[asyncio.Future[None]] = deque()
        self._is_closed = False

    def try_take(self) -> bool:
        """Take a seat if one is free."""
        if is_free := self._free > 0:
            self._free -= 1
        return is_free

    async def take(self) -> None:
        """Wait for a seat, and take it."""
        if self.try_take():
            return
        if self._is_closed:
            raise NoSeat
        self._line.append(turn := asyncio.get_running_loop().create_future())
        try:
            await turn
        except asyncio.CancelledError:
            if not (turn.cancelled() or turn.exception()):
                self.leave()
            raise

    def leave(self) -> None:
        """Free a seat."""
        while self._line:
            if not (turn := self._line.popleft()).done():
                turn.set_result(None)
                return
        self._free += 1

    def close_line(self) -> None:
        """Send away those who wait, now and later."""
        self._is_closed = True
        while self._line:
            if not (turn := self._line.popleft()).done():
                turn.set_exception(NoSeat())


class Budget:
    """Seats for each class of size, so that work waits only for work of about its own weight.

    Each class has as many as fit in `size` bytes. The largest has one, whatever its weight.
    """

    def __init__(self, size: int) -> None:
        self.classes = [Seats(max(int(size // ceiling), 1), ceiling) for ceiling in _CEILINGS]

    def seats_for(self, size: int) -> Seats:
        """Those for work of this many bytes."""
        return next(seats for seats in self.classes if size <= seats.ceiling)

"""W3's stopwatch: from a cancel call to `CancelledError` inside the running activity."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable

PATIENCE = 10.0


async def _block(on_abort: Callable[[float], object]) -> None:
    try:
        await asyncio.sleep(2 * PATIENCE)
    except asyncio.CancelledError:
        on_abort(time.monotonic())  # one clock for every process of a machine
        raise


class Probe:
    """Times one activity after another, on any thread of this process or in another process."""

    def arm(self) -> None:
        """Call before starting each activity."""
        self._loop = asyncio.get_running_loop()
        self._running = asyncio.Event()
        self._aborted: asyncio.Future[float] = self._loop.create_future()

    async def block(self) -> None:
        """The activity's body in this process."""
        aborted = self._aborted
        self._loop.call_soon_threadsafe(self._running.set)
        await _block(lambda at: self._loop.call_soon_threadsafe(aborted.set_result, at))

    @contextlib.asynccontextmanager
    async def listen(self) -> AsyncIterator[int]:
        """Yields the loopback port to which `block_remotely` reports."""

        async def on_activity(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer):
                aborted = self._aborted
                self._running.set()
                if report := await reader.read():
                    aborted.set_result(float(report))

        with contextlib.closing(await asyncio.start_server(on_activity, "127.0.0.1", 0)) as server:
            yield server.sockets[0].getsockname()[1]

    async def time(self, cancel: Callable[[], Awaitable[object]], *, period: float = 0.05) -> float:
        """Cancels at a random phase of the subject's polling period, and returns the seconds to the abort."""
        await asyncio.wait_for(self._running.wait(), PATIENCE)
        await asyncio.sleep(0.05 + random.uniform(0, period))
        began = time.monotonic()
        await cancel()
        done, _ = await asyncio.wait([self._aborted], timeout=PATIENCE)
        if not done:
            raise TimeoutError(f"the activity was not aborted within {PATIENCE:g} s of the cancel")
        return self._aborted.result() - began


async def block_remotely(port: int) -> None:
    """The activity's body in another process. It reads the clock itself, so its report is not timed."""
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        await _block(lambda at: writer.write(repr(at).encode()))

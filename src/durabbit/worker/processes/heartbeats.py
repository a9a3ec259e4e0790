"""Sends an attempt's heartbeats from its process."""

import threading
import time

from durabbit.worker.processes.protocol import Beat, Channel

_BURST = 200
_BURST_SECONDS = 0.1
_DELAY_SECONDS = 0.02


class Heartbeats:
    """Each is sent at once, so that a crash loses none. Of a flood, only the latest is sent now and then."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = threading.RLock()
        self._unsent: Beat | None = None
        self._burst_ends = 0.0
        self._count = 0
        self._is_closed = False

    def beat(self, details: bytes | None) -> None:
        """Take a heartbeat, in any thread."""
        if self._is_closed or self._channel.is_inherited:
            return
        with self._lock:
            if self._unsent:
                self._unsent.details = details or self._unsent.details
                return
            if (now := time.monotonic()) > self._burst_ends:
                self._burst_ends, self._count = now + _BURST_SECONDS, 0
            self._unsent, self._count = Beat(details), self._count + 1
            if self._count <= _BURST:
                self._flush()
            else:
                later = threading.Timer(_DELAY_SECONDS, self._flush)
                later.name, later.daemon = "durabbit-heartbeat", True
                later.start()

    def close(self) -> None:
        """Send what is left, and nothing after that, since the next attempt would get it."""
        with self._lock:
            self._flush()
            self._is_closed = True

    def _flush(self) -> None:
        with self._lock:
            unsent, self._unsent = self._unsent, None
            if unsent and not self._is_closed:
                self._channel.send(unsent)

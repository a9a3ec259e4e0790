"""Offers runs to the workers of other builds, and learns from their answers which have free capacity.

A worker is taken to have capacity until it declines an offer, or lets one go unanswered. From then on it is
only *probed*, by offers without a run, until it accepts one. So a worker that is full, frozen or dead costs
each other worker one wait, and no run waits for it twice.
"""

import asyncio
import math
import random
from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from durabbit.connection.messages import OfferAnswered, RunOffered
from durabbit.connection.notifier import Notifier

PATIENCE = 1.0
"""The seconds for which an answer is waited for."""
MOST_IN_FLIGHT = 256
"""To one worker."""
_PROBE_SECONDS = 0.05


class _Sent(NamedTuple):
    offer: RunOffered
    until: float
    comes_back: bool
    """Whether the run is woken here if the offer fails. Otherwise a sweeper finds it."""


@dataclass(slots=True)
class _Receiver:
    """What is known of another worker."""

    has_capacity: bool = True
    is_silent: bool = False
    heard_at: float = -math.inf
    unanswered: deque[_Sent] = field(default_factory=deque)
    alarm: asyncio.TimerHandle | None = None


class Offers:
    """The offers that one worker has made. A run whose offer fails is given to `take_back`."""

    def __init__(self, notifier: Notifier, take_back: Callable[[str, str], None]) -> None:
        self._notifier = notifier
        self._take_back = take_back
        self._receivers: dict[str, _Receiver] = {}
        self._count = 0

    def close(self) -> None:
        """Wait for no more answers."""
        for receiver in self._receivers.values():
            if receiver.alarm:
                receiver.alarm.cancel()
        self._receivers = {}

    def keep_only(self, live: Container[str]) -> None:
        """Forget the workers that are gone."""
        self._receivers = {
            address: each for address, each in self._receivers.items() if address in live or each.unanswered
        }

    def with_capacity(self, addresses: Sequence[str], preferred: str | None = None) -> str | None:
        """One of these workers that would probably accept a run. The others are probed."""
        free = []
        for address in addresses:
            if (receiver := self._receivers.get(address)) is None:
                free.append(address)
            elif not receiver.has_capacity:
                self.probe(address)
            elif len(receiver.unanswered) < MOST_IN_FLIGHT:
                free.append(address)
        return _one_of(free, preferred)

    def answering(self, addresses: Sequence[str], preferred: str | None = None) -> str | None:
        """One of these workers that is not known to be silent. The others are probed."""
        silent = {each for each in addresses if each in self._receivers and self._receivers[each].is_silent}
        for address in silent:
            self.probe(address)
        return _one_of([each for each in addresses if each not in silent], preferred)

    def probe(self, address: str) -> None:
        """Ask whether a worker has capacity, unless that has only just been asked."""
        receiver = self._receivers.get(address)
        now = asyncio.get_running_loop().time()
        if receiver is None or (not receiver.unanswered and now > receiver.heard_at + _PROBE_SECONDS):
            self.send(address, "", "")

    def send(self, address: str, run_id: str, route: str, *, insists: bool = False) -> None:
        """Offer a run. With `insists`, the receiver takes it whether or not it has capacity."""
        loop, self._count = asyncio.get_running_loop(), self._count + 1
        receiver = self._receivers.setdefault(address, _Receiver())
        offer = RunOffered(self._count, self._notifier.address, run_id, route, insists)
        comes_back = bool(run_id) and not receiver.is_silent
        receiver.unanswered.append(_Sent(offer, loop.time() + PATIENCE, comes_back))
        receiver.alarm = receiver.alarm or loop.call_later(PATIENCE, self._give_up_on_overdue, receiver)
        self._notifier.send(address, offer)

    def take_answer(self, answer: OfferAnswered) -> None:
        """Note a worker's answer. Even a late one shows that it is alive."""
        if (receiver := self._receivers.get(answer.worker)) is None:
            return
        sent = next((each for each in receiver.unanswered if each.offer.number == answer.number), None)
        receiver.has_capacity, receiver.heard_at = answer.has_capacity, asyncio.get_running_loop().time()
        # Only a worker that is stopping declines a run that it must take.
        receiver.is_silent = sent is not None and sent.offer.insists and not answer.accepted
        if sent:
            receiver.unanswered.remove(sent)
            if not answer.accepted:
                self._fail(sent)

    def _give_up_on_overdue(self, receiver: _Receiver) -> None:
        loop, receiver.alarm = asyncio.get_running_loop(), None
        if receiver.unanswered and (until := receiver.unanswered[0].until) > loop.time():
            receiver.alarm = loop.call_at(until + 0.001, self._give_up_on_overdue, receiver)
        elif overdue := receiver.unanswered:
            receiver.has_capacity, receiver.is_silent, receiver.unanswered = False, True, deque()
            for sent in overdue:
                self._fail(sent)

    def _fail(self, sent: _Sent) -> None:
        if sent.comes_back:
            self._take_back(sent.offer.run_id, sent.offer.route)


def _one_of(addresses: Sequence[str], preferred: str | None) -> str | None:
    return preferred if preferred in addresses else random.choice(addresses) if addresses else None

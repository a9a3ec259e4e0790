"""Which builds cannot take a run, and why. It is stored in the run's row, as `refusals`."""

import contextlib
from collections.abc import Container, Mapping

import msgspec
from msgspec import Struct

from durabbit.errors import UnreadableData
from durabbit.history import stored
from durabbit.values import storable

_MAX_DIFFERENCE_CHARACTERS = 2000


class Refusal(Struct, frozen=True):
    """What a build has found in a run that had `seq` events."""

    seq: int
    difference: str
    """The first one. Like a stall, it may hold the user's values."""


_decode = msgspec.json.Decoder(dict[str, Refusal]).decode


def read(body: bytes | None, base: int) -> dict[str, Refusal]:
    """By build, the refusals of the history that begins at `base`.

    Damaged ones are left out, since a replay finds them again.
    """
    with contextlib.suppress(UnreadableData):
        if body is not None:
            found = stored.read(_decode, body, "a run's refusals")
            return {build: refusal for build, refusal in found.items() if refusal.seq > base}
    return {}


def added(known: Mapping[str, Refusal], build: str, refusal: Refusal, live: Container[str]) -> bytes:
    """Encode this build's refusal, with those that are known of the other `live` builds."""
    kept = {name: each for name, each in known.items() if name in live}
    kept[build] = Refusal(refusal.seq, storable(refusal.difference, _MAX_DIFFERENCE_CHARACTERS))
    return msgspec.json.encode(kept)

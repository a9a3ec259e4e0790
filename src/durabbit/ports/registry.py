"""Finds the adapter for a URL through entry points, a third party's as much as our own."""

import re
from functools import cache
from importlib.metadata import entry_points
from typing import Any, cast

from durabbit.errors import ConfigurationError
from durabbit.ports.store import Store
from durabbit.ports.transport import Transport, Wiring

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9]*)(\+[A-Za-z0-9+]*)?://")
_EXAMPLES = {"store": "postgresql://user:password@host/database", "broker": "amqp://user:password@host/"}


def store_for(url: str) -> Store:
    adapter, url = _resolve("store", "durabbit.stores", url)
    return cast(Store, adapter(url))


def transport_for(url: str, wiring: Wiring) -> Transport:
    adapter, url = _resolve("broker", "durabbit.transports", url)
    return cast(Transport, adapter(url, wiring))


def redact(url: str) -> str:
    """The URL without its password, even one with unescaped marks in it, and without its query."""
    return re.sub(r"(://[^:/@]*):.*@", r"\1:***@", url, flags=re.DOTALL).partition("?")[0]


def _resolve(role: str, group: str, url: str) -> tuple[Any, str]:
    url = url.strip()
    match = _SCHEME.match(url)
    if match is None:
        # Nothing of it is shown, since a password could stand anywhere in it.
        raise ConfigurationError(f"the {role} URL has no scheme. It should look like {_EXAMPLES[role]}")
    adapter = _load(group, match[1].lower())
    if adapter is None:
        known = ", ".join(f"{name}://" for name in sorted(entry_points(group=group).names))
        raise ConfigurationError(f"no adapter serves a {role} URL that begins {match[0]}. Use one of {known}")
    return adapter, match[0].lower() + url[match.end() :]


@cache
def _load(group: str, scheme: str) -> Any:
    return next((point.load() for point in entry_points(group=group, name=scheme)), None)

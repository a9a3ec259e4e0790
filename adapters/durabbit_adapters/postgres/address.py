"""Reads a store's URL, as libpq, SQLAlchemy and hosting providers write it, into what asyncpg takes."""

import os
import re
import ssl
from urllib.parse import parse_qs, urlencode

from durabbit import ConfigurationError
from durabbit.ports import registry

DEFAULT_SCHEMA = "durabbit"

_CONNECT_SECONDS = 10
_CONNECTIONS = 8
_SCHEMA = re.compile(r"(?!pg_)[A-Za-z_][A-Za-z0-9_-]{0,62}")
_TLS_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
_TRUTH = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
# They tune another client, and the server would refuse them as settings, or garble our text.
_FOR_OTHER_CLIENTS = re.compile(
    r"keepalives(_\w+)?|fallback_application_name|sslsni|sslcompression|pool_timeout|supa|async_fallback"
    r"|client_encoding"
)


class Address:
    """A store's URL, parsed into asyncpg's part and durabbit's own settings."""

    def __init__(self, url: str) -> None:
        self.shown = registry.shown(url, "store")
        location, _, query = re.sub(r"^[^:]+", "postgresql", url).partition("?")
        self._options = {
            name: ",".join(values) if name == "host" else values[-1]  # SQLAlchemy repeats `host`.
            for name, values in parse_qs(query).items()
            if not _FOR_OTHER_CLIENTS.fullmatch(name)
        }
        self.schema = self._schema()
        self.pooled = self._flag("pgbouncer")
        """Whether a pooler stands before the server. None if the URL does not say."""
        self.connect_timeout = self._number("connect_timeout") or _CONNECT_SECONDS
        self.connections = self._number("connection_limit") or _CONNECTIONS
        as_sqlalchemy_says = self._number("prepared_statement_cache_size")
        self.cached_statements = self._number("statement_cache_size", as_sqlalchemy_says)
        self._settle_tls()
        if "," in self._options.get("host", location.rpartition("@")[2]):
            # After a failover, the first of several hosts may be a standby.
            self._options.setdefault(
                "target_session_attrs", os.environ.get("PGTARGETSESSIONATTRS", "primary")
            )
        # asyncpg sends each parameter that it does not know to the server, as a setting.
        self.dsn = f"{location}?{urlencode({'application_name': 'durabbit'} | self._options)}"

    def _wrong(self, what: str) -> ConfigurationError:
        return ConfigurationError(f"the store URL {self.shown} is wrong: {what}")

    def _number(self, name: str, default: int | None = None) -> int | None:
        if (text := self._options.pop(name, None)) is None:
            return default
        if not text.isdecimal():
            raise self._wrong(f"{name} must be a whole number")
        return int(text)

    def _flag(self, name: str) -> bool | None:
        if (text := self._options.pop(name, None)) is None:
            return None
        if text.lower() not in _TRUTH:
            raise self._wrong(f"{name} must be true or false")
        return _TRUTH[text.lower()]

    def _schema(self) -> str:
        if not _SCHEMA.fullmatch(name := self._options.pop("schema", DEFAULT_SCHEMA)):
            raise self._wrong(
                "schema must be up to 63 letters, digits, _ and -, and begin with a letter or _ but not pg_"
            )
        return name

    def _settle_tls(self) -> None:
        options = self._options
        if options.pop("gssencmode", "").lower() == "require":
            raise self._wrong("gssencmode=require is not supported. Use sslmode=verify-full.")
        if mode := options.pop("ssl", "").lower():  # As SQLAlchemy's asyncpg dialect and JDBC write it.
            if _TRUTH.get(mode):
                self._verify_fully()
            options.setdefault("sslmode", "disable" if mode in _TRUTH else mode)
        # asyncpg cannot bind the login to the channel. A full check keeps out the same man in the middle.
        if options.pop("channel_binding", "").lower() == "require" or options.get("sslrootcert") == "system":
            options.pop("sslmode", None)
            self._verify_fully()
        if "sslrootcert" in options:  # Under the default mode, it would not be looked at.
            options.setdefault("sslmode", os.environ.get("PGSSLMODE", "verify-full"))
        if "sslmode" in options:
            options["sslmode"] = options["sslmode"].lower().replace("no-verify", "require")
        for name in _TLS_FILES:
            if name in options and not os.path.isfile(options[name]):
                raise ConfigurationError(f"the store URL's {name} is {options[name]!r}, which is not a file")

    def _verify_fully(self) -> None:
        """Unless the URL has a mode. The authorities are the system's, unless some are named."""
        options = self._options
        if options.setdefault("sslmode", "verify-full") == "verify-full":
            named = options.get("sslrootcert") or os.environ.get("PGSSLROOTCERT", "system")
            paths = ssl.get_default_verify_paths()
            options["sslrootcert"] = (paths.cafile or paths.openssl_cafile) if named == "system" else named

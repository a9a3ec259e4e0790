"""Takes the log records of an activity process to its worker's handlers."""

import logging
import sys
from typing import Any

from durabbit.telemetry.logs import attempt_fields
from durabbit.values import storable
from durabbit.worker.processes.protocol import Channel, Logged

_FORMATTER = logging.Formatter()


class _Relay(logging.Handler):
    """Sends each record to the worker."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self._channel.is_inherited:
                print(self.format(record), file=sys.stderr, flush=True)
            else:
                self._channel.send(Logged(_attributes(record)))
        except Exception:
            self.handleError(record)


def levels() -> dict[str, int]:
    """The level of each of this process's loggers that has one."""
    return {each.name: each.level for each in _loggers() if each.level or each is logging.root}


def relay(channel: Channel, levels: dict[str, int]) -> None:
    """Send all records to the worker, in place of the handlers so far, which the worker has too."""
    for each in _loggers():
        each.handlers.clear()
        each.propagate = True
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    logging.root.addHandler(_Relay(channel))
    logging.captureWarnings(False)


def take(message: Logged) -> None:
    """Handle a relayed record as one of this process's."""
    record = logging.makeLogRecord(message.record)
    if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
        logger.handle(record)


def plain(value: object) -> Any:
    """The value as JSON can hold it. What it cannot becomes text."""
    if value is None or type(value) in (bool, int, float):
        return value
    if type(value) is dict:
        return {plain(str(key)): plain(each) for key, each in value.items()}
    if type(value) is list or type(value) is tuple:
        return list(map(plain, value))
    return storable(str(value), sys.maxsize)


def _attributes(record: logging.LogRecord) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(record).items() if not name.startswith("_")}
    attributes |= {"msg": record.getMessage(), "args": None, "exc_info": None}
    if record.exc_info:
        attributes["exc_text"] = _FORMATTER.formatException(record.exc_info)
    if fields := attempt_fields.get(dict)():
        attributes.setdefault("durabbit", fields)
    return {name: plain(value) for name, value in attributes.items()}


def _loggers() -> list[logging.Logger]:
    named = logging.root.manager.loggerDict.copy().values()
    return [logging.root, *(each for each in named if isinstance(each, logging.Logger))]

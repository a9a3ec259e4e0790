"""What an activity and a workflow have in common."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import cache, update_wrapper
from typing import Any, ClassVar, Generic, Self, cast

from durabbit.definitions import options
from durabbit.definitions.options import SettingsT
from durabbit.errors import ConfigurationError
from durabbit.history.payloads import Signature


class Definition(Generic[SettingsT]):
    _kind: ClassVar[str]

    def __init__(self, function: Callable[..., Any], settings: SettingsT) -> None:
        if not callable(function) or isinstance(function, Definition):
            raise ConfigurationError(
                f"@app.{self._kind} goes on a plain function, not on {function!r}. Give options by keyword."
            )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigurationError(f"{self._kind} {settings.name!r} must return its result, not yield")
        update_wrapper(cast(Any, self), function, updated=())
        self._function = function
        self._settings: SettingsT = settings
        # Annotations are read late, since they may name what the module defines further down.
        self._read_signature = cache(lambda: Signature(function, f"{self._kind} {settings.name!r}"))

    def __repr__(self) -> str:
        return f"<{self._kind} {self.name!r}>"

    @property
    def name(self) -> str:
        return self._settings.name

    @property
    def _signature(self) -> Signature:
        return self._read_signature()

    def _check(self) -> None:
        """Called when a client or a worker opens, so that no run meets a wrong definition."""
        self._read_signature()

    def _with(self, changes: Mapping[str, object]) -> Self:
        return self._under(options.overridden(self._settings, changes))

    def _under(self, settings: SettingsT) -> Self:
        changed = copy.copy(self)
        changed._settings = settings
        return changed

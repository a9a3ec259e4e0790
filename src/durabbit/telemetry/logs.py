"""The engine's logger, and the one for users' workflows and activities."""

import logging
from contextvars import ContextVar
from typing import Any

from durabbit.runtime.instance import running_instance

log = logging.getLogger("durabbit")

attempt_fields: ContextVar[dict[str, object]] = ContextVar("attempt_fields")


class RunLogger(logging.LoggerAdapter[logging.Logger]):
    """Says nothing while a workflow replays, and names the run in each line and in `record.durabbit`."""

    def isEnabledFor(self, level: int) -> bool:
        instance = running_instance()
        return not (instance and instance.journal.quiet) and super().isEnabledFor(level)

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if self.isEnabledFor(level):
            fields = _fields()
            prefix = f"[{fields['id']}] " if fields else ""
            kwargs["extra"] = {**(kwargs.get("extra") or {}), "durabbit": fields}
            kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
            self.logger.log(level, f"{prefix.replace('%', '%%') if args else prefix}{msg}", *args, **kwargs)


def _fields() -> dict[str, object]:
    if instance := running_instance():
        return {"id": instance.started.id, "run_id": instance.run_id, "workflow": instance.started.workflow}
    return attempt_fields.get({})


logger = RunLogger(logging.getLogger("durabbit.run"))

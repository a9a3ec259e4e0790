"""A private PostgreSQL primary with a synchronous standby, on loopback."""

import os
from pathlib import Path
from typing import Self

from scripts.ports import HOST
from scripts.postgresql import PostgreSQL
from scripts.processes import run_checked


class Standby(PostgreSQL):
    def follow(self, primary: PostgreSQL) -> None:
        """Copies the primary's data, and starts."""
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        run_checked(
            [self._programs / "pg_basebackup", "-d", primary.url, "-D", self._data, *options], **self._popen
        )
        self.start()

    def promote(self) -> None:
        run_checked([self._programs / "pg_ctl", "promote", "--wait", "-D", self._data], **self._popen)


class Pair:
    """`url` leads to whichever is the primary. `with` starts them, and kills them."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.primary = PostgreSQL(Path(directory, "primary"), {"synchronous_standby_names": "*"})
        self.standby = Standby(Path(directory, "standby"))
        hosts = f"{HOST}:{self.primary.port},{HOST}:{self.standby.port}"
        self.url = f"postgresql://postgres@{hosts}/postgres?target_session_attrs=read-write"

    def __enter__(self) -> Self:
        try:
            self.primary.start()
            self.standby.follow(self.primary)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.primary.kill()
        self.standby.kill()

    def fail_over(self) -> None:
        """Ends the primary with SIGKILL, for good, and promotes the standby."""
        self.primary.kill()
        self.standby.promote()

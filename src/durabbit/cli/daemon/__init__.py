"""`durabbit worker`: one process that serves, or a supervisor of several."""

from durabbit.cli.daemon.command import commands

__all__ = ["commands"]

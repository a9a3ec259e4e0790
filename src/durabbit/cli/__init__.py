"""The command line. Each topic has a module with a `commands` group, and `program.py` joins them."""

from durabbit.cli.program import main

__all__ = ["main"]

"""Prints `VERSION PATH` for one CPython of each supported version, other than the one that runs this."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

SUPPORTED = ["3.11", "3.12", "3.13", "3.14"]

# Fails on a pyenv shim that is not active, and on a Python that cannot make a virtual environment.
_USABLE = "import ensurepip, sys; sys.exit(sys.implementation.name != 'cpython')"


def candidates(version: str) -> Iterator[Path]:
    for directory in os.get_exec_path():
        yield Path(directory, f"python{version}")
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    yield from sorted(pyenv.glob(f"versions/*/bin/python{version}"), reverse=True)


def usable(python: Path) -> bool:
    if not os.access(python, os.X_OK):
        return False
    return subprocess.run([python, "-c", _USABLE], capture_output=True).returncode == 0


def main() -> None:
    for version in SUPPORTED:
        if version == f"{sys.version_info.major}.{sys.version_info.minor}":
            continue
        if python := next(filter(usable, candidates(version)), None):
            print(version, python)
        else:
            print(f"Python {version} is not on PATH or in pyenv: skipped", file=sys.stderr)


if __name__ == "__main__":
    main()

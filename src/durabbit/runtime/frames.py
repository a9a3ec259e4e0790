"""What the runtime reads from the stack: the user's line, and who cancels a task or makes a future."""

import sys
from collections.abc import Iterator
from enum import Enum, auto
from types import FrameType
from typing import Any, NamedTuple

from msgspec import Struct

from durabbit import cpython

ANYIO = "anyio._backends._asyncio"
"""Owns the cancellations that anyio's scopes ask for."""


class Site(Struct, frozen=True, gc=False):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Purpose(Enum):
    """Why a future is awaited."""

    PLAIN = auto()
    CALL = auto()
    """An activity, a child or a message, whose result outranks a cancellation."""
    GROUP_EXIT = auto()
    """A task group waits for its tasks. It must hear of a cancelled scope once, then be left to wait."""
    PATIENT = auto()
    """asyncio finishes a cancellation, which a cancelled scope must not cut short."""
    SHIELD = auto()


class Requester(NamedTuple):
    """Who asks for a task's cancellation."""

    owner: object = None
    """The timeout or task group that calls, or `ANYIO`, else None."""
    leaving_group: bool = False


ANYONE = Requester()


def purpose_of(frame: FrameType) -> tuple[Purpose, object]:
    """Why this frame makes a future, and the task group or shielded task that it concerns."""
    if group := cpython.group_in(frame):
        return Purpose.GROUP_EXIT, group
    if shielded := cpython.shielded_in(frame):
        return Purpose.SHIELD, shielded
    if cpython.finishes_cancellation(frame):
        return Purpose.PATIENT, None
    if frame.f_globals.get("__name__") == ANYIO and frame.f_code.co_name == "__aexit__":
        return Purpose.GROUP_EXIT, frame.f_locals["self"]
    return Purpose.PLAIN, None


def requester_of(frame: FrameType) -> Requester:
    """On whose behalf this frame cancels a task, or withdraws its request."""
    if timeout := cpython.timeout_in(frame):
        return Requester(timeout)
    if group := cpython.group_in(frame):
        return Requester(group, cpython.leaves_group(frame))
    return Requester(ANYIO) if frame.f_globals.get("__name__") == ANYIO else ANYONE


def site_of(frame: FrameType) -> Site:
    """The line at which this frame stands."""
    return Site(frame.f_code.co_filename, frame.f_lineno)


def package_of(frame: FrameType) -> str:
    """The top package of this frame's module."""
    name: str = frame.f_globals.get("__name__", "")
    return name.partition(".")[0]


def _is_users(frame: FrameType) -> bool:
    package = package_of(frame)
    is_generated = package.startswith("namedtuple_")
    return package != "durabbit" and package not in sys.stdlib_module_names and not is_generated


def _task_frames(frame: FrameType | None, below: FrameType | None = None) -> Iterator[FrameType]:
    """The user's frames in the running task, from this one outwards."""
    while frame and frame is not below and frame.f_code.co_qualname != "WorkflowLoop.run_until_idle":
        if _is_users(frame):
            yield frame
        frame = frame.f_back


def innermost_site(frame: FrameType, below: FrameType | None = None) -> Site | None:
    """The innermost line of the user's code, within `below`. It is a library's only if no other is there."""
    in_library = None
    for each in _task_frames(frame, below):
        if "-packages/" not in each.f_code.co_filename:
            return site_of(each)
        in_library = in_library or site_of(each)
    return in_library


def calling_site() -> Site | None:
    """The line of the user's code that has led to this call."""
    return innermost_site(cpython.frame_at(1))


def calling_package() -> str | None:
    """Whose code asks something of asyncio, be it through anyio."""
    packages = map(package_of, _task_frames(cpython.frame_at(1)))
    return next((package for package in packages if package != "anyio"), None)


def waiting_site(coroutine: Any) -> Site | None:
    """The innermost line of the user's code at which this coroutine waits."""
    site = None
    while frame := getattr(coroutine, "cr_frame", None):
        if _is_users(frame):
            site = site_of(frame)
        coroutine = coroutine.cr_await
    return site


def in_cleanup(handled_outside: BaseException | None) -> bool:
    """Whether the running task is in an `except` or `finally` block."""
    return sys.exception() is not handled_outside or any(
        frame.f_lineno in cpython.awaits_in_finally(frame.f_code)
        for frame in _task_frames(cpython.frame_at(1))
    )

"""Exceptions as stored data."""

import traceback
from typing import Any, get_type_hints

from msgspec import Raw, Struct

from durabbit.errors import ActivityFailed, Error
from durabbit.history.payloads import Codec
from durabbit.values import storable

MAX_MESSAGE_CHARACTERS = 8_000
MAX_TRACEBACK_CHARACTERS = 24_000
_UNTYPED: Codec[Any] = Codec(Any, "an exception's attribute")


class Answer(Struct, frozen=True):
    """An exception listed in an activity's `raises`, in enough detail to raise it again."""

    classes: list[str]
    """The names along its MRO, so that a caller that lacks a subclass raises the nearest base."""
    args: list[Raw]
    attributes: dict[str, Raw]


class Failure(Struct, frozen=True, omit_defaults=True):
    type: str
    message: str
    traceback: str = ""
    answer: Answer | None = None


def failure_of(error: BaseException, answer: Answer | None = None) -> Failure:
    summary = traceback.TracebackException.from_exception(error)
    text = "".join(summary.format()) if error.__traceback__ else ""
    return Failure(
        type(error).__name__,
        storable(str(summary), MAX_MESSAGE_CHARACTERS),
        storable(text, MAX_TRACEBACK_CHARACTERS),
        answer,
    )


def answer_of(error: BaseException) -> Answer:
    """Attributes that cannot be stored, such as a lock, are left out; such `args` become their repr."""
    args = [_stored(arg) or _UNTYPED.encode(storable(repr(arg), 1000)) for arg in error.args]
    attributes = {name: raw for name, value in vars(error).items() if (raw := _stored(value))}
    return Answer([cls.__name__ for cls in type(error).__mro__], args, attributes)


def rebuild(answer: Answer, raises: tuple[type[Exception], ...]) -> Exception | None:
    """The exception again, made without its constructor, whose arguments are not known."""
    known = {cls.__name__: cls for cls in subclasses(*raises)}
    cls = next((known[name] for name in answer.classes if name in known), None)
    if cls is None:
        return None
    args = tuple(_UNTYPED.decode(arg) for arg in answer.args)
    error: Exception = cls.__new__(cls, *args)
    error.args = args
    hints = _attribute_types(cls)
    for name, raw in answer.attributes.items():
        try:
            vars(error)[name] = Codec(hints.get(name, Any), name).decode(raw)
        except Error:
            vars(error)[name] = _UNTYPED.decode(raw)
    return error


def error_of(
    failure: Failure, activity: str, attempts: int, raises: tuple[type[Exception], ...]
) -> Exception:
    """What the caller of an activity that has given up gets."""
    if failure.answer and (answer := rebuild(failure.answer, raises)) is not None:
        return answer
    error = ActivityFailed(activity, attempts, failure.type, failure.message, failure.traceback)
    error._answer = failure.answer
    return error


def subclasses(*roots: type[Any]) -> list[type[Any]]:
    found = list(roots)
    for cls in found:
        found.extend(cls.__subclasses__())
    return found


def _attribute_types(cls: type[Exception]) -> dict[str, Any]:
    try:
        return get_type_hints(cls.__init__) | get_type_hints(cls)
    except NameError:  # An annotation that exists only for type checkers.
        return {}


def _stored(value: object) -> Raw | None:
    try:
        return _UNTYPED.encode(value)
    except Error:
        return None

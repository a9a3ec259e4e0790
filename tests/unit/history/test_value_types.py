"""A type as data never refuses what its annotation takes, and refuses the plain faults."""

import enum
import itertools
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict
from uuid import UUID

import attrs
import msgspec
import pydantic
import pytest

from durabbit.errors import InvalidPayload
from durabbit.history.payloads import UNLIMITED, Codec
from durabbit.history.payloads.value_types import ValueType, value_type


class Size(enum.Enum):
    S = "s"
    M = "m"


class Forgiving(enum.Enum):
    OTHER = "other"

    @classmethod
    def _missing_(cls, value):
        return cls.OTHER


class Right(enum.Flag):
    READ = 1
    WRITE = 2


@dataclass
class Tree:
    a: int
    below: "list[Tree]" = field(default_factory=list)
    password: str = "hunter2"
    depth: int = field(init=False)


class Renamed(msgspec.Struct, rename={"first": "a"}, tag=True):
    first: int


class Entry(TypedDict):
    a: int
    b: NotRequired[Size]


class Pair(NamedTuple):
    a: int


class Model(pydantic.BaseModel):
    a: int


class Aliased(pydantic.BaseModel, populate_by_name=True):
    a: int = pydantic.Field(validation_alias="A", serialization_alias="out")


class Reshaped(pydantic.BaseModel):
    b: int

    @pydantic.model_validator(mode="before")
    @classmethod
    def take_a_number(cls, given):
        return {"b": given} if isinstance(given, int) else given


@attrs.define
class Converting:
    a: int = attrs.field(converter=int)


DESCRIBED = [
    (None, "null"),
    (Any, "Any"),
    (int | None, "int | null"),
    (int | str, "int | str"),
    (Annotated[int, msgspec.Meta(gt=0)], "int"),
    (Literal["b", "a", 1, None], '"a" | "b" | 1 | null'),
    (Size, '"s" | "m"'),
    (Forgiving, '"other"'),
    (Right, "Right"),
    (Tree, '{"a": int, "below"?: [Tree], "password"?: str}'),
    (Renamed, '{"a": int}'),
    (Entry, '{"a": int, "b"?: "s" | "m"}'),
    (Pair, "Pair"),
    (Model, '{"a": int}'),
    (Model | Reshaped, '{"a": int} | {"b": int}'),
    (Aliased, '{"A": int}'),
    (Reshaped, '{"b": int}'),
    (pydantic.RootModel[list[int]], "[int]"),
    (Converting, '{"a": int}'),
    (set[int], "[int]"),
    (tuple[int, str], "tuple[int, str]"),
    *(
        (each, each.__name__)
        for each in (bool, float, str, Decimal, UUID, date, datetime, timedelta, bytes, Path)
    ),
]
SCALARS = [None, True, 1, 3, 1.0, 1.5, "1", "s", "a", "2026-03-01", "2026-03-01T10:00:00Z", "PT5S", "0" * 32]
VALUES = [*SCALARS, [], {}, [1, "a"], *itertools.chain(*(([each], {"a": each}) for each in SCALARS))]


def described(annotation):
    stored = msgspec.json.encode(value_type(Codec(annotation, "it").shape(UNLIMITED)))
    assert b"hunter2" not in stored
    return msgspec.json.decode(stored, type=ValueType)


@pytest.mark.parametrize(("annotation", "text"), DESCRIBED, ids=[text for _, text in DESCRIBED])
def test_it_describes_the_json_and_refuses_only_what_the_code_does(annotation, text):
    type = described(annotation)
    assert str(type) == text
    for value in filter(type.misfit, VALUES):
        with pytest.raises(InvalidPayload):
            Codec(annotation, "it").decode(msgspec.Raw(msgspec.json.encode(value)), UNLIMITED)


@pytest.mark.parametrize(
    ("annotation", "value", "problem"),
    [
        (None, 1, "Expected `null`"),
        (date, "tomorrow", "Expected `date`"),
        (Model, {}, "Object missing required field `a`"),
        (Entry, {"a": 1, "B": "s"}, "Object contains unknown field 'B'. Did you mean 'b'?"),
        (list[Entry], [{"a": 1}, {"a": 1, "b": "xl"}], 'Expected `"s" | "m"` - at `$[1].b`'),
    ],
)
def test_it_says_where_a_plain_fault_is(annotation, value, problem):
    assert described(annotation).misfit(value) == problem


class Open(pydantic.BaseModel, extra="allow"):
    a: int = 0


class Computing(pydantic.BaseModel):
    a: int = 0

    @pydantic.computed_field
    def twice(self) -> int:
        return 2 * self.a


class Tagged(msgspec.Struct, tag=True):
    a: int = 0


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Entry, {"a": 1, "b": "s", "beside_all_fields": 1}),
        (Entry, {"a": 1, "empty": None}),
        (Tree, {"a": 1, "depth": 1}),
        (Open, {"b": 1}),
        (Computing, {"twice": 0}),
        (Tagged, {"type": "Tagged"}),
    ],
)
def test_a_key_is_not_mistyped_if_it_has_a_meaning_or_no_field_goes_without(annotation, value):
    assert described(annotation).misfit(value) is None


def test_the_published_form_stays_as_it_is():
    assert msgspec.to_builtins(described(Entry | None)) == {
        "kind": "record",
        "name": "Entry",
        "nullable": True,
        "members": (
            {"key": "a", "type": {"kind": "int", "name": "int"}, "required": True},
            {"key": "b", "type": {"kind": "choice", "name": "Size", "choices": {'"s"': "s", '"m"': "m"}}},
        ),
    }

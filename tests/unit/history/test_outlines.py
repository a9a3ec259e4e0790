"""Which changes of a signature its outlines show."""

import enum
from dataclasses import make_dataclass
from typing import Literal

import pytest
from pydantic import BaseModel, create_model
from typing_extensions import TypedDict

from durabbit.history.payloads.coding import UNLIMITED
from durabbit.history.payloads.signature import Signature


class Tree(BaseModel):
    children: list["Tree"]


def outlines(annotation):
    def echo(value: annotation) -> annotation: ...

    return Signature(echo, "echo").outlines(UNLIMITED)


def model(name="Order", **fields):
    return create_model(name, **fields)


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        (Tree, Tree, [False, False]),
        (model(n=int), model("Renamed", n=int), [False, False]),
        (model(n=int), make_dataclass("Order", [("n", int)]), [False, False]),
        (model(n=int), model(n=int, gift=(str, "")), [False, True]),
        (model(n=int), model(n=int, gift=str), [True, True]),
        (list[model(n=int)], list[model(number=int)], [True, True]),
        (model(n=int), model(n=str), [True, True]),
        (TypedDict("Order", {"n": int}), TypedDict("Order", {"number": int}), [True, True]),
        (int, int | None, [True, True]),
        (Literal["a"], Literal["a", "b"], [False, True]),
        (enum.Enum("Size", "S"), enum.Enum("Size", "S M"), [False, True]),
    ],
)
def test_the_outlines_of_arguments_and_of_a_result_follow_their_fields(old, new, changed):
    assert [before != after for before, after in zip(outlines(old), outlines(new), strict=True)] == changed

"""Whether a call that one version of some code has stored decodes whole under another."""

from dataclasses import field, make_dataclass
from datetime import datetime
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple, TypedDict

import attrs
import msgspec
import pytest
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, RootModel, create_model
from pydantic.alias_generators import to_camel

from durabbit.history.payloads import UNLIMITED, Coding, Loss, Signature

SECRET = "s3cret"


def signature(annotation):
    def pay(order): ...

    pay.__annotations__ = {"order": annotation}
    return Signature(pay, "activity 'pay'")


def loss(written_as, value, read_as, coding=UNLIMITED):
    return signature(read_as).first_loss(*signature(written_as).encode([value], {}, coding), coding)


def dataclass(fields, **options):
    return make_dataclass(
        "Order", [(name, str, field(default="")) for name in fields], frozen=True, **options
    )


def struct(fields, **options):
    return msgspec.defstruct("Order", [(name, str, "") for name in fields], frozen=True, **options)


def model(fields, **options):
    declared = dict.fromkeys(fields, (str, ""))
    return create_model("Order", __config__=ConfigDict(frozen=True, **options), **declared)


KINDS = {
    "dataclass": dataclass,
    "dataclass with code": lambda fields: dataclass(fields, namespace={"__post_init__": lambda self: None}),
    "struct": struct,
    "tagged struct": lambda fields: struct(fields, tag=True, rename="camel"),
    "struct as array": lambda fields: struct(fields, tag=True, array_like=True),
    "model": model,
    "model with aliases": lambda fields: model(fields, alias_generator=to_camel, populate_by_name=True),
    "attrs": lambda fields: attrs.make_class(
        "Order", {name: attrs.field(default="", type=str) for name in fields}, frozen=True
    ),
    "typed dict": lambda fields: TypedDict("Order", dict.fromkeys(fields, str), total=False),
}


def in_dataclass(cls):
    outer = make_dataclass("Outer", [("inner", cls)])
    return outer, outer


def in_model(cls):
    outer = create_model("Outer", inner=(list[cls], ...))
    return outer, lambda value: outer(inner=[value])


PLACES = {
    "alone": lambda cls: (cls, lambda value: value),
    "list": lambda cls: (list[cls | None], lambda value: [None, value]),
    "dict": lambda cls: (dict[str, cls], lambda value: {SECRET: value}),
    "dict by number": lambda cls: (dict[int, tuple[int, cls]], lambda value: {7: (1, value)}),
    "union": lambda cls: (int | cls | None, lambda value: value),
    "set": lambda cls: (frozenset[cls], lambda value: frozenset([value])),
    "key": lambda cls: (dict[cls, int], lambda value: {value: 1}),
    "dataclass": in_dataclass,
    "model": in_model,
    "root model": lambda cls: (RootModel[list[cls]], lambda value: RootModel[list[cls]]([value])),
}
CASES = [
    (kind, place)
    for kind in KINDS
    for place in PLACES
    if not (kind == "typed dict" and place in ("set", "key"))
    and ("model" not in place or kind.startswith(("model", "dataclass")))
]


@pytest.mark.parametrize(("kind", "place"), CASES)
def test_a_new_field_is_lost_on_old_code_and_an_old_value_is_whole_on_new_code(kind, place):
    old, new = KINDS[kind](["order_id"]), KINDS[kind](["order_id", "coupon"])
    (old_type, as_old), (new_type, as_new) = PLACES[place](old), PLACES[place](new)
    value = as_new(new(order_id=SECRET, coupon=SECRET))

    found = loss(new_type, value, old_type)

    assert not found.is_refusal
    assert found.text.endswith(".2`" if kind == "struct as array" else ".coupon`")
    assert SECRET not in found.text
    assert loss(new_type, value, new_type) is None
    assert loss(old_type, as_old(old(order_id=SECRET)), new_type) is None


def test_an_argument_that_old_code_lacks_is_a_refusal():
    def old(order: str): ...
    def new(order: str, currency: str = "EUR"): ...

    for args, kwargs in (["a", SECRET], {}), (["a"], {"currency": SECRET}):
        found = Signature(old, "pay").first_loss(
            *Signature(new, "pay").encode(args, kwargs, UNLIMITED), UNLIMITED
        )
        assert found.is_refusal
        assert SECRET not in found.text
    assert Signature(new, "pay").first_loss([msgspec.Raw(b'"a"')], {}, UNLIMITED) is None


def test_a_refusal_quotes_no_value():
    assert loss(str, SECRET, Enum("Plan", {"FREE": "free"})) == Loss(
        "argument 'order' of activity 'pay' does not fit its annotation", is_refusal=True
    )
    required = make_dataclass("Order", [("total", int)])
    assert "missing required field `total`" in loss(dict[str, str], {"id": SECRET}, required).text


def test_a_value_that_is_only_written_differently_is_whole():
    class Point(NamedTuple):
        x: int

    class Renamed(BaseModel):
        total: int = Field(0, validation_alias=AliasChoices("total", "amount"))

    class Open(BaseModel, extra="allow"): ...

    assert loss(int, 3, float) is None
    assert loss(str, "1.50", Decimal) is None
    assert loss(str, "2026-01-01T00:00:00+00:00", datetime) is None
    assert loss(list[int], [1, 1], set[int]) is None
    assert loss(Point, Point(1), list[int]) is None
    assert loss(dict[str, int], {"amount": 1}, Renamed) is None
    assert loss(dict[str, int], {"amount": 1}, Open) is None
    order = dataclass(["id"])
    for other in Any, dict[str, Any], model(["id"]), struct(["id", "note"]):
        assert loss(order, order("a"), other) is None


def test_a_field_that_old_code_reads_under_another_name_is_lost():
    class Old(BaseModel):
        total: int = Field(0, validation_alias="amount")

    assert loss(dict[str, int], {"total": 1}, Old).text.endswith("would lose `$.total`")


def test_what_an_old_converter_drops_is_lost():
    class Money:
        def __init__(self, cents):
            self.cents = cents

    coding = Coding()
    coding.converters.add(Money, vars, lambda plain: Money(plain["cents"]))
    assert loss(dict[str, Any], {"cents": 1}, Money, coding) is None
    assert not loss(dict[str, Any], {"cents": 1, "currency": "EUR"}, Money, coding).is_refusal

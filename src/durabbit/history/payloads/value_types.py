"""Annotations as data, for a process that lacks the code: what JSON to ask a person for, and what cannot fit.

They hold no default, since one may be a secret.
"""

import dataclasses
import enum
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from types import NoneType
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Struct, structs

from durabbit.errors import suggest
from durabbit.history.payloads.shapes.containers import Entries, Items, TypedEntries
from durabbit.history.payloads.shapes.models import Model, RootModel
from durabbit.history.payloads.shapes.records import Field, Record
from durabbit.history.payloads.shapes.scalars import EnumMember, FilePath, Float, OneOf, Scalar, Text
from durabbit.history.payloads.shapes.secret import Secret
from durabbit.history.payloads.shapes.shape import Shape
from durabbit.history.payloads.shapes.unions import Constrained, Union

MAX_FIELDS = 100
"""Of one value, at any depth. A class beyond them is described by its name alone."""
_MAX_CHOICES = 300
_SHOWN_CHARACTERS = 100
_SCALARS: dict[str, Any] = {
    each.__name__: each for each in (bool, int, float, str, Decimal, UUID, date, time, datetime, timedelta)
}


class Member(Struct, frozen=True, omit_defaults=True):
    """A field of a class, under the key that its JSON must have."""

    key: str
    type: "ValueType"
    required: bool = False


class ValueType(Struct, frozen=True, omit_defaults=True):
    """The plain JSON of one annotation."""

    kind: str = "json"
    """A scalar class's name, or "null", "secret", "choice", "record", "array", "object" or "json"."""
    name: str = "Any"
    nullable: bool = False
    choices: dict[str, str] = {}
    """What people read for each, by its JSON."""
    members: tuple[Member, ...] = ()
    item: "ValueType | None" = None
    """Of an array whose items are alike."""
    lax: bool = False
    """Whether code may turn other JSON into it, so that only that code can refuse any."""
    has_other_keys: bool = False
    """Whether a key that is no member's may have a meaning, so that only the code can call it mistyped."""

    def __str__(self) -> str:
        """As in `[{"sku": str, "size"?: "S" | "M"}]`."""
        if self.members:
            keys = (f'"{each.key}"{"" if each.required else "?"}: {each.type}' for each in self.members)
            text = f"{{{', '.join(keys)}}}"
        else:
            text = f"[{self.item}]" if self.item else " | ".join(self.choices) or self.name
        return f"{text} | null" if self.nullable and text not in ("Any", "null") else text

    def misfit(self, plain: Any, path: str = "$") -> str | None:
        """Why the annotation is sure to refuse this JSON, or a mistyped key. The code may find more."""
        if self.lax or self.kind == "json" or (plain is None and self.nullable):
            return None
        if not self._has_kind(plain):
            return f"Expected `{self}`" + ("" if path == "$" else f" - at `{path}`")
        if self.members and not self.has_other_keys:
            keys = {each.key for each in self.members}
            dropped = [key for key, item in plain.items() if key not in keys and item is not None]
            if dropped and (unfilled := keys - plain.keys()):
                return mistyped(dropped[0], unfilled)
        parts = [(self.item, each, f"{path}[{n}]") for n, each in enumerate(plain)] if self.item else []
        for member in self.members:
            if member.key in plain:
                parts.append((member.type, plain[member.key], f"{path}.{member.key}"))
            elif member.required:
                return f"Object missing required field `{member.key}`"
        return next(filter(None, (type.misfit(part, place) for type, part, place in parts)), None)

    def _has_kind(self, plain: Any) -> bool:
        if self.kind == "choice":
            return plain in map(msgspec.json.decode, self.choices)
        if self.kind == "int" and isinstance(plain, float):
            return plain.is_integer()
        containers = {"null": NoneType, "array": list, "record": dict, "object": dict}
        try:
            msgspec.convert(plain, (_SCALARS | containers).get(self.kind, Any))
        except msgspec.ValidationError:
            return False
        return True


ANY = ValueType(nullable=True)


def mistyped(key: str, unfilled: Iterable[str]) -> str:
    """The fault of a key whose value a class would drop, while these of its fields get none."""
    return f"Object contains unknown field {key[:_SHOWN_CHARACTERS]!r}. {suggest(key, unfilled)}"


def value_type(shape: Shape) -> ValueType:
    """The type of a shape's values."""
    return _Describer(any(map(_is_pydantic, shape.reach()))).of(shape)


class _Describer:
    """Describes one annotation. With `coerces`, pydantic may read any part of it, and takes "1" for 1."""

    def __init__(self, coerces: bool) -> None:
        self._coerces = coerces
        self._around: list[Shape] = []
        self._fields_left = MAX_FIELDS

    def of(self, shape: Shape) -> ValueType:
        plain = ValueType(name=shape.name, lax=self._coerces)
        if shape in self._around:
            return plain
        self._around.append(shape)
        try:
            return structs.replace(plain, **self._parts_of(shape))
        finally:
            self._around.pop()

    def _parts_of(self, shape: Shape) -> dict[str, Any]:
        if shape in (shape.shapes.untyped, shape.shapes.by_class):
            return structs.asdict(ANY)
        if shape.cls is NoneType:
            return {"kind": "null", "nullable": True}
        match shape:
            case Union():
                return self._of_union(shape)
            case Constrained() | RootModel():
                return structs.asdict(self.of(*shape.parts)) | ({"lax": True} if _is_pydantic(shape) else {})
            case EnumMember() | OneOf() if choices := _choices(shape):
                converts = isinstance(shape, EnumMember) and _takes_other_values(shape.cls)
                return {"kind": "choice", "choices": choices, "lax": self._coerces or converts}
            case FilePath():
                return {"kind": "str"}
            case Scalar() | Float() | Text() if shape.name in _SCALARS:
                return {"kind": shape.name}
            case Secret() if shape.name in ("SecretStr", "SecretBytes"):
                return {"kind": "secret"}
            case Record() | TypedEntries() if shape.json_types == {dict}:
                return self._of_class(shape)
            case Items():
                is_uniform = shape.cls is not tuple
                return {"kind": "array", "item": self.of(*shape.parts) if is_uniform else None}
            case Entries():
                return {"kind": "object"}
        return {"nullable": NoneType in shape.json_types}

    def _of_union(self, shape: Union) -> dict[str, Any]:
        members = [self.of(each) for each in shape.members if each.cls is not NoneType]
        nullable = len(members) < len(shape.members) or any(each.nullable for each in members)
        if len(members) == 1:
            return structs.asdict(members[0]) | {"nullable": nullable}
        if all(each.kind == "choice" for each in members):
            choices = {text: label for each in members for text, label in each.choices.items()}
            lax = any(each.lax for each in members)
            return {"kind": "choice", "choices": choices, "nullable": nullable, "lax": lax}
        return {"name": " | ".join(map(str, members)), "nullable": nullable}

    def _of_class(self, shape: Record | TypedEntries) -> dict[str, Any]:
        if isinstance(shape, TypedEntries):
            fields = [(key, each, key in shape.required) for key, each in shape.declared.items()]
            lax = has_other_keys = False
        else:
            given = [(_key_of(shape, each), each) for each in shape.fields if _is_given(shape, each)]
            fields = [(key, each.shape, each.default is None) for key, each in given]
            # Pydantic may take a field by its name beside its alias, and attrs converts before it checks.
            is_aliased = isinstance(shape, Model) and any(key != each.name for key, each in given)
            lax = is_aliased or (shape.has_code and (self._coerces or hasattr(shape.cls, "__attrs_attrs__")))
            has_other_keys = shape.has_other_keys or len(given) < len(shape.fields)
        if len(fields) > self._fields_left or not all(key for key, _, _ in fields):
            return {}
        self._fields_left -= len(fields)
        members = tuple(Member(key, self.of(each), required) for key, each, required in fields)
        return {"kind": "record", "members": members, "lax": lax, "has_other_keys": has_other_keys}


def _is_pydantic(shape: Shape) -> bool:
    return isinstance(shape, Record) and hasattr(shape.cls, "__pydantic_validator__")


def _takes_other_values(cls: Any) -> bool:
    return bool(cls._missing_.__func__ is not vars(enum.Enum)["_missing_"].__func__)


def _choices(shape: EnumMember | OneOf) -> dict[str, str]:
    """None for flags, which combine, nor for values that are more than a word or a number."""
    if issubclass(shape.cls, enum.Flag):
        return {}
    values: list[Any] = sorted(shape.values, key=str) if isinstance(shape, OneOf) else [*shape.cls]
    pairs = [(each.value, each.name) if isinstance(each, enum.Enum) else (each, each) for each in values]
    if len(pairs) > _MAX_CHOICES or not all(type(value) in (str, int, bool) for value, _ in pairs):
        return {}
    return {
        msgspec.json.encode(value).decode(): value if isinstance(value, str) else str(name)
        for value, name in pairs
    }


def _is_given(shape: Record, field: Field) -> bool:
    """Whether a constructor takes the field, and does not compute it."""
    declared = dataclasses.fields(shape.cls) if dataclasses.is_dataclass(shape.cls) else ()
    return all(
        each.init for each in getattr(shape.cls, "__attrs_attrs__", declared) if each.name == field.name
    )


def _key_of(shape: Record, field: Field) -> str:
    """A model is read by other keys than it is written with. Empty if it reads a path."""
    if not isinstance(shape, Model):
        return field.key
    alias = shape.cls.model_fields[field.name].validation_alias or field.name
    return next((each for each in getattr(alias, "choices", [alias]) if isinstance(each, str)), "")

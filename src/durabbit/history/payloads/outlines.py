"""Digests of annotations, by which two builds can tell that an activity's types differ between them."""

import hashlib
from collections.abc import Iterable, Iterator

from durabbit.history.payloads.shapes.containers import TypedEntries
from durabbit.history.payloads.shapes.records import Record
from durabbit.history.payloads.shapes.scalars import EnumMember, OneOf
from durabbit.history.payloads.shapes.shape import Shape


def outline(named: Iterable[tuple[str, Shape]], *, only_required: bool) -> str:
    """A digest of these shapes' fields and JSON types. The names of classes and the order do not count."""
    lines = set()
    for name, root in named:
        lines.add(f"{name} {_types(root)}")
        for shape in root.reach():
            lines.update(f"{name} {line}" for line in _lines(shape, only_required))
    return hashlib.blake2b("\n".join(sorted(lines)).encode(errors="replace"), digest_size=4).hexdigest()


def _lines(shape: Shape, only_required: bool) -> Iterator[str]:
    if isinstance(shape, Record):
        fields = (each for each in shape.fields if each.default is None or not only_required)
        yield from (f".{each.key} {_types(each.shape)}" for each in fields)
    elif isinstance(shape, TypedEntries):
        keys = shape.required if only_required else shape.keys
        yield from (f".{key} {_types(shape.declared[key])}" for key in keys)
    elif only_required:
        return
    elif isinstance(shape, EnumMember):
        yield from (f"= {name}" for name in shape.cls.__members__)
    elif isinstance(shape, OneOf):
        yield from (f"= {value!r}" for value in shape.values)
    else:
        yield _types(shape)


def _types(shape: Shape) -> str:
    return "|".join(sorted(each.__name__ for each in shape.json_types))

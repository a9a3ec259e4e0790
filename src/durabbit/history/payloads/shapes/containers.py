"""The shapes of the standard library's collections."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import repeat
from types import MappingProxyType
from typing import Any

import msgspec

from durabbit.history.payloads.notes import (
    SCALARS,
    Form,
    Note,
    attached,
    gathered,
    marked,
    packed,
    plain_of,
    to_json,
    unordered,
)
from durabbit.history.payloads.shapes.shape import (
    Misfit,
    Misfits,
    NoForm,
    Problem,
    Reader,
    Shape,
    Shapes,
    Writer,
    class_in,
    class_mark,
    enter,
    leave,
    no_form,
)

SEQUENCES: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, frozenset, deque)}
MAPPINGS: dict[str, Any] = {
    cls.__name__: cls for cls in (dict, OrderedDict, defaultdict, Counter, MappingProxyType)
}
_FACTORIES: dict[str, Any] = {
    cls.__name__: cls for cls in (bool, int, float, str, Decimal, list, set, dict, tuple, deque, Counter)
}
_ARRAY, _OBJECT = frozenset({list}), frozenset({dict})


def dump_each(shapes: Iterable[Shape], values: Iterable[object], writer: Writer) -> list[Form]:
    """The form of each value by its shape. A problem is told the place where it arose."""
    forms: list[Form] = []
    try:
        for shape, value in zip(shapes, values, strict=False):
            forms.append(value if type(value) in shape.unchanged else shape.dump(value, writer))
    except Problem as problem:
        problem.within(len(forms))
        raise
    return forms


def load_each(shapes: Iterable[Shape], forms: Iterable[Form], reader: Reader) -> list[Any]:
    """The value of each form by its shape. A problem is told the place where it arose."""
    values: list[Any] = []
    try:
        for shape, form in zip(shapes, forms, strict=False):
            values.append(form if type(form) in shape.unchanged else shape.load(form, reader))
    except Problem as problem:
        problem.within(len(values))
        raise
    return values


def _check_hashable(forms: list[Form]) -> None:
    if not SCALARS.issuperset(map(type, map(plain_of, forms))):
        raise Problem(
            "its items would arrive as lists or dicts, which a set cannot hold",
            "Annotate the set with the type of its items.",
        )


class Items(Shape):
    """A list, a tuple, a set or a deque. With `fixed`, a tuple that has a shape for each place."""

    json_types = _ARRAY

    def __init__(self, shapes: Shapes, cls: Any, items: Sequence[Shape], *, fixed: bool = False) -> None:
        super().__init__(shapes)
        self.cls, self._items, self._fixed = cls, items, fixed
        self._usual = next(each for each in SEQUENCES.values() if issubclass(each, cls))
        self.name = f"{cls.__name__}[{', '.join(item.name for item in items)}]"
        self.known_to_msgspec = cls not in (deque, Iterable)

    @property
    def parts(self) -> Iterable[Shape]:
        return self._items

    def holds(self, value: object) -> bool:
        return isinstance(value, self.cls) and not isinstance(value, str | bytes | Mapping)

    def _shapes_for(self, items: Collection[object]) -> Iterable[Shape]:
        if not self._fixed:
            return repeat(self._items[0])
        if len(items) != len(self._items):
            raise Misfit(f"Expected `array` of length {len(self._items)}, got {len(items)}")
        return self._items

    def dump(self, value: Any, writer: Writer) -> Form:
        kind, marks = type(value), None
        if kind is not self._usual:
            standard = kind in SEQUENCES.values()
            if not self.holds(value):
                if not standard or writer.misfits is not Misfits.CONVERT:
                    return self.dump_misfit(value, writer)
            elif standard:
                marks = {"as": kind.__name__}
            elif hasattr(kind, "_fields") or self.shapes.converts(kind):
                return marked(self.shapes.of_class(kind).dump(value, writer), class_mark(object, kind))
            else:
                raise no_form(kind, self._usual)
        enter(writer)
        if not self._fixed and self._items[0].unchanged.issuperset(map(type, value)):
            forms = list(value)
        else:
            forms = dump_each(self._shapes_for(value), value, writer)
        if self._usual in (set, frozenset) and self._items[0] is self.shapes.untyped:
            _check_hashable(forms)
        form = unordered(forms) if kind is set or kind is frozenset else gathered(forms)
        if kind is deque and value.maxlen is not None:
            form = marked(form, {"maxlen": value.maxlen})
        mutable = kind is not tuple and kind is not frozenset
        return leave(value, marked(form, marks) if marks else form, writer, mutable=mutable)

    def build(self, plain: Any, marks: Note, reader: Reader) -> Any:
        if "class" in marks and issubclass(cls := class_in(marks, object), self.cls):
            return self.shapes.of_class(cls).build(plain, marks, reader)
        if type(plain) is not list:
            raise self.expected(plain)
        values = load_each(self._shapes_for(plain), plain, reader)
        kind = self._usual
        if "as" in marks and issubclass(SEQUENCES.get(marks["as"], object), self.cls):
            kind = SEQUENCES[marks["as"]]
        if kind is list:
            return values
        try:
            return deque(values, marks.get("maxlen")) if kind is deque else kind(values)
        except TypeError as error:
            raise Misfit(str(error)) from None


class Entries(Shape):
    """A dict, or another of the standard mappings."""

    json_types = _OBJECT

    def __init__(self, shapes: Shapes, cls: Any, key: Shape, item: Shape) -> None:
        super().__init__(shapes)
        self.cls, self._key, self._item = cls, key, item
        self._usual = next(each for each in MAPPINGS.values() if issubclass(each, cls))
        self.name = f"{cls.__name__}[{key.name}, {item.name}]"
        self.known_to_msgspec = self._usual is dict

    @property
    def parts(self) -> Iterable[Shape]:
        return self._key, self._item

    def dump(self, value: Any, writer: Writer) -> Form:
        kind = type(value)
        marks: Note = {}
        if kind is not self._usual:
            if not isinstance(value, self.cls):
                if kind is not dict or writer.misfits is not Misfits.CONVERT:
                    return self.dump_misfit(value, writer)
            elif kind in MAPPINGS.values():
                marks["as"] = kind.__name__
            elif self.shapes.converts(kind):
                return marked(self.shapes.of_class(kind).dump(value, writer), class_mark(object, kind))
            else:
                raise no_form(kind, dict)
        if kind is defaultdict and value.default_factory is not None:
            if value.default_factory not in _FACTORIES.values():
                raise NoForm("the factory of this defaultdict cannot be stored", "Pass dict(value).")
            marks["factory"] = value.default_factory.__name__
        enter(writer)
        forms, item, text_keys = {}, self._item, str in self._key.unchanged
        for key, each in value.items():
            try:
                text = key if text_keys and type(key) is str else self._dump_key(key, marks, writer)
                forms[text] = each if type(each) in item.unchanged else item.dump(each, writer)
            except Problem as problem:
                problem.within(key)
                raise
        if len(forms) != len(value):
            raise Problem("two of its keys are the same text in JSON", "Give the keys one type.")
        form = gathered(forms)
        return leave(value, marked(form, marks) if marks else form, writer)

    def _dump_key(self, key: object, marks: Note, writer: Writer) -> str:
        form = self._key.dump(key, writer)
        if type(form) is str:
            return form
        text = key_text(plain_of(form))
        if type(form) not in (int, float) or str in self._key.json_types:
            marks.setdefault("keys", {})[text] = packed(form)
        return text

    def build(self, plain: Any, marks: Note, reader: Reader) -> Any:
        if "class" in marks and issubclass(cls := class_in(marks, object), self.cls):
            return self.shapes.of_class(cls).build(plain, marks, reader)
        if type(plain) is not dict:
            raise self.expected(plain)
        values, item, noted = {}, self._item, marks.get("keys", ())
        text_keys = str in self._key.unchanged and not noted
        for text, form in plain.items():
            try:
                key = text if text_keys else self._load_key(text, noted, reader)
                values[key] = form if type(form) in item.unchanged else item.load(form, reader)
            except Problem as problem:
                problem.within(text)
                raise
        kind = self._usual
        if "as" in marks and issubclass(MAPPINGS.get(marks["as"], object), self.cls):
            kind = MAPPINGS[marks["as"]]
        if kind is defaultdict:
            return defaultdict(_FACTORIES.get(marks.get("factory", "")), values)
        return values if kind is dict else kind(values)

    def _load_key(self, text: Any, noted: Any, reader: Reader) -> object:
        if text in noted:
            return self._key.load(attached(*noted[text]), reader)
        if type(text) is not str or str in self._key.json_types:
            return self._key.load(text, reader)
        try:
            return self._key.load(msgspec.json.decode(text), reader)
        except msgspec.DecodeError:
            raise self._key.expected(text) from None


def key_text(plain: object) -> str:
    """A key's plain JSON as the text that a JSON object needs."""
    return plain if type(plain) is str else to_json(plain).decode()


class TypedEntries(Shape):
    """A `TypedDict`. A value may have more keys than it declares, as one of a subtype has."""

    cls, json_types = dict, _OBJECT

    def __init__(self, shapes: Shapes, name: str, required: frozenset[str]) -> None:
        super().__init__(shapes)
        self.name, self.required = name, required
        self.declared: dict[str, Shape] = {}
        """Filled in later, since they may hold this shape."""

    @property
    def parts(self) -> Iterable[Shape]:
        return self.declared.values()

    @property
    def keys(self) -> frozenset[str]:
        return frozenset(self.declared)

    def _check_keys(self, entries: dict[Any, Any]) -> None:
        if missing := self.required - entries.keys():
            raise Misfit(f"Object missing required field `{min(missing)}`")

    def dump(self, value: Any, writer: Writer) -> Form:
        if type(value) is not dict:
            if isinstance(value, dict):
                raise no_form(type(value), dict)
            return self.dump_misfit(value, writer)
        self._check_keys(value)
        enter(writer)
        forms = {}
        for key, each in value.items():
            try:
                if type(key) is not str:
                    raise Misfit(f"Expected `str` keys, got `{type(key).__name__}`")
                forms[key] = self.declared.get(key, self.shapes.by_class).dump(each, writer)
            except Problem as problem:
                problem.within(key)
                raise
        form = gathered(forms)
        if extra := sorted(value.keys() - self.declared.keys()):
            form = marked(form, {"extra": extra})
        return leave(value, form, writer)

    def build(self, plain: Any, marks: Note, reader: Reader) -> Any:
        if type(plain) is not dict:
            raise self.expected(plain)
        self._check_keys(plain)
        values, extra = {}, set(marks.get("extra", ()))
        for key, form in plain.items():
            try:
                if key in self.declared or key in extra:
                    values[key] = self.declared.get(key, self.shapes.by_class).load(form, reader)
            except Problem as problem:
                problem.within(key)
                raise
        return values


def is_sequence(cls: Any) -> bool:
    """Whether `Items` is the shape of this class."""
    return cls in SEQUENCES.values() or (
        cls.__module__ == "collections.abc" and (issubclass(list, cls) or issubclass(set, cls))
    )


def is_mapping(cls: Any) -> bool:
    """Whether `Entries` is the shape of this class."""
    return cls in MAPPINGS.values() or (cls.__module__ == "collections.abc" and issubclass(cls, Mapping))

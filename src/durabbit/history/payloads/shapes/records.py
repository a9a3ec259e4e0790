"""What the shapes of all classes with fields share: an instance is stored as its state, and not as a call."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MemberDescriptorType
from typing import Any

import msgspec
from msgspec import UNSET

from durabbit.history.payloads import libraries
from durabbit.history.payloads.notes import (
    Form,
    Note,
    attached,
    gathered,
    marked,
    packed,
    plain_of,
    to_json,
)
from durabbit.history.payloads.shapes.scalars import OneOf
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
)

ABSENT: Any = object()
"""In place of the value of a field that an instance lacks."""


@dataclass(slots=True)
class Field:
    """One field of a record."""

    name: str
    key: str
    """Its name in JSON."""
    shape: Shape
    default: Callable[[dict[str, Any]], object] | None = None
    """Makes its default, given the other fields."""


class Record(Shape):
    """A class with fields. `arguments` are the values of its type variables."""

    json_types = frozenset({dict})
    has_code = False
    """Whether making an instance from its JSON would run code, or give another instance."""
    misfits = Misfits.CONVERT
    mutable = True

    def __init__(self, shapes: Shapes, cls: Any, arguments: Mapping[Any, Any]) -> None:
        super().__init__(shapes)
        self.cls, self.name, self.arguments = cls, cls.__name__, arguments

    # What each kind of class supplies

    def read_fields(self) -> list[Field]:
        raise NotImplementedError

    def state_of(self, value: Any) -> Mapping[str, Any]:
        """Its fields, and perhaps its other attributes."""
        raise NotImplementedError

    def assemble(self, state: dict[str, Any], plain: Any, marks: Note, reader: Reader) -> Any:
        """An instance with these fields and attributes, made with none of the class's code."""
        raise NotImplementedError

    def validate(self, plain: Any, reader: Reader) -> Any:
        """An instance from outside JSON, made as the class would make it."""
        raise NotImplementedError

    def arrange(
        self, value: Any, forms: dict[str, Form], dump: Callable[[Any], Form], writer: Writer
    ) -> Form:
        """One form from those of its fields. `dump` is for what has no annotation."""
        return gathered(forms)

    def by_key(self, plain: Any) -> dict[str, Form]:
        """The reverse of `arrange`."""
        if type(plain) is not dict:
            raise self.expected(plain)
        return plain

    @property
    def has_other_keys(self) -> bool:
        """Whether a key that is no field's may have a meaning in its JSON."""
        return self.has_code

    def unread(self, plain: Any, marks: Note, value: Any) -> list[str]:
        """The keys of the plain JSON that have gone into nothing, when this value was made from it."""
        return [key for key in self.by_key(plain) if key not in self.keys]

    def plain_json(self, value: Any, form: Form) -> Any:
        """What `validate` would be given for this value."""
        return plain_of(form)

    # Read late, since a class may hold itself

    @cached_property
    def fields(self) -> list[Field]:
        return self.read_fields()

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(field.key for field in self.fields)

    @cached_property
    def names(self) -> frozenset[str]:
        """Of the attributes that the fields' forms hold."""
        return frozenset(field.name for field in self.fields)

    @cached_property
    def slots(self) -> dict[str, Any]:
        return {
            name: member
            for base in reversed(self.cls.__mro__)
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType) and not name.startswith("__")
        }

    @cached_property
    def tags(self) -> dict[Any, frozenset[object]]:
        """The fields that have one of a few values, which may tell it from the other members of a union."""
        return {
            field.key: field.shape.values
            for field in self.fields
            if isinstance(field.shape, OneOf) and issubclass(field.shape.cls, str | int)
        }

    def has_tags_of(self, plain: Any) -> bool:
        given = plain if type(plain) is dict else dict(enumerate(plain[:1]))
        tags = ((plain_of(given[key]), values) for key, values in self.tags.items() if key in given)
        return all(isinstance(tag, str | int | float) and tag in values for tag, values in tags)

    @property
    def parts(self) -> Iterable[Shape]:
        return [field.shape for field in self.fields]

    @property
    def expects_notes(self) -> bool:
        return self.has_code

    # The way out

    def dump(self, value: Any, writer: Writer) -> Form:
        kind = type(value)
        if kind is not self.cls:
            if not self.holds(value):
                return self.dump_misfit(value, writer)
            if self.cls in kind.__mro__:
                return marked(self.shapes.of_class(kind).dump(value, writer), class_mark(self.cls, kind))
        outer, met = writer.misfits, writer.met
        if outer is not Misfits.KEEP:
            writer.misfits = self.misfits
        try:
            if met is not None or not self.has_code:
                return self._dump(value, writer)
            # Its code may have put one object in two places. The first is marked only by a second pass.
            writer.met, writer.shared = {}, {}
            form = self._dump(value, writer)
            if writer.shared:
                writer.met, writer.groups = {}, writer.groups + 1
                form = self._dump(value, writer)
            return form
        finally:
            writer.misfits, writer.met = outer, met

    def _dump(self, value: Any, writer: Writer) -> Form:
        enter(writer)
        state, depth = self.state_of(value), writer.depth
        forms, absent = {}, []
        formless: dict[str, NoForm] = {}
        for field in self.fields:
            item, shape = state.get(field.name, ABSENT), field.shape
            if type(item) in shape.unchanged:
                forms[field.key] = item
            elif item is ABSENT or item is UNSET:
                absent.append((field, item))
            else:
                try:
                    forms[field.key] = shape.dump(item, writer)
                except Problem as problem:
                    problem.within(field.name)
                    writer.depth = depth
                    if isinstance(problem, Misfit) and field.default and field.default(dict(state)) is item:
                        # No class checks its defaults, such as that of `name: str = None`.
                        forms[field.key] = marked(self.shapes.by_class.dump(item, writer), {"kept": True})
                    elif isinstance(problem, NoForm) and self.has_code:
                        formless[field.name] = problem
                    else:
                        raise
        marks = self._absent_marks(absent) if absent else {}
        if not self.names.issuperset(state):
            marks |= self._hidden_marks(state, formless, writer)
        by_class = self.shapes.by_class
        form = self.arrange(value, forms, lambda item: by_class.dump(item, writer), writer)
        if formless:
            marks["remade"] = self._remade_mark(value, form, state, formless)
        if marks or self.has_code:
            form = marked(form, marks)
        return leave(value, form, writer, mutable=self.mutable)

    def _absent_marks(self, absent: list[tuple[Field, object]]) -> Note:
        marks: Note = {}
        for field, item in absent:
            if item is ABSENT:
                marks.setdefault("absent", []).append(field.key)
            elif field.default is None or field.default({}) is not UNSET:
                marks.setdefault("UNSET", []).append(field.key)
        return marks

    def _hidden_marks(self, state: Mapping[str, Any], formless: dict[str, NoForm], writer: Writer) -> Note:
        """The attributes that are no fields."""
        marks: Note = {}
        depth, by_pydantic = writer.depth, writer.by_pydantic
        for name in state:
            if name in self.names or name == "__orig_class__":
                continue
            cached = isinstance(getattr(self.cls, name, None), cached_property)
            try:
                writer.by_pydantic = False
                form = packed(self.shapes.by_class.dump(state[name], writer))
                marks.setdefault("cached" if cached else "hidden", {})[name] = form
            except (Problem, RecursionError) as problem:
                if isinstance(problem, Problem):
                    problem.within(name)
                if not cached:  # A cache fills itself again.
                    if not isinstance(problem, NoForm):
                        raise
                    formless[name] = problem
            finally:
                writer.depth, writer.by_pydantic = depth, by_pydantic
        return marks

    def _remade_mark(
        self, value: Any, form: Form, state: Mapping[str, Any], formless: dict[str, NoForm]
    ) -> Note:
        """What has no form may still arrive, if the class's own code makes the same of the JSON again."""
        first = next(iter(formless.values()))
        try:
            source = to_json(self.plain_json(value, form))
            again = self.state_of(self.validate(msgspec.json.decode(source), Reader(validates=True)))
        except Exception:
            raise first from None
        for name, problem in formless.items():
            if not alike(state[name], again.get(name, ABSENT)):
                raise problem
        return {"names": list(formless), "from": source.decode()}

    def dump_untyped(self, value: Any, writer: Writer) -> Any:
        """Its plain JSON, whatever its annotations say."""
        untyped, state, forms = self.shapes.untyped, self.state_of(value), {}
        for field in self.fields:
            try:
                if (item := state.get(field.name, ABSENT)) is not ABSENT and item is not UNSET:
                    forms[field.key] = untyped.dump(item, writer)
            except Problem as problem:
                problem.within(field.name)
                raise
        return self.arrange(value, forms, lambda item: untyped.dump(item, writer), writer)

    # The way in

    def build(self, plain: Any, marks: Note, reader: Reader) -> Any:
        if reader.validates:
            try:
                return self.validate(plain, reader)
            except (ValueError, TypeError) as error:
                raise Misfit(libraries.problem_of(error)) from None
        if (cls := class_in(marks, self.cls)) is not self.cls:
            return self.shapes.of_class(cls).build(plain, marks, reader)
        state = self.load_fields(plain, reader, self._given(marks, reader) if marks else {})
        return self.assemble(state, plain, marks, reader)

    def _given(self, marks: Note, reader: Reader) -> dict[str, Any]:
        """The attributes that come from marks."""
        given: dict[str, Any] = {}
        for mark, item in ("absent", ABSENT), ("UNSET", UNSET):
            if keys := marks.get(mark):
                given |= {field.name: item for field in self.fields if field.key in keys}
        if remade := marks.get("remade"):
            again = self.build(msgspec.json.decode(remade["from"]), {}, Reader(validates=True))
            given |= {name: self.state_of(again).get(name, ABSENT) for name in remade["names"]}
        for mark in "hidden", "cached":
            for name, each in marks.get(mark, {}).items():
                try:
                    with contextlib.suppress(Misfit) if mark == "cached" else contextlib.nullcontext():
                        given[name] = self.shapes.by_class.load(attached(*each), reader)
                except Problem as problem:
                    problem.within(name)
                    raise
        return given

    def load_fields(
        self, plain: Any, reader: Reader, given: dict[str, Any], fields: list[Field] | None = None
    ) -> dict[str, Any]:
        """A field that the JSON lacks has its default, and a key that is no field is passed over."""
        forms, state = self.by_key(plain), {}
        for field in self.fields if fields is None else fields:
            form = forms.get(field.key, ABSENT)
            if given and field.name in given:
                state[field.name] = given[field.name]
            elif type(form) in field.shape.unchanged:
                state[field.name] = form
            elif form is not ABSENT:
                try:
                    state[field.name] = field.shape.load(form, reader)
                except Problem as problem:
                    problem.within(field.key)
                    raise
            elif field.default:
                state[field.name] = field.default(state)
            else:
                raise Misfit(f"Object missing required field `{field.key}`")
        return (
            {name: item for name, item in (state | given).items() if item is not ABSENT} if given else state
        )

    def attributes_of(self, value: Any) -> Mapping[str, Any]:
        state = getattr(value, "__dict__", {})
        if not self.slots:
            return state
        state = dict(state)
        for name, slot in self.slots.items():
            with contextlib.suppress(AttributeError):
                state[name] = slot.__get__(value)
        return state

    def with_attributes(self, instance: Any, state: dict[str, Any]) -> Any:
        """Past `__setattr__`, which may refuse them or change them."""
        for name in self.slots.keys() & state.keys():
            self.slots[name].__set__(instance, state.pop(name))
        if state and hasattr(instance, "__dict__"):
            vars(instance).update(state)
        return instance


def alike(first: Any, second: Any) -> bool:
    """Whether two objects are equal, or, for a class that does not say, have equal state."""
    if type(first) is not type(second):
        return False
    with contextlib.suppress(Exception):
        if (first == second) is True:
            return True
    with contextlib.suppress(Exception):
        return bool(_state(first) == _state(second))
    return False


def _state(value: Any) -> list[Any]:
    parts = list(value.__reduce_ex__(2))
    return parts[:3] + [list(items or ()) for items in parts[3:5]]

"""The shapes of pydantic's models, and of the types that only pydantic knows."""

import contextlib
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Raw

from durabbit.history.payloads import libraries
from durabbit.history.payloads.notes import (
    Form,
    Note,
    Noted,
    bare,
    gathered,
    marked,
    packed,
    plain_of,
    shown_as,
    to_json,
)
from durabbit.history.payloads.shapes.records import Field, Record, alike
from durabbit.history.payloads.shapes.shape import (
    Misfit,
    Misfits,
    Problem,
    Reader,
    Shape,
    Shapes,
    Writer,
    class_in,
    class_mark,
    json_text,
    no_form,
    refuse_secret,
)
from durabbit.history.payloads.shapes.standard_records import pydantic_default

_set = object.__setattr__


class Model(Record):
    """A pydantic model.

    Its plain JSON is what pydantic serializes, and its notes say wherever that is not its state.
    """

    misfits = Misfits.KEEP

    def __init__(self, shapes: Shapes, cls: Any, arguments: Mapping[Any, Any]) -> None:
        super().__init__(shapes, cls, arguments)
        generic = getattr(cls, "__pydantic_generic_metadata__", None)  # `BaseModel` itself has none.
        if generic and not cls.__pydantic_complete__:
            cls.model_rebuild(raise_errors=False)
        self.has_code = not (cls.__pydantic_complete__ and libraries.is_inert(cls.__pydantic_core_schema__))
        self._origin = generic and generic["origin"]
        self._private = getattr(cls, "__private_attributes__", {})

    def read_fields(self) -> list[Field]:
        declared = self.cls.model_fields
        keys = [info.serialization_alias or name for name, info in declared.items()]
        if len(set(keys)) < len(keys):
            keys = list(declared)
        return [
            Field(name, key, self.shapes.of(info.annotation), pydantic_default(info))
            for key, (name, info) in zip(keys, declared.items(), strict=True)
        ]

    @cached_property
    def _excluded(self) -> list[str]:
        return [field.key for field in self.fields if self.cls.model_fields[field.name].exclude]

    @cached_property
    def _converted(self) -> list[Field]:
        return [field for field in self.fields if any(each.has_converter for each in field.shape.reach())]

    @cached_property
    def _is_plain(self) -> bool:
        """Whether validating its plain JSON changes nothing."""
        return not self.has_code and not self._converted and self.cls.model_config.get("extra") != "allow"

    @property
    def has_other_keys(self) -> bool:
        return not self._is_plain or bool(self.cls.model_computed_fields)

    @cached_property
    def _names_by_key(self) -> dict[str, str]:
        return {field.key: field.name for field in self.fields}

    @property
    def expects_notes(self) -> bool:
        return self.has_code or any(field.default for field in self.fields)

    def holds(self, value: object) -> bool:
        """`Page(items=[...])` is a `Page[Item]`, as it is to a type checker."""
        return self.cls in type(value).__mro__ or type(value) is self._origin

    def state_of(self, value: Any) -> Mapping[str, Any]:
        state = self.attributes_of(value)
        return {**state, **private} if (private := getattr(value, "__pydantic_private__", None)) else state

    # The way out

    def dump(self, value: Any, writer: Writer) -> Form:
        if writer.by_pydantic or type(value) not in (self.cls, self._origin):
            return super().dump(value, writer)
        form = _by_pydantic(super().dump, value, writer)
        shown = self.plain_json(value, form)
        text = json_text(shown)
        if not self.has_code and not self._converted:
            try:  # Assignment and `model_construct` pass over its checks.
                self.cls.__pydantic_validator__.validate_json(text)
            except ValueError as error:
                cls = self.cls
                if not libraries.fails_only_as_json(
                    value, cls.__pydantic_serializer__, cls.__pydantic_validator__
                ):
                    raise Misfit(libraries.problem_of(error)) from None
                form = marked(form, {})
        return shown_as(shown, form)

    def dump_untyped(self, value: Any, writer: Writer) -> Any:
        if writer.by_pydantic:
            return super().dump_untyped(value, writer)
        form = _by_pydantic(super().dump_untyped, value, writer)
        return plain_of(shown_as(self.plain_json(value, form), form))

    def arrange(
        self, value: Any, forms: dict[str, Form], dump: Callable[[Any], Form], writer: Writer
    ) -> Form:
        marks: Note = {}
        given = value.__pydantic_fields_set__
        if extra := value.__pydantic_extra__:
            marks["extra"] = sorted(extra)
            for key, item in extra.items():
                try:
                    if key in forms:
                        raise Problem("an extra has the name of a field", "Remove it, or rename it.")
                    forms[key] = dump(item)
                except Problem as problem:
                    problem.within(key)
                    raise
        if not given >= self.names:
            marks["unset"] = [field.key for field in self.fields if field.name not in given]
        for key in self._excluded:  # Last, so that the other keys are as pydantic writes them.
            if key in forms:
                forms[key] = forms.pop(key)
        form = gathered(forms)
        return marked(form, marks) if marks else form

    def plain_json(self, value: Any, form: Form) -> Any:
        def convert(item: object) -> object:
            if isinstance(self.shapes.of_class(type(item)), Foreign):
                raise no_form(type(item))
            return self.shapes.untyped.dump(item, Writer())

        options = {"warnings": False, **libraries.DUMP_OPTIONS}
        try:
            return value.model_dump(**options)
        except ValueError as error:
            cause = error
        with contextlib.suppress(ValueError, TypeError, Problem):
            return value.model_dump(fallback=convert, **options)
        way_out = "Give the field a serializer" + (
            ', or set ser_json_bytes="base64".' if "utf-8" in str(cause) else ", or its class a converter."
        )
        problem = Problem(str(cause), way_out)
        for field in self.fields:
            try:
                value.model_dump(include={field.name}, fallback=convert, **options)
            except (ValueError, TypeError, Problem):
                problem.within(field.name)
                break
        raise problem

    # The way in

    def from_text(self, plain: Raw, note: Note) -> Any:
        """The quick way for the usual note, which only names the unset fields. None if it does not apply."""
        if len(note) > 1 or "unset" not in note or not self._is_plain:
            return None
        try:
            instance = self.cls.__pydantic_validator__.validate_json(bytes(plain))
        except ValueError:
            return None
        instance.__pydantic_fields_set__.difference_update(map(self._names_by_key.get, note["unset"]))
        return instance

    def by_key(self, plain: Any) -> dict[str, Form]:
        forms = super().by_key(plain)
        if not forms.keys() >= self.keys:
            # A field that has been renamed may name its old key among its aliases.
            for field in self.fields:
                if field.key not in forms and (key := self._key_in(forms, field)) and key not in self.keys:
                    forms[field.key] = forms[key]
        return forms

    def _key_in(self, plain: dict[str, Any], field: Field) -> str | None:
        alias = self.cls.model_fields[field.name].validation_alias
        keys = [*getattr(alias, "choices", [alias]), field.name]
        return next((key for key in keys if isinstance(key, str) and key in plain), None)

    def unread(self, plain: Any, marks: Note, value: Any) -> list[str]:
        read, unset = {*(value.model_extra or ()), *self.cls.model_computed_fields}, marks.get("unset", ())
        for field in self.fields:
            alias = self.cls.model_fields[field.name].validation_alias
            read.update(getattr(each, "path", [each])[0] for each in getattr(alias, "choices", [alias]))
            # Validation passes over a field's own name if it has an alias.
            was_given = field.name in value.model_fields_set
            read.update(key for key in (field.key, field.name) if was_given or key in unset)
        return [key for key in plain if key not in read]

    def assemble(self, state: dict[str, Any], plain: Any, marks: Note, reader: Reader) -> Any:
        instance, extra = object.__new__(self.cls), None
        given = set(self.names)
        if "unset" in marks or not plain.keys() >= self.keys:
            unset = marks.get("unset", ())
            stored = plain.keys() | marks.get("remade", {}).get("names", ())
            given = {
                field.name
                for field in self.fields
                if field.key not in unset and (field.key in stored or field.name in stored)
            }
        if "extra" in marks or self.cls.model_config.get("extra") == "allow":
            keys = set(marks.get("extra", ())) - self.keys
            extra = {key: self.shapes.by_class.load(plain[key], reader) for key in plain if key in keys}
            given.update(extra)
        private = self._private_values(state) if self._private else None
        _set(instance, "__pydantic_fields_set__", given)
        _set(instance, "__pydantic_extra__", extra)
        _set(instance, "__pydantic_private__", private)
        return self.with_attributes(instance, state)

    def _private_values(self, state: dict[str, Any]) -> dict[str, Any]:
        """Taken out of the state. One that the class has gained since has its default."""
        values = {}
        for name, attribute in self._private.items():
            if name in state:
                values[name] = state.pop(name)
            elif attribute.default_factory is not None:
                values[name] = attribute.default_factory()
            elif repr(attribute.default) != "PydanticUndefined":
                values[name] = attribute.get_default()
        return values

    def validate(self, plain: Any, reader: Reader) -> Any:
        data = self._with_converted(plain, reader) if self._converted else plain
        if not _is_json(data):  # Instances in it are taken as they are, and not validated again.
            try:
                return self.cls.model_validate(data, strict=False if self._converted else None)
            except ValueError:
                if self._converted:
                    raise
                plain = self.shapes.untyped.dump(plain, Writer())
        return self.cls.model_validate_json(to_json(plain))

    def _with_converted(self, plain: Any, reader: Reader) -> Any:
        if type(plain) is not dict:
            return plain
        data = dict(plain)
        for field in self._converted:
            if key := self._key_in(data, field):
                try:
                    data[key] = field.shape.load(data[key], reader)
                except Misfit as problem:
                    if type(data[key]) not in (dict, list):  # Those pydantic may know how to read.
                        problem.within(key)
                        raise
        return data


class RootModel(Model):
    """A pydantic model whose JSON is that of its one value."""

    @property
    def json_types(self) -> frozenset[type]:  # type: ignore[override]
        return Shape.json_types | {type(None)}

    @cached_property
    def tags(self) -> dict[Any, frozenset[object]]:
        return {}

    def arrange(
        self, value: Any, forms: dict[str, Form], dump: Callable[[Any], Form], writer: Writer
    ) -> Form:
        form = forms.get("root")
        marks: Note = {} if value.__pydantic_fields_set__ else {"unset": ["root"]}
        if type(form) is not Noted and not marks and not self.has_code:
            return form
        plain, note = packed(form)
        return Noted(plain, {"root": note, **marks})

    def by_key(self, plain: Any) -> dict[str, Form]:
        return {"root": plain}

    def unread(self, plain: Any, marks: Note, value: Any) -> list[str]:
        return []

    def assemble(self, state: dict[str, Any], plain: Any, marks: Note, reader: Reader) -> Any:
        instance = object.__new__(self.cls)
        _set(instance, "__pydantic_fields_set__", set() if "unset" in marks else {"root"})
        if self._private:
            _set(instance, "__pydantic_private__", self._private_values(state))
        return self.with_attributes(instance, state)

    def _with_converted(self, plain: Any, reader: Reader) -> Any:
        return self.fields[0].shape.load(plain, reader)


class TableRow(Model):
    """A row of a table of SQLModel. It arrives in no session, as one that was just made."""

    def state_of(self, value: Any) -> Mapping[str, Any]:
        state = dict(self.attributes_of(value))
        state.update(getattr(value, "__pydantic_private__", None) or {})  # A query does not set that.
        link = state.pop(libraries.SESSION_LINK, None)
        if link and link.key and (missing := link.unloaded & self.names):
            raise Problem(f"its field {min(missing)} is not loaded", "Call session.refresh(row) first.")
        return state

    def assemble(self, state: dict[str, Any], plain: Any, marks: Note, reader: Reader) -> Any:
        libraries.as_new_row(row := super().assemble(state, plain, marks, reader))
        return row


def _by_pydantic(dump: Callable[[Any, Writer], Form], value: object, writer: Writer) -> Form:
    writer.by_pydantic = True
    try:
        return dump(value, writer)
    finally:
        writer.by_pydantic = False


def _is_json(data: object) -> bool:
    try:
        return bool(msgspec.json.decode(to_json(data)) == data)
    except (TypeError, ValueError):
        return False


class Foreign(Shape):
    """Any other class. Inside a model pydantic stores it, if that gives the same value back."""

    def __init__(self, shapes: Shapes, annotation: Any, cls: Any) -> None:
        super().__init__(shapes)
        self._annotation, self.cls, self.name = annotation, cls, getattr(cls, "__name__", str(cls))

    @cached_property
    def _adapter(self) -> Any:
        return libraries.adapter_for(self._annotation)

    def holds(self, value: object) -> bool:
        return self.cls in type(value).__mro__

    def dump(self, value: Any, writer: Writer) -> Form:
        kind = type(value)
        refuse_secret(kind, self.shapes)
        if not self.holds(value):
            if writer.misfits is Misfits.KEEP or not isinstance(self.cls, type):
                return marked(self.shapes.by_class.dump(value, writer), {"kept": True})
            return self.dump_misfit(value, writer)
        if kind is not self.cls and not isinstance(shape := self.shapes.of_class(kind), Foreign):
            return marked(shape.dump(value, writer), class_mark(self.cls, kind))
        if writer.by_pydantic and self._adapter is not None:
            with contextlib.suppress(ValueError, TypeError):
                plain = self._adapter.dump_python(value, warnings=False, **libraries.DUMP_OPTIONS)
                if alike(self._adapter.validate_json(to_json(plain)), value):
                    return Noted(plain, {})
        raise no_form(kind)

    def build(self, plain: Any, marks: Note, reader: Reader) -> Any:
        if (cls := class_in(marks, self.cls)) is not self.cls:
            return self.shapes.of_class(cls).build(plain, marks, reader)
        if reader.validates or self._adapter is None:
            raise Misfit(f"{self.name} has no JSON form", "Give it one with app.converter.")
        try:
            return self._adapter.validate_json(to_json(bare(plain)))
        except ValueError as error:
            raise Misfit(libraries.problem_of(error)) from None

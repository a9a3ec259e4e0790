"""The shapes of dataclasses, attrs classes, msgspec's structs and named tuples."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import msgspec
from msgspec import NODEFAULT

from durabbit import cpython
from durabbit.history.payloads.annotations import hints_of
from durabbit.history.payloads.notes import Form, Note, Noted, gathered, packed, plain_of
from durabbit.history.payloads.shapes.records import ABSENT, Field, Record
from durabbit.history.payloads.shapes.shape import Misfit, Misfits, Reader, Shapes, Writer

_CACHED_HASH = "_attrs_cached_hash"


def _default(value: object, factory: Any, missing: object) -> Callable[[Any], object] | None:
    if factory is not missing:
        return lambda _: factory()
    return None if value is missing else lambda _: value


class Dataclass(Record):
    """A dataclass, be it the standard library's or pydantic's."""

    def __init__(self, shapes: Shapes, cls: Any, arguments: Mapping[Any, Any]) -> None:
        super().__init__(shapes, cls, arguments)
        self._computed = [name for name in self._field_names() if _has_descriptor(cls, name)]
        """The fields that a descriptor makes from other attributes."""
        if "__pydantic_validator__" in dir(cls):
            self.has_code, self.misfits = True, Misfits.KEEP
        elif self._computed or self._constructs():
            self.has_code, self.misfits = True, Misfits.KEEP_IF_VALID

    def _field_names(self) -> list[str]:
        return [field.name for field in dataclasses.fields(self.cls)]

    def _blank(self) -> Any:
        return object.__new__(self.cls)

    def _constructs(self) -> bool:
        cls = self.cls
        written = getattr(getattr(cls.__init__, "__code__", None), "co_filename", "<")[0] != "<"
        return (
            written
            or hasattr(cls, "__post_init__")
            or cls.__new__ is not object.__new__
            or bool(self._inputs)
        )

    @cached_property
    def _inputs(self) -> list[Field]:
        """Its `InitVar`s."""
        hints = hints_of(self.cls, self.arguments)
        return [
            Field(name, name, self.shapes.of(hint.type), _default(field.default, *[dataclasses.MISSING] * 2))
            for name, field in self.cls.__dataclass_fields__.items()
            if isinstance(hint := hints.get(name), dataclasses.InitVar)
        ]

    def read_fields(self) -> list[Field]:
        hints = hints_of(self.cls, self.arguments)
        declared = getattr(self.cls, "__pydantic_fields__", {})
        fields = []
        for field in dataclasses.fields(self.cls):
            default = _default(field.default, field.default_factory, dataclasses.MISSING)
            if (info := declared.get(field.name)) is not None:
                default = pydantic_default(info)
            fields.append(Field(field.name, field.name, self.shapes.of(hints.get(field.name, Any)), default))
        return fields

    def state_of(self, value: Any) -> Mapping[str, Any]:
        state = self.attributes_of(value)
        if not self._computed and state.keys() >= self.names:
            return state
        # A field that was never set may still show its class's default.
        found = {name: getattr(value, name, ABSENT) for name in self.names if name not in state}
        shown = {name: getattr(value, name, ABSENT) for name in self._computed}
        behind = {f"{name} stored": state[name] for name in self._computed if name in state}
        return {**state, **found, **shown, **behind}

    def assemble(self, state: dict[str, Any], plain: Any, marks: Note, reader: Reader) -> Any:
        for name in self._computed:
            state.pop(name, None)
            if f"{name} stored" in state:
                state[name] = state.pop(f"{name} stored")
        return self.with_attributes(self._blank(), state)

    def validate(self, plain: Any, reader: Reader) -> Any:
        """As msgspec does it, with `InitVar`s besides."""
        forms, instance = self.by_key(plain), self._blank()
        later = {each.name for each in dataclasses.fields(self.cls) if not each.init}
        skipped = {
            each.name: ABSENT
            for each in self.fields
            if each.name in later - forms.keys() and not each.default
        }
        for name, value in self.load_fields(forms, reader, skipped).items():
            object.__setattr__(instance, name, value)
        inputs = self.load_fields(forms, reader, {}, self._inputs).values()
        if hasattr(instance, "__post_init__"):
            instance.__post_init__(*inputs)
        return instance


class DataclassError(Dataclass):
    """An exception that is passed as a value, as in `Receipt | Declined`. Its `args` are state too."""

    @cached_property
    def slots(self) -> dict[str, Any]:
        return super().slots | {"args": vars(BaseException)["args"]}

    def _blank(self) -> Any:
        return Exception.__new__(self.cls)


def _has_descriptor(cls: type, name: str) -> bool:
    attribute = inspect.getattr_static(cls, name, None)
    return hasattr(type(attribute), "__set__") and not inspect.ismemberdescriptor(attribute)


def pydantic_default(info: Any) -> Callable[[dict[str, Any]], object] | None:
    """What makes the default of a pydantic field, given the other fields, or None if it has none."""
    if info.is_required():
        return None
    if getattr(info, "default_factory_takes_validated_data", False):
        return lambda others: info.default_factory(others)
    return lambda _: info.get_default(call_default_factory=True)


class Attrs(Dataclass):
    """A class of attrs."""

    def _field_names(self) -> list[str]:
        return [field.name for field in self.cls.__attrs_attrs__]

    def _constructs(self) -> bool:
        fields = self.cls.__attrs_attrs__
        hooks = any(hasattr(self.cls, name) for name in ("__attrs_pre_init__", "__attrs_post_init__"))
        return hooks or any(field.validator or field.converter for field in fields)

    def read_fields(self) -> list[Field]:
        hints, fields = hints_of(self.cls, self.arguments), []
        for field in self.cls.__attrs_attrs__:
            nothing = sys.modules["attr"].NOTHING
            default = _default(field.default, getattr(field.default, "factory", nothing), nothing)
            if getattr(field.default, "takes_self", False):
                default = partial(_made_from_fields, field.default.factory)
            fields.append(Field(field.name, field.name, self.shapes.of(hints.get(field.name, Any)), default))
        return fields

    def state_of(self, value: Any) -> Mapping[str, Any]:
        """Without its cached hash, which holds in one process only."""
        state = super().state_of(value)
        return {**state, _CACHED_HASH: None} if _CACHED_HASH in state else state

    def arrange(
        self, value: Any, forms: dict[str, Form], dump: Callable[[Any], Form], writer: Writer
    ) -> Form:
        """Private fields are in the notes alone, since msgspec leaves them out of the JSON."""
        private = [key for key in forms if key.startswith("_")]
        for key in private:
            plain, note = packed(forms[key])
            forms[key] = Noted(None, {"is": plain} | note)
        form = gathered(forms)
        for key in private:
            del forms[key]
        return form

    def dump_untyped(self, value: Any, writer: Writer) -> Any:
        return plain_of(super().dump_untyped(value, writer))

    def validate(self, plain: Any, reader: Reader) -> Any:
        """Its constructor makes the defaults."""
        forms = self.by_key(plain)
        aliases = {each.name: each.alias for each in self.cls.__attrs_attrs__ if each.init}
        fields = [
            each for each in self.fields if each.name in aliases and (each.key in forms or not each.default)
        ]
        state = self.load_fields(forms, reader, {}, fields)
        return self.cls(**{aliases[name]: value for name, value in state.items()})


def _made_from_fields(factory: Callable[[object], object], others: dict[str, Any]) -> object:
    return factory(SimpleNamespace(**others))


class Struct(Record):
    """A struct of msgspec."""

    def __init__(self, shapes: Shapes, cls: Any, arguments: Mapping[Any, Any]) -> None:
        super().__init__(shapes, cls, arguments)
        self._config = cls.__struct_config__
        self.json_types = frozenset({list if self._config.array_like else dict})
        if hasattr(cls, "__post_init__"):
            self.has_code, self.misfits = True, Misfits.KEEP_IF_VALID
        names, defaults = cls.__struct_fields__, cls.__struct_defaults__
        self._defaults = dict(zip(reversed(names), reversed(defaults), strict=False))

    def read_fields(self) -> list[Field]:
        cls, hints, fields = self.cls, hints_of(self.cls, self.arguments), []
        for name, key in zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True):
            default = self._defaults.get(name, NODEFAULT)
            shape = self.shapes.of(hints.get(name, Any))
            fields.append(Field(name, key, shape, _default(default, _factory_of(default), NODEFAULT)))
        return fields

    @cached_property
    def tags(self) -> dict[Any, frozenset[object]]:
        config = self._config
        key = 0 if config.array_like else config.tag_field
        return {} if config.tag is None else {key: frozenset({config.tag})}

    def state_of(self, value: Any) -> Mapping[str, Any]:
        state = msgspec.structs.asdict(value)
        return state | vars(value) if self._config.dict else state

    def _is_default(self, value: object, name: str) -> bool:
        default, item = self._defaults.get(name, NODEFAULT), getattr(value, name)
        return item is default or (
            type(item) in (list, set, dict) and not item and _factory_of(default) is type(item)
        )

    def arrange(
        self, value: Any, forms: dict[str, Form], dump: Callable[[Any], Form], writer: Writer
    ) -> Form:
        config = self._config
        if config.array_like:
            items = [forms.get(field.key) for field in self.fields]
            return gathered(items if config.tag is None else [config.tag, *items])
        if config.omit_defaults:
            for field in self.fields:
                if self._is_default(value, field.name):
                    forms.pop(field.key, None)
        return gathered(forms if config.tag is None else {config.tag_field: config.tag, **forms})

    def by_key(self, plain: Any) -> dict[str, Form]:
        config = self._config
        if type(plain) not in self.json_types:
            raise self.expected(plain)
        if not self.has_tags_of(plain):
            raise Misfit(f"Expected the tag {config.tag!r} of {self.name}")
        if config.array_like:
            items = plain if config.tag is None else plain[1:]
            return {field.key: item for field, item in zip(self.fields, items, strict=False)}
        forms: dict[str, Form] = plain
        return forms

    @property
    def has_other_keys(self) -> bool:
        return self.has_code or self._config.tag is not None

    def unread(self, plain: Any, marks: Note, value: Any) -> list[str]:
        config = self._config
        if config.array_like:
            return [str(index) for index in range(len(self.fields) + (config.tag is not None), len(plain))]
        return [key for key in super().unread(plain, marks, value) if key != config.tag_field]

    def assemble(self, state: dict[str, Any], plain: Any, marks: Note, reader: Reader) -> Any:
        if not self.has_code and self.names.issuperset(state):
            return self.cls(**state)
        # msgspec has no way to make a struct without its `__post_init__`.
        return self.with_attributes(cpython.allocate(self.cls), state)

    def validate(self, plain: Any, reader: Reader) -> Any:
        config = self._config
        if config.forbid_unknown_fields and (
            unknown := self.by_key(plain).keys() - self.keys - {config.tag_field}
        ):
            raise Misfit(f"Object contains unknown field `{min(unknown)}`")
        return self.cls(**self.load_fields(plain, reader, {}))


def _factory_of(default: object) -> Any:
    is_factory = type(default).__name__ == "Factory" and type(default).__module__.startswith("msgspec")
    return default.factory if is_factory else NODEFAULT  # type: ignore[attr-defined]


class NamedTuple(Record):
    """A named tuple."""

    json_types, mutable = frozenset({list}), False

    def __init__(self, shapes: Shapes, cls: Any, arguments: Mapping[Any, Any]) -> None:
        super().__init__(shapes, cls, arguments)
        subclasses = [base for base in cls.__mro__[:-2] if "_fields" not in vars(base)]
        if any(vars(base).keys() & {"__new__", "__init__"} for base in subclasses):
            self.has_code, self.misfits = True, Misfits.KEEP_IF_VALID

    def read_fields(self) -> list[Field]:
        hints, defaults = hints_of(self.cls, self.arguments), self.cls._field_defaults
        return [
            Field(
                name,
                name,
                self.shapes.of(hints.get(name, Any)),
                _default(defaults.get(name, ABSENT), ABSENT, ABSENT),
            )
            for name in self.cls._fields
        ]

    @cached_property
    def tags(self) -> dict[Any, frozenset[object]]:
        return {}

    def state_of(self, value: Any) -> Mapping[str, Any]:
        return dict(zip(self.cls._fields, value, strict=True), **getattr(value, "__dict__", {}))

    def arrange(
        self, value: Any, forms: dict[str, Form], dump: Callable[[Any], Form], writer: Writer
    ) -> Form:
        return gathered([forms.get(field.key) for field in self.fields])

    def by_key(self, plain: Any) -> dict[str, Form]:
        if type(plain) is not list:
            raise self.expected(plain)
        if len(plain) > len(self.fields):
            raise Misfit(f"Expected `array` of length {len(self.fields)}, got {len(plain)}")
        return dict(zip(self.cls._fields, plain, strict=False))

    def assemble(self, state: dict[str, Any], plain: Any, marks: Note, reader: Reader) -> Any:
        return self.with_attributes(
            tuple.__new__(self.cls, [state.pop(name) for name in self.cls._fields]), state
        )

    def validate(self, plain: Any, reader: Reader) -> Any:
        return self.cls(*self.load_fields(plain, reader, {}).values())

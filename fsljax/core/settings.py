"""Checks dataclasses of settings against their annotations, converts them for JSON and applies overrides."""

import ast
import contextlib
import dataclasses
import functools
import math
import numbers
import types
import typing
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, NoReturn, TypeVar

from fsljax.core.errors import UserError, check_choice
from fsljax.core.plugins import load_entry_points
from fsljax.core.registry import Registry

T = TypeVar("T")

_TYPE_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclasses.dataclass(frozen=True)
class Between:
    """The range that a numeric setting must lie in, used as in `Annotated[int, Between(1)]`."""

    low: float
    high: float = math.inf
    above: bool = False  # Whether `low` itself is ruled out.

    def check(self, name: str, value: float) -> None:
        if not self.low <= value <= self.high or (self.above and value == self.low):
            lower = f"above {self.low}" if self.above else f"at least {self.low}"
            upper = f" and at most {self.high}" if self.high < math.inf else ""
            raise UserError(f"{name} must be {lower}{upper}, not {value}.")


Count = Annotated[int, Between(1)]
Natural = Annotated[int, Between(0)]
Several = Annotated[int, Between(2)]
Seed = Annotated[int, Between(0, 2**31 - 1)]
Share = Annotated[float, Between(0, 1)]
Fraction = Annotated[float, Between(0, 1, above=True)]
Positive = Annotated[float, Between(0, above=True)]
Weight = Annotated[float, Between(0)]


class Suggested(str):
    """Marks a string as coming from a default or a preset. A value that the user sets is a plain `str`."""


class Variant:
    """A group of settings with named alternatives, such as the objectives.

    Each direct subclass gets a registry, `kinds`. `@register("x")` adds an alternative to it.
    """

    kinds: ClassVar[Registry[type]]
    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if Variant in cls.__bases__:
            cls.kinds = Registry(cls.__name__.removesuffix("Config").lower())


def build(cls: type[T], values: Mapping[str, object], prefix: str) -> T:
    """Builds the dataclass `cls` from values that may still be text, checking each name, type and range.

    Configs and the parts of a method are all built here. `prefix` precedes a setting's name in messages.
    """
    hints, owner = field_types(cls), prefix.rstrip(".:") or cls.__name__
    for name, value in values.items():
        if not hints:
            raise UserError(f"{owner} has no settings, but was given {value!r}.")
        check_choice(f"setting of {owner}", name, hints)
    for field in dataclasses.fields(typing.cast(Any, cls)):
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise UserError(f"{prefix}{field.name} needs a value, or a default in {cls.__name__}.")
    return cls(**{name: convert(prefix + name, value, hints[name]) for name, value in values.items()})


def field_types(cls: type) -> Mapping[str, Any]:
    """Returns the annotation of each of a dataclass's fields, by name and in order."""
    return _field_types(cls)


def to_dict(settings: Any) -> dict[str, Any]:
    """Converts a dataclass to nested dictionaries. A `Variant` also gets its name, under "name"."""
    values = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    values = {name: to_dict(v) if dataclasses.is_dataclass(v) else v for name, v in values.items()}
    return {"name": settings.name, **values} if isinstance(settings, Variant) else values


def from_dict(cls: type[T], values: dict[str, Any], prefix: str = "") -> T:
    """Builds `cls` from nested dictionaries, checking every value.

    Missing values take their defaults, so older files still open. A `Variant` whose code is not loaded keeps
    its values, and raises only when one of its methods is called. `prefix` precedes a setting's name in error
    messages.
    """
    if issubclass(cls, Variant):
        values = dict(values)
        kind = convert(prefix + "name", values.pop("name", None), str)
        load_entry_points()
        cls = typing.cast(Any, cls.kinds.get(kind) or _placeholder_class(cls, kind, values))
    return build(cls, values, prefix)


def checked(settings: T, prefix: str = "") -> T:
    """Returns a copy in which every value has its annotated type and range, or raises UserError."""
    cls = type(settings)
    if issubclass(cls, Variant) and "name" not in vars(cls):  # It would be stored as its parent.
        raise UserError(f'{cls.__name__} has no name. Put @fsljax.register("its-name") above the class.')
    return build(cls, {name: getattr(settings, name) for name in field_types(cls)}, prefix)


def override(settings: object, path: str, text: str) -> None:
    """Sets the field at a dotted path from text, as typed on a command line."""
    root, prefix = settings, ""
    *parents, name = path.split(".")
    for step in *parents, name:
        if not dataclasses.is_dataclass(settings):
            raise UserError(f"Unknown setting {path!r}: {prefix[:-1]} has no parts.")
        if isinstance(settings, Variant) and step == "name":
            return override(root, prefix[:-1], text)
        known = field_types(type(settings))
        if step not in known and (longer := _paths_ending_in(path.removeprefix(prefix), settings, prefix)):
            raise UserError(f"Unknown setting {path!r}. Did you mean {' or '.join(map(repr, longer))}?")
        check_choice("setting", prefix + step, [prefix + each for each in known])
        holder, settings, prefix = settings, getattr(settings, step), f"{prefix}{step}."
    if not (isinstance(settings, Variant) and settings.name == text):  # The same kind keeps its values.
        setattr(holder, name, convert(path, text, field_types(type(holder))[name]))


def _paths_ending_in(ending: str, settings: object, prefix: str) -> list[str]:
    """Returns the full paths of the settings, or groups of them, whose last parts are `ending`."""
    paths = [f".{path}." for path in flatten(to_dict(settings))]
    starts = dict.fromkeys(path.partition(f".{ending}.")[0] for path in paths if f".{ending}." in path)
    return [f"{prefix}{start[1:]}.{ending}" for start in starts]


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested dictionaries into one whose keys are dotted paths."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def without(flat: Mapping[str, T], paths: Collection[str]) -> dict[str, T]:
    """Returns flattened settings without those at or below `paths`. "eval" covers "eval.way", not "evals"."""
    groups = tuple(f"{path}." for path in paths)
    return {name: value for name, value in flat.items() if not f"{name}.".startswith(groups)}


def convert(name: str, value: object, hint: Any) -> Any:
    """Converts `value`, which may still be text, to the type `hint`. Errors call the setting `name`."""
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Annotated:
        converted = convert(name, value, arguments[0])
        for rule in arguments[1:]:
            if isinstance(rule, Between) and converted is not None:
                rule.check(name, converted)
        return converted
    if origin is Literal:
        choices = {str(choice): choice for choice in arguments}
        check_choice(name, str(value), choices)
        return choices[str(value)]
    if origin in (typing.Union, types.UnionType):
        return _convert_union(name, value, arguments)
    if origin in (tuple, list):
        return origin(_convert_items(name, value, arguments if origin is tuple else (*arguments[:1], ...)))
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        if isinstance(value, str) and issubclass(hint, Variant):
            return build(hint.kinds.find(value), {}, name + ".")
        if isinstance(value, hint):
            return checked(value, name + ".")
        if not isinstance(value, dict):
            raise UserError(f"{name} is a group. Set one of its parts: {', '.join(field_types(hint))}.")
        return from_dict(hint, value, name + ".")
    if hint in _TYPE_DESCRIPTIONS:
        return _convert_scalar(name, value, hint)
    if hint is Any:
        return value
    raise UserError(f"{name} is a {hint}. A setting must be a number, bool, str, None or tuple of those.")


def _placeholder_class(base: type[Variant], kind: str, values: dict[str, Any]) -> type:
    """Returns a dataclass that holds the values of an unloaded variant, and whose methods all raise."""

    def refuse(*arguments: object) -> NoReturn:
        raise UserError(f"The {base.kinds.kind} {kind!r} is not loaded. Give its file with --plugin.")

    methods = {name: refuse for name, member in vars(base).items() if callable(member) and name[0] != "_"}
    try:
        fields = [(name, Any) for name in values]
        return dataclasses.make_dataclass(kind, fields, bases=(base,), namespace={**methods, "name": kind})
    except (TypeError, ValueError) as error:
        raise UserError(f"The settings of the {base.kinds.kind} {kind!r} are damaged: {error}.") from error


def _convert_union(name: str, value: object, hints: tuple[Any, ...]) -> Any:
    """Converts `value` to the first of `hints` that accepts it. `str` accepts any text, so it comes last."""
    if types.NoneType in hints and (value is None or str(value).strip().lower() == "none"):
        return None
    *others, last = sorted((hint for hint in hints if hint is not types.NoneType), key=lambda h: h is str)
    for hint in others:
        with contextlib.suppress(UserError):
            return convert(name, value, hint)
    return convert(name, value, last)


def _convert_items(name: str, value: object, hints: tuple[Any, ...]) -> list[Any]:
    if isinstance(value, str):
        value = [item.strip(" '\"") for item in value.strip("()[] ").split(",") if item.strip()]
    items = value if isinstance(value, list | tuple) else [value]
    if hints in ((), (...,)):
        hints = (int | float | bool | str, ...)
    if hints[-1] is ...:
        hints = hints[:1] * len(items)
    if len(hints) != len(items):
        raise UserError(f"{name} needs {len(hints)} values, not {len(items)}.")
    return [convert(name, item, hint) for item, hint in zip(items, hints, strict=True)]


def _convert_scalar(name: str, value: object, kind: type) -> Any:
    parsed: Any = value
    if isinstance(value, str) and kind is not str:
        try:
            parsed = ast.literal_eval(value.strip().capitalize())
        except (SyntaxError, ValueError):
            parsed = None
    if kind is bool and parsed in (0, 1):
        return bool(parsed)
    if kind is str and isinstance(parsed, str):
        return parsed
    number = isinstance(parsed, numbers.Real) and not isinstance(parsed, bool)
    if number and abs(parsed) < 1e308 and (kind is float or (kind is int and parsed == int(parsed))):
        return kind(parsed)
    raise UserError(f"{name} must be {_TYPE_DESCRIPTIONS[kind]}, not {value!r}.")


@functools.cache  # This is wrapped because mypy takes a mutable dataclass's type to be unhashable.
def _field_types(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}

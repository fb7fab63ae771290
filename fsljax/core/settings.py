"""Dataclasses as settings: checked against their annotations, stored as JSON, overridden by dotted name."""

import ast
import dataclasses
import math
import typing
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from fsljax.core.errors import UserError, check_choice

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Between:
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


class Variant:
    """Settings that come in kinds. `class Exemplar(Base, name="exemplar")` adds a kind to `Base.kinds`."""

    kinds: ClassVar[dict[str, type]]
    name: ClassVar[str]

    def __init_subclass__(cls, name: str):
        if Variant in cls.__bases__:
            cls.kinds = {}
        cls.name, cls.kinds[name] = name, cls


def to_dict(settings: Any) -> dict[str, Any]:
    values = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    values = {name: to_dict(v) if dataclasses.is_dataclass(v) else v for name, v in values.items()}
    return {"name": settings.name, **values} if isinstance(settings, Variant) else values


def from_dict(cls: type[T], values: dict[str, Any], prefix: str = "") -> T:
    """Checks every value. Those left out take their defaults, so older files still open."""
    if issubclass(cls, Variant):
        values = dict(values)
        check_choice(prefix.rstrip("."), kind := values.pop("name"), cls.kinds)
        cls = typing.cast(Any, cls.kinds[kind])
    hints = _hints(cls)
    for name in values:
        check_choice("setting", prefix + name, [prefix + known for known in hints])
    return cls(**{name: convert(prefix + name, value, hints[name]) for name, value in values.items()})


def checked(settings: T) -> T:
    """A copy in which every value has the annotated type and lies in the annotated range."""
    return from_dict(type(settings), to_dict(settings))


def override(settings: Any, path: str, text: str) -> None:
    """Sets the field at a dotted path from text, as typed on a command line."""
    root, prefix = settings, ""
    *parents, name = path.split(".")
    for step in *parents, name:
        if not dataclasses.is_dataclass(settings):
            raise UserError(f"Unknown setting {path!r}: {prefix[:-1]} has no parts.")
        if isinstance(settings, Variant) and step == "name":
            return override(root, prefix[:-1], text)
        check_choice("setting", prefix + step, [prefix + known for known in _hints(type(settings))])
        holder, settings, prefix = settings, getattr(settings, step), f"{prefix}{step}."
    if not (isinstance(settings, Variant) and settings.name == text):  # The same kind keeps its values.
        setattr(holder, name, convert(path, text, _hints(type(holder))[name]))


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def convert(name: str, value: Any, hint: Any) -> Any:
    """`value`, which may still be text, as the type that `hint` describes."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        value = convert(name, value, arguments[0])
        arguments[1].check(name, value)
        return value
    if origin is Literal:
        check_choice(name, str(value), arguments)
        return value
    if origin is tuple:
        if isinstance(value, str):
            value = [item.strip(" '\"") for item in value.strip("()[] ").split(",") if item.strip()]
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(convert(name, item, arguments[0]) for item in items)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        if isinstance(value, str) and issubclass(hint, Variant):
            value = {"name": value}
        if not isinstance(value, dict):
            raise UserError(f"{name} is a group. Set one of its parts: {', '.join(_hints(hint))}.")
        return from_dict(hint, value, name + ".")
    return _scalar(name, value, hint)


def _scalar(name: str, value: Any, kind: type) -> Any:
    parsed = value
    if isinstance(value, str) and kind is not str:
        try:
            parsed = ast.literal_eval(value.strip().capitalize())
        except (SyntaxError, ValueError):
            parsed = None
    if kind is bool and parsed in (0, 1):
        return bool(parsed)
    if kind is str and isinstance(parsed, str):
        return parsed
    number = isinstance(parsed, int | float) and not isinstance(parsed, bool) and math.isfinite(parsed)
    if number and (kind is float or (kind is int and parsed == int(parsed))):
        return kind(parsed)
    wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}[kind]
    raise UserError(f"{name} must be {wanted}, not {value!r}.")


def _hints(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}

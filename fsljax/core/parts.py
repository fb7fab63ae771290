"""What views, transforms and learners share: their annotated fields are their settings."""

import copy
import dataclasses
import functools
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, TypeVar

import jax

from fsljax.core.errors import UserError, check_choice
from fsljax.core.registry import Registry
from fsljax.core.settings import convert

T = TypeVar("T")


@typing.dataclass_transform(frozen_default=True)
class Part:
    """Each subclass is a frozen dataclass and a pytree. Float settings are traced, so trying other values
    compiles nothing; the others are static."""

    kinds: ClassVar[Registry]
    name: ClassVar[str]
    implies: ClassVar[Mapping[str, str]] = {}  # Defaults for a method's other parts, by their role.
    authors: ClassVar[Mapping[str, Any]] = {}  # The settings that `@reference` selects.
    authors_imply: ClassVar[Mapping[str, str]] = {}  # And the other parts that it selects.
    traced: ClassVar[tuple[str, ...]] = ()  # Attributes that are traced though they are no floats.

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        jax.tree_util.register_pytree_node(cls, _flatten, functools.partial(_unflatten, cls))

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """From settings as they are typed or stored. Every value is checked."""
        hints, values = _hints(cls), {**cls.defaults(), **values}
        for name in values:
            if not hints:
                raise UserError(f"{cls.name} has no settings, but was given {values[name]!r}.")
            check_choice(f"setting of {cls.name}", name, hints)
        if missing := [name for name in hints if name not in values]:
            raise UserError(f"{cls.name} needs a value for {missing[0]}, as in {cls.name}:{missing[0]}=1.")
        return cls(**{name: convert(f"{cls.name}'s {name}", values[name], hints[name]) for name in hints})

    @classmethod
    def setting_names(cls) -> list[str]:
        return list(_hints(cls))

    @classmethod
    def is_text(cls, setting: str) -> bool:
        return _hints(cls).get(setting) is str

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {name: getattr(cls, name) for name in _hints(cls) if hasattr(cls, name)}

    def replace(self, **values: Any) -> Self:
        vars(changed := copy.copy(self)).update(values)
        return changed

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, **{name: getattr(self, name) for name in _hints(type(self))}}


def _for_each_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    return functools.cache(function)  # Under its own type, mypy takes a dataclass itself for unhashable.


@_for_each_class
def _hints(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


@_for_each_class
def _traced(cls: Any) -> tuple[str, ...]:
    plain = typing.get_type_hints(cls)
    inherited = [name for base in cls.__mro__ for name in vars(base).get("traced", ())]
    return tuple(dict.fromkeys([*(name for name in _hints(cls) if plain[name] is float), *inherited]))


def _flatten(part: Part) -> tuple[list[Any], tuple[Any, ...]]:
    traced = _traced(type(part))
    static = tuple((name, getattr(part, name)) for name in _hints(type(part)) if name not in traced)
    return [getattr(part, name) for name in traced], static


def _unflatten(cls: type[Part], static: tuple[Any, ...], values: Any) -> Part:
    vars(part := object.__new__(cls)).update([*static, *zip(_traced(cls), values, strict=True)])
    return part

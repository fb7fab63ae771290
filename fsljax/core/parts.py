"""The base class of the parts of a method: views, transforms and learners."""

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
    """A part of a method, whose annotated fields are its settings.

    Each subclass becomes a frozen dataclass and a pytree. Float settings are leaves of the pytree, so `jit`
    traces them and a new value needs no recompilation. The other settings are static.
    """

    kinds: ClassVar[Registry]  # The registered parts that have this role, by name.
    name: ClassVar[str]
    implies: ClassVar[Mapping[str, str]] = {}  # Defaults for a method's other parts, by their role.
    # The settings of the authors' code, which `@reference` selects.
    authors: ClassVar[Mapping[str, Any]] = {}
    authors_imply: ClassVar[Mapping[str, str]] = {}  # Like `implies`, but only under `@reference`.
    traced: ClassVar[tuple[str, ...]] = ()  # Further attributes to trace, besides the float settings.

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        jax.tree_util.register_pytree_node(cls, _flatten, functools.partial(_unflatten, cls))

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Builds a part from settings as the user typed them or a file stored them, checking each value."""
        hints = _hints(cls)
        values = {**cls.defaults(), **values}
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
        """Returns whether a setting is annotated as `str`."""
        return _hints(cls).get(setting) is str

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {name: getattr(cls, name) for name in _hints(cls) if hasattr(cls, name)}

    def replace(self, **values: Any) -> Self:
        """Returns a copy with these attributes changed. The new values are not checked."""
        changed = copy.copy(self)
        vars(changed).update(values)
        return changed

    def describe(self) -> dict[str, Any]:
        """Returns the part's name and settings, as results and saved classifiers store them."""
        return {"name": self.name, **{name: getattr(self, name) for name in _hints(type(self))}}


def _cached_per_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    # With `functools.cache`'s own signature, mypy rejects a dataclass type as unhashable.
    return functools.cache(function)


@_cached_per_class
def _hints(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


@_cached_per_class
def _traced(cls: Any) -> tuple[str, ...]:
    """Returns the names of the pytree's leaves: the float settings, then every base class's `traced`."""
    plain = typing.get_type_hints(cls)
    inherited = [name for base in cls.__mro__ for name in vars(base).get("traced", ())]
    return tuple(dict.fromkeys([*(name for name in _hints(cls) if plain[name] is float), *inherited]))


def _flatten(part: Part) -> tuple[list[Any], tuple[Any, ...]]:
    traced = _traced(type(part))
    static = tuple((name, getattr(part, name)) for name in _hints(type(part)) if name not in traced)
    return [getattr(part, name) for name in traced], static


def _unflatten(cls: type[Part], static: tuple[Any, ...], values: Any) -> Part:
    part = object.__new__(cls)
    vars(part).update([*static, *zip(_traced(cls), values, strict=True)])
    return part

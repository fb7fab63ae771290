"""The base class of the parts of a method: views, transforms and learners."""

import copy
import dataclasses
import functools
import typing
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import jax

from fsljax.core.registry import Registry
from fsljax.core.settings import build, field_types

_Static = tuple[tuple[str, object], ...]  # The names and values of the settings that are not traced.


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
    def of(cls, values: Mapping[str, object]) -> Self:
        """Builds a part from settings as the user typed them or a file stored them, checking each value."""
        return build(cls, {**cls.defaults(), **values}, prefix=f"{cls.name}:")

    @classmethod
    def setting_names(cls) -> list[str]:
        return list(field_types(cls))

    @classmethod
    def is_text(cls, setting: str) -> bool:
        """Returns whether a setting is annotated as `str`."""
        return field_types(cls).get(setting) is str

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {name: getattr(cls, name) for name in field_types(cls) if hasattr(cls, name)}

    def replace(self, **values: object) -> Self:
        """Returns a copy with these attributes changed. The new values are not checked."""
        changed = copy.copy(self)
        vars(changed).update(values)
        return changed

    def describe(self) -> dict[str, Any]:
        """Returns the part's name and settings, as results and saved classifiers store them."""
        return {"name": self.name, **{name: getattr(self, name) for name in field_types(type(self))}}


@functools.cache
def _traced(cls: type) -> tuple[str, ...]:
    """Returns the names of the pytree's leaves: the float settings, then every base class's `traced`."""
    plain = typing.get_type_hints(cls)
    inherited = [name for base in cls.__mro__ for name in vars(base).get("traced", ())]
    return tuple(dict.fromkeys([*(name for name in field_types(cls) if plain[name] is float), *inherited]))


def _flatten(part: Part) -> tuple[list[object], _Static]:
    cls: type = type(part)
    traced = _traced(cls)
    static = tuple((name, getattr(part, name)) for name in field_types(cls) if name not in traced)
    return [getattr(part, name) for name in traced], static


def _unflatten(cls: type, static: _Static, values: Iterable[object]) -> Part:
    part: Part = object.__new__(cls)
    vars(part).update([*static, *zip(_traced(cls), values, strict=True)])
    return part

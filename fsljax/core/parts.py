"""The parts that a method is composed of: named functions whose keyword arguments are their settings."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

from fsljax.core.errors import UserError, check_choice
from fsljax.core.settings import convert


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """A way to view images, a feature transform or a classifier."""

    function: Callable[..., Any]
    implies: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Defaults for the other parts.
    reference: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # The authors' settings.
    needs_bank: bool = False
    transductive: bool = False
    normalizes: bool = True  # A classifier that scales its input to unit length itself.
    per_crop: bool = False  # A classifier that takes each crop, where others take the crops' mean.

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters.values()
        return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


@dataclasses.dataclass(frozen=True)
class Choice:
    """A part with a value for each of its settings."""

    name: str
    part: Part
    settings: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, name: str, part: Part, typed: list[str], reference: bool = False) -> "Choice":
        """`typed` holds "setting=value", or a bare value for the first setting."""
        values = part.defaults | (dict(part.reference) if reference else {})
        hints = typing.get_type_hints(part.function, include_extras=True)
        for item in typed:
            if not values:
                raise UserError(f"{name} has no settings, but was given {item!r}.")
            setting, _, text = item.rpartition("=")
            check_choice(f"setting of {name}", setting := setting or next(iter(values)), values)
            values[setting] = convert(f"{name}'s {setting}", text, hints[setting])
        return cls(name, part, tuple(values.items()))

    def __getitem__(self, setting: str) -> Any:
        return dict(self.settings)[setting]

    def __call__(self, *arguments: Any) -> Any:
        return self.part.function(*arguments, **dict(self.settings))

    def replace(self, **values: Any) -> "Choice":
        return dataclasses.replace(self, settings=tuple((k, values.get(k, v)) for k, v in self.settings))

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, **dict(self.settings)}

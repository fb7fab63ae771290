"""The parts that have names: learners, transforms, views, objectives and backbones, ours and users' alike."""

import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any, TypeVar

from fsljax.core.errors import UserError, check_choice

T = TypeVar("T")


class Registry(dict[str, T]):
    """One kind of part, by name. The base class of that kind holds it as `kinds`."""

    def __init__(self, kind: str):
        self.kind = kind

    def find(self, name: str) -> T:
        load_entry_points()
        try:
            check_choice(self.kind, name, self)
        except UserError as error:
            raise UserError(f"{error} For one of your own, give its file with --plugin.") from None
        return self[name]


def register(name: str) -> Callable[[T], T]:
    """Names a subclass of `Learner`, `Transform`, `Views`, `ObjectiveConfig` or `Backbone`."""

    def add(part: Any) -> Any:
        if not isinstance(getattr(part, "kinds", None), Registry):
            raise UserError(f"{name} must subclass Learner, Transform, Views, ObjectiveConfig or Backbone.")
        part.name, part.kinds[name] = name, part
        return part

    return add


@functools.cache
def load_entry_points() -> None:
    """Imports the modules that installed packages list in the group `fsljax.plugins`."""
    for entry in importlib.metadata.entry_points(group="fsljax.plugins"):
        entry.load()

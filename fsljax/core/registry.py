"""Registers learners, transforms, views, objectives and backbones by name."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from fsljax.core.errors import UserError, check_choice
from fsljax.core.plugins import load_entry_points
from fsljax.core.user_code import hash_code, is_ours

T = TypeVar("T")

_hashes: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


class Registry(dict[str, T]):
    """Maps names to the parts of one kind. The base class of that kind holds the registry as `kinds`."""

    def __init__(self, kind: str):
        self.kind = kind

    def __setitem__(self, name: str, part: T) -> None:
        # Either part may be registered first: a user's file can be imported before the built-in module.
        if name in self and is_ours(self[name]) != is_ours(part):
            raise UserError(f"fsljax has its own {self.kind} named {name!r}. Give yours another name.")
        if isinstance(part, type):
            code_fingerprint(part)  # Cache the hash now, while the file still holds the code that runs.
        super().__setitem__(name, part)

    def find(self, name: str) -> T:
        """Returns the part with this name, which may come from an installed plugin, or raises UserError."""
        load_entry_points()
        try:
            check_choice(self.kind, name, self)
        except UserError as error:
            raise UserError(f"{error} For one of your own, give its file with --plugin.") from None
        return self[name]


def register(name: str) -> Callable[[T], T]:
    """Returns a class decorator that makes a part available under `name`.

    The class must subclass `Learner`, `Transform`, `Views`, `ObjectiveConfig` or `Backbone`.
    """
    if not isinstance(name, str):
        raise UserError('register needs a name, as in @fsljax.register("mine").')

    def add(part: Any) -> Any:
        if not isinstance(getattr(part, "kinds", None), Registry):
            raise UserError(f"{name} must subclass Learner, Transform, Views, ObjectiveConfig or Backbone.")
        if dataclasses.is_dataclass(part) and "__dataclass_fields__" not in vars(part):
            part = dataclasses.dataclass(part, frozen=part.__dataclass_params__.frozen)  # type: ignore
        part.kinds[name] = part
        part.name = name
        return part

    return add


def code_fingerprint(part: object) -> str:
    """Returns a hash of the code of a user's part, given as a class or an instance, or "" for a built-in."""
    cls = part if isinstance(part, type) else type(part)
    if is_ours(cls):
        return ""
    if cls not in _hashes:
        _hashes[cls] = hash_code(cls)
    return _hashes[cls]

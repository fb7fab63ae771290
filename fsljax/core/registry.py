"""The parts that have names: learners, transforms, views, objectives and backbones, ours and users' alike."""

import dataclasses
import hashlib
import importlib
import importlib.metadata
import importlib.util
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from fsljax.core.errors import UserError, check_choice
from fsljax.core.user_code import hash_code, is_ours, mistakes_in

T = TypeVar("T")

_hashes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_plugins: dict[Path, tuple[bytes, ModuleType]] = {}
_importing = threading.RLock()
_entry_points_begun = False


class Registry(dict[str, T]):
    """One kind of part, by name. The base class of that kind holds it as `kinds`."""

    def __init__(self, kind: str):
        self.kind = kind

    def __setitem__(self, name: str, part: T) -> None:
        # Either may come first: a user's file can be imported before the module that holds our part.
        if name in self and is_ours(self[name]) != is_ours(part):
            raise UserError(f"fsljax has its own {self.kind} named {name!r}. Give yours another name.")
        if isinstance(part, type):
            code_fingerprint(part)  # Now, while the file still holds the code that runs.
        super().__setitem__(name, part)

    def find(self, name: str) -> T:
        load_entry_points()
        try:
            check_choice(self.kind, name, self)
        except UserError as error:
            raise UserError(f"{error} For one of your own, give its file with --plugin.") from None
        return self[name]


def register(name: str) -> Callable[[T], T]:
    """Names a subclass of `Learner`, `Transform`, `Views`, `ObjectiveConfig` or `Backbone`."""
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


def code_fingerprint(part: Any) -> str:
    """A hash of the code behind a user's part, given as a class or an instance. Empty for our own parts."""
    cls = part if isinstance(part, type) else type(part)
    if is_ours(cls):
        return ""
    if cls not in _hashes:
        _hashes[cls] = hash_code(cls)
    return _hashes[cls]


def load_plugin(path: str | os.PathLike[str]) -> ModuleType:
    """Imports a user's file, once unless it changes. It can import the files beside it."""
    file = Path(path).expanduser().resolve()
    if file.suffix != ".py" or not file.is_file():
        raise UserError(f"There is no Python file {os.fspath(path)}. A plugin's name ends in .py.")
    with _importing, mistakes_in(file):
        source = file.read_bytes()
        if file in _plugins and _plugins[file][0] == source:
            return _plugins[file][1]
        # Last, so that a user's `signal.py` hides nothing. Input processes inherit the path.
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))
        importlib.invalidate_caches()
        name = _module_name(file)
        if name in sys.modules and file not in _plugins:  # Another of the user's files has imported it.
            _plugins[file] = source, sys.modules[name]
        else:
            _execute(name, file, source)
        return _plugins[file][1]


def load_entry_points() -> None:
    """Imports the modules that installed packages list in the group `fsljax.plugins`."""
    global _entry_points_begun
    with _importing:
        if _entry_points_begun:  # Also while they load, since one of them may look a part up.
            return
        _entry_points_begun = True
        for entry in importlib.metadata.entry_points(group="fsljax.plugins"):
            try:
                importlib.import_module(entry.module)
            except Exception as error:  # One broken package must not stop work that does not need it.
                logging.getLogger(__name__).warning("Skipping the plugin %s: %r.", entry.value, error)


def _module_name(file: Path) -> str:
    """The name that `import` finds the file by, or a made-up one if that means another module."""
    if file.stem in sys.modules:
        origin = getattr(sys.modules[file.stem], "__file__", None)
    else:
        origin = file.stem.isidentifier() and getattr(importlib.util.find_spec(file.stem), "origin", None)
    if origin and Path(origin).resolve() == file:
        return file.stem
    return f"fsljax_plugin_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}"


def _execute(name: str, file: Path, source: bytes) -> None:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    _plugins[file] = source, module
    try:
        # Not through the loader, whose cached bytecode misses an edit within the same second.
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name], _plugins[file]
        raise
    if name != file.stem:  # Grain's processes could not import it, so they are sent its code.
        import cloudpickle

        cloudpickle.register_pickle_by_value(module)

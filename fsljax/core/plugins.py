"""Imports users' plugins: files that are named on a command line, and the modules of installed packages."""

import hashlib
import importlib
import importlib.metadata
import importlib.util
import logging
import os
import sys
import threading
from pathlib import Path
from types import ModuleType

from fsljax.core.errors import UserError
from fsljax.core.user_code import mistakes_in

_plugins: dict[Path, tuple[bytes, ModuleType]] = {}  # Each imported file's source and module.
_importing = threading.RLock()
_entry_points_begun = False


def load_plugin(path: str | os.PathLike[str]) -> ModuleType:
    """Imports a user's file, and again only if it has changed. The file may import the files beside it."""
    file = Path(path).expanduser().resolve()
    if file.suffix != ".py" or not file.is_file():
        raise UserError(f"There is no Python file {os.fspath(path)}. A plugin's name ends in .py.")
    with _importing, mistakes_in(file):
        source = file.read_bytes()
        if file in _plugins and _plugins[file][0] == source:
            return _plugins[file][1]
        # The folder goes last, so that a user's `signal.py` does not shadow the standard module. The input
        # pipeline's worker processes inherit the path.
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
        if _entry_points_begun:  # This also stops recursion, since a plugin may look up a part as it loads.
            return
        _entry_points_begun = True
        for entry in importlib.metadata.entry_points(group="fsljax.plugins"):
            try:
                importlib.import_module(entry.module)
            except Exception as error:  # One broken package must not stop work that does not need it.
                logging.getLogger(__name__).warning("Skipping the plugin %s: %r.", entry.value, error)


def _module_name(file: Path) -> str:
    """Returns the name under which `import` finds the file, or a generated name if there is none."""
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
        # This bypasses the loader, whose cached bytecode misses an edit made within the same second.
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name], _plugins[file]
        raise
    # Grain's workers cannot import a generated name, so they are sent the module's code.
    if name != file.stem:
        import cloudpickle

        cloudpickle.register_pickle_by_value(module)

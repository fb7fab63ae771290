"""Finds the source files of a user's part, to detect changes in them and to locate errors."""

import ast
import contextlib
import hashlib
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

from fsljax.core.errors import UserError


def is_ours(part: object) -> bool:
    """Returns whether `part` is defined in fsljax rather than in a user's code."""
    return getattr(part, "__module__", "").startswith("fsljax.")


def hash_code(part: object) -> str:
    """Hashes the file that defines `part` and the user's files that it imports, ignoring comments."""
    module = sys.modules.get(getattr(part, "__module__", ""))
    file = Path(getattr(module, "__file__", None) or "")
    if file.suffix == ".py" and file.is_file():
        trees = _imported(file, getattr(module, "__package__", None) or "").values()
        # `get_config` is left out: its settings are compared one by one, and some of them may change.
        code = [node for tree in trees if tree for node in tree.body]
        texts = [ast.unparse(node) for node in code if getattr(node, "name", "") != "get_config"]
    else:  # A notebook has no file.
        members = vars(part).values() if isinstance(part, type) else [part]
        texts = [_bytecode(member.__code__) for member in members if inspect.isfunction(member)]
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]


@contextlib.contextmanager
def mistakes_in(file: Path, passing: type[Exception] | tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turns an exception into a one-line UserError that says where in the user's files it arose.

    Exceptions of the types in `passing` propagate unchanged.
    """
    try:
        yield
    except passing:
        raise
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        if isinstance(error, SyntaxError):
            message = f"SyntaxError: {error.msg}"
        elif isinstance(error, UserError):
            message = str(error)
        raise UserError(f"{_last_place(error, file)}: {message}") from error


def where_raised(error: Exception, part: object) -> str:
    """Returns the last line of a user's part that `error` passed through, or else the part's class name."""
    file = getattr(sys.modules.get(type(part).__module__), "__file__", None)
    return _last_place(error, Path(file)) if file else type(part).__name__


def _last_place(error: Exception, file: Path) -> str:
    """Returns the last line that `error` passed through in `file` or in the user's files that it imports."""
    own = {str(path) for path in _imported(file)}
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno))
    return next((f"{name}, line {line}" for name, line in reversed(places) if name in own), str(file))


def _imported(file: Path, package: str = "") -> dict[Path, ast.Module | None]:
    """Parses `file` and all that it imports, directly or not, from its own folder or package.

    A file that cannot be parsed maps to None.
    """
    root = file.parents[len(package.split(".")) if package else 0]
    # The neighbours of an installed package are other people's libraries.
    installed = root in {Path(sysconfig.get_path(kind)) for kind in ("purelib", "stdlib")}
    scope = root / package.partition(".")[0] if package or not installed else file
    found: dict[Path, ast.Module | None] = {}
    waiting = [file]
    while waiting:
        path = waiting.pop()
        ours = path.is_relative_to(root / "fsljax")
        if path in found or ours or not path.is_relative_to(scope) or not path.is_file():
            continue
        found[path] = None
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            found[path] = tree = ast.parse(path.read_bytes())
            for name in _imported_names(tree, path.relative_to(root).parent.parts):
                for depth in range(1, len(name) + 1):
                    stem = root.joinpath(*name[:depth])
                    waiting += [stem.with_name(f"{stem.name}.py"), stem / "__init__.py"]
    return found


def _imported_names(tree: ast.Module, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yields the absolute dotted name of everything that `tree` imports, split at the dots."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ((*start, *module, alias.name) for alias in node.names)


def _bytecode(code: CodeType) -> str:
    constants = [_bytecode(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    return repr((code.co_code, code.co_names, constants))

"""Reads the tensors of a `torch.save` file, without PyTorch and without running anything that it names.

`torch.load(weights_only=True)` refuses Lightning's checkpoints, because their metadata names other classes.
Here every such class or function is replaced by one that does nothing.
"""

import collections
import io
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fsljax.core.errors import UserError

MAGIC = 0x1950A86A20F9469CFC6C  # The first value in a file of the format before PyTorch 1.6.
DTYPES: dict[str, Any] = {
    "BFloat16Storage": jnp.bfloat16,
    "BoolStorage": np.bool_,
    "ByteStorage": np.uint8,
    "CharStorage": np.int8,
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "IntStorage": np.int32,
    "LongStorage": np.int64,
    "ShortStorage": np.int16,
}

Allowed = Mapping[tuple[str, str], Any]  # What a pickle gets for a module and a name that it asks for.


class Inert(dict):
    """Stands in for any unknown class or function in a pickle, and ignores the calls that it receives."""

    def __init__(self, *args: Any, **kwargs: Any):
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "Inert":
        return self

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    __setstate__ = append = extend = add = __call__


class View(NamedTuple):
    """A tensor whose bytes are still to be read."""

    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Unpickler(pickle.Unpickler):
    """Loads tensors as `View`s and unknown objects as `Inert`, and records the dtype of each storage."""

    def __init__(self, file: IO[bytes], allowed: Allowed | None = None):
        super().__init__(file, encoding="latin1")
        self.allowed = allowed or {}
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in self.allowed:
            return self.allowed[module, name]
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *args: View(*args[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *args: tensor
        return name if module in ("torch", "torch.cuda") and name in DTYPES else Inert

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] != "storage":
            return Inert
        self.dtypes[reference[2]] = np.dtype(DTYPES[reference[1]])
        return reference[2]


def read_torch(path: Path) -> dict[str, dict[str, np.ndarray]]:
    """Returns the named tensors of each top-level entry. Tensors at the top level have the entry name ""."""
    content = load_torch(path)
    if isinstance(content, dict) and not content:  # An object of an unknown class is read as this.
        raise UserError(
            f"{path} holds no state dict. If it holds a whole model, whose code fsljax does not run, save "
            "the weights alone, with torch.save(model.state_dict(), FILE)."
        )
    entries = {**content, "": content} if isinstance(content, dict) else {"": {}}
    return {
        str(entry): {str(name): x for name, x in state.items() if isinstance(x, np.ndarray)}
        for entry, state in entries.items()
        if isinstance(state, dict)
    }


def load_torch(path: Path, allowed: Allowed | None = None) -> Any:
    """Returns a file's content, with a NumPy array for each tensor. The file may use what is `allowed`."""
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
            file.seek(0)
            content, storages = _read_zip(file, allowed) if zipped else _read_legacy(file, allowed)
        return _with_arrays(content, storages, {})
    except MemoryError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise UserError(f"{path} is not a PyTorch checkpoint, or is damaged. Is it a whole copy?") from error


def _read_zip(file: IO[bytes], allowed: Allowed | None) -> tuple[Any, dict[str, np.ndarray]]:
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]
        unpickler = Unpickler(io.BytesIO(archive.read(f"{root}/data.pkl")), allowed)
        content = unpickler.load()
        return content, {
            key: np.frombuffer(archive.read(f"{root}/data/{key}"), dtype)
            for key, dtype in unpickler.dtypes.items()
        }


def _read_legacy(file: IO[bytes], allowed: Allowed | None) -> tuple[Any, dict[str, np.ndarray]]:
    """Reads the format from before PyTorch 1.6.

    It has five pickles (magic number, version, platform, content and storage keys), followed by each storage.
    """
    if Unpickler(file).load() != MAGIC:
        raise ValueError("no magic number")
    for _ in range(2):
        Unpickler(file).load()
    unpickler = Unpickler(file, allowed)
    content, storages = unpickler.load(), {}
    for key in Unpickler(file).load():
        count, dtype = int.from_bytes(file.read(8), "little"), unpickler.dtypes[key]
        storages[key] = np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
    return content, storages


def _with_arrays(value: Any, storages: dict[str, np.ndarray], done: dict[int, Any]) -> Any:
    """Replaces each `View` in nested dicts, lists and tuples. `done` has the results so far, by `id`.

    A container that is reached twice, or that holds itself, is converted once.
    """
    if isinstance(value, View):
        return _array(value, storages)
    if id(value) not in done:
        done[id(value)] = value
        if isinstance(value, dict):
            done[id(value)] = {key: _with_arrays(x, storages, done) for key, x in value.items()}
        elif type(value) in (list, tuple):
            done[id(value)] = type(value)(_with_arrays(x, storages, done) for x in value)
    return done[id(value)]


def _array(view: View, storages: dict[str, np.ndarray]) -> np.ndarray:
    flat = storages[view.storage]
    strides = [stride * flat.itemsize for stride in view.strides]
    # Unlike `as_strided`, this constructor refuses a view that reaches outside its storage.
    return np.ndarray(view.shape, flat.dtype, flat.view(np.uint8), view.offset * flat.itemsize, strides)

"""Reads users' pickles without running any code that they name, apart from a short list of safe functions."""

import collections
import pickle
from typing import Any

import numpy as np
from etils import epath
from numpy._core import multiarray, numeric

from fsljax.core.errors import UserError
from fsljax.core.storage import locate
from fsljax.data.downloads import check_download


def _latin1(text: str = "", encoding: str = "latin1") -> bytes:
    """Replaces `codecs.encode` and `bytes`, with which protocols 0 to 2 store bytes.

    The real `codecs.encode` would import whatever codec the pickle names.
    """
    return text.encode("latin1")


def _plain_dtype(*arguments: Any) -> np.dtype:
    dtype = np.dtype(*arguments)
    if dtype.kind == "V":
        raise _Refused("a structured array")
    return dtype


def _array_type(*arguments: Any) -> None:
    """Replaces `np.ndarray`, which a pickle could call to read raw bytes as object pointers."""
    raise _Refused("a call of numpy.ndarray")


def _empty_array(*arguments: Any) -> np.ndarray:
    """Replaces NumPy's `_reconstruct`. The pickled state that follows sets the shape, dtype and values."""
    return np.empty(0, np.int8)


_CONTAINERS = (list, tuple, dict, set, frozenset, int, float, complex, bytearray)
_NUMPY = {
    ("multiarray", "_reconstruct"): _empty_array,
    ("multiarray", "scalar"): multiarray.scalar,  # type: ignore[attr-defined]
    ("numeric", "_frombuffer"): numeric._frombuffer,  # type: ignore[attr-defined]
}
ALLOWED = {
    **{(module, kind.__name__): kind for module in ("builtins", "__builtin__") for kind in _CONTAINERS},
    **{(module, "bytes"): _latin1 for module in ("builtins", "__builtin__")},
    **{
        (f"numpy.{core}.{module}", name): function
        for core in ("core", "_core")  # NumPy 1 and 2.
        for (module, name), function in _NUMPY.items()
    },
    ("_codecs", "encode"): _latin1,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("collections", "defaultdict"): collections.defaultdict,
    ("numpy", "dtype"): _plain_dtype,
    ("numpy", "ndarray"): _array_type,
}


class _Refused(pickle.UnpicklingError):
    pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in ALLOWED:
            raise _Refused(f"{module}.{name}")
        return ALLOWED[module, name]


def load_pickle(path: epath.PathLike) -> Any:
    """Loads a Python 2 or 3 pickle of NumPy arrays and plain containers, and refuses anything else."""
    check_download(path)
    try:
        with locate(path).open("rb") as file:
            return _Unpickler(file, encoding="latin1").load()
    except _Refused as error:
        raise UserError(
            f"Refusing to load {path}: it holds {error}, and a pickle can run code. "
            "Save it again with only NumPy arrays, lists and dicts."
        ) from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(
            f"{path} is damaged, or is not a pickle ({error}). Download or save it again."
        ) from error

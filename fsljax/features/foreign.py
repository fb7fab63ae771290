"""Reads the features that other programs save: npz, HDF5, pickles, PyTorch's files and Parquet."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate
from fsljax.data import pickles
from fsljax.data.labels import parquet_tables
from fsljax.features.stored import Features
from fsljax.weights.torch_file import load_torch

if TYPE_CHECKING:
    import pyarrow

_PARQUET = ".parquet", ".parquet.gzip", ".parquet.gz"
# The names that an entry may have. Those of a later tuple count only if none of an earlier one is present.
_FEATURE_NAMES = (
    ("features", "vectors", "embeddings", "feats", "all_feats", "x"),
    ("embedding", "feature", "vector", "feat"),
)
_LABEL_NAMES = (
    ("labels", "targets", "all_labels", "y"),
    ("class_name", "label", "target", "class"),
)
_NEEDS = "It needs `features` [image, dim] and `labels` [image]."


class _Labelled(NamedTuple):
    """A file's features and labels as it stores them: as arrays, or as lists of arrays or numbers."""

    vectors: Any
    labels: Any


def is_foreign(file: epath.Path) -> bool:
    """Returns whether a file is of a type that `read_foreign` reads. A Parquet file of images is not."""
    reader = _reader(file)
    if reader is not _read_parquet or not storage.exists(file):
        return reader is not None
    with parquet_tables.opened(file) as parquet:
        return not any(map(parquet_tables.holds_images, parquet.schema_arrow))


def read_foreign(file: epath.Path, name: str) -> Features | None:
    """Reads a file by its ending, or returns None for any other ending. Messages call the features `name`."""
    reader = _reader(file)
    return _features(reader(file), file, name) if reader else None


def from_named_arrays(stored: Mapping[str, Any], file: epath.Path, name: str) -> Features:
    """Finds the features and the labels among the arrays that a plain `np.savez` wrote."""
    return _features(_named(file, stored), file, name)


def _reader(file: epath.Path) -> Callable[[epath.Path], _Labelled] | None:
    readers = {
        (".h5", ".hdf5"): _read_hdf5,
        (".plk", ".pkl", ".pickle"): _read_pickle,
        (".pt", ".pth"): _read_torch,
        _PARQUET: _read_parquet,
    }
    return next((read for endings, read in readers.items() if file.name.lower().endswith(endings)), None)


def _features(found: _Labelled, file: epath.Path, name: str) -> Features:
    """Checks a file's features and labels, and numbers the classes in the order in which they first occur."""
    try:
        vectors, labels = np.asarray(found.vectors), np.asarray(found.labels)
    except ValueError as error:
        raise UserError(f"The features or labels in {file} differ in their sizes. {_NEEDS}") from error
    if vectors.ndim == 4 and vectors.shape[2:] == (1, 1):  # A pooling layer's output, before it is flattened.
        vectors = vectors[:, :, 0, 0]
    numeric = np.can_cast(vectors.dtype, np.float64, "same_kind")
    if not numeric or vectors.ndim not in (2, 3) or labels.size != len(vectors):
        raise UserError(
            f"{file} needs numeric features [image, dim] and one label for each image, but its shapes are "
            f"{vectors.shape} and {labels.shape}."
        )
    if vectors.ndim == 3 and vectors.dtype == np.uint8:
        raise UserError(f"{file} holds bytes of shape {vectors.shape}, which look like images, not features.")
    labels = labels.ravel()
    if labels.dtype.hasobject and any(label is None or isinstance(label, dict) for label in labels):
        raise UserError(f"{file} lacks a label for some images. Remove those, or label them.")
    if labels.dtype.kind == "f" and np.isnan(labels).any():
        raise UserError(f"{file} has NaN as the label of some images. Remove those, or label them.")
    labels = labels.astype(str) if labels.dtype.hasobject else labels
    classes, first, indices = np.unique(labels, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return Features.of(
        vectors=vectors[:, None] if vectors.ndim == 2 else vectors,
        labels=np.argsort(order)[indices],
        classes=[str(label) for label in classes[order]],
        name=name,
    )


def _matching(entries: Mapping[str, Any] | list[str], names: tuple[tuple[str, ...], ...]) -> list[str]:
    matches = ([entry for entry in entries if entry.lower() in own] for own in names)
    return next(filter(None, matches), [])


def _named(file: epath.Path, stored: Mapping[str, Any]) -> _Labelled:
    """Finds the features and the labels among a file's entries, by their names."""
    found = {"features": _matching(stored, _FEATURE_NAMES), "labels": _matching(stored, _LABEL_NAMES)}
    if len(found["labels"]) == 2 and _same_classes(*(stored[entry] for entry in found["labels"])):
        found["labels"] = [min(found["labels"], key=lambda entry: entry.lower() != "class_name")]
    for kind, entries in found.items():
        if len(entries) != 1:
            raise UserError(
                f"{file} has the entries {abbreviate(list(stored), 12) or '(none)'}: its {kind} are "
                f"{'ambiguous' if entries else 'missing'}. {_NEEDS}"
            )
    vectors, labels = stored[found["features"][0]], stored[found["labels"][0]]
    counts = np.ravel(stored.get("count", ()))
    if len(counts) == 1 and counts.dtype.kind in "iuf":  # In CloserLook's files, later rows are padding.
        vectors, labels = np.atleast_1d(vectors)[: int(counts[0])], np.ravel(labels)[: int(counts[0])]
    return _Labelled(vectors=vectors, labels=labels)


def _same_classes(a: Any, b: Any) -> bool:
    """Returns whether two columns, such as a class's number and its name, group the images alike."""
    a, b = (list(map(str, np.asarray(column, object).ravel())) for column in (a, b))
    return len(a) == len(b) and len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))


def _of_objects(file: epath.Path, content: object) -> _Labelled:
    """Interprets a dict of named arrays, a dict from each class to its vectors, or a pair."""
    try:
        if isinstance(content, dict):
            entries = {str(key): value for key, value in content.items()}
            if _has_named_arrays(entries):
                return _named(file, entries)
            classes = {label: np.asarray(rows, np.float32) for label, rows in content.items() if len(rows)}
            labels = np.repeat(list(classes), [len(rows) for rows in classes.values()])
            if (vectors := np.concatenate(list(classes.values()))).ndim > 1:
                return _Labelled(vectors=vectors, labels=labels)
        elif isinstance(content, list | tuple) and len(content) == 2:
            first, second = map(np.asarray, content)
            return _Labelled(vectors=second, labels=first) if first.ndim < 2 else _Labelled(first, second)
    except UserError:
        raise
    except (TypeError, ValueError):
        pass  # The message below says what is expected.
    raise UserError(
        f"{file} holds neither a dict with `features` and `labels`, a dict from each label to vectors of one "
        "width, nor a pair (features, labels). If it holds images, give its folder. If it holds a model's "
        "weights, give it as the --backbone."
    )


def _has_named_arrays(entries: Mapping[str, Any]) -> bool:
    """Returns whether a dict's keys name arrays, and not classes. Letters may be the names of classes."""
    features, labels = _matching(entries, _FEATURE_NAMES), _matching(entries, _LABEL_NAMES)
    if features and [entry.lower() for entry in features] != ["x"]:
        return True
    return any(np.squeeze(entries[entry]).ndim == 1 for entry in labels)


def _read_pickle(file: epath.Path) -> _Labelled:
    return _of_objects(file, pickles.load_pickle(file))


def _read_torch(file: epath.Path) -> _Labelled:
    # Labels are often saved as NumPy arrays beside the tensors.
    return _of_objects(file, load_torch(storage.local_copy(file), pickles.ALLOWED))


def _read_hdf5(file: epath.Path) -> _Labelled:
    import h5py

    with storage.reading(file) as stream:
        try:
            with h5py.File(stream) as stored:
                found = _named(file, stored)
                return _Labelled(vectors=np.asarray(found.vectors), labels=np.asarray(found.labels))
        except OSError as error:
            raise UserError(f"{file} is damaged, or is not an HDF5 file.") from error


def _read_parquet(file: epath.Path) -> _Labelled:
    """Reads a list of numbers and a label from each row, as in easyfsl's `embedding` and `class_name`."""
    with parquet_tables.opened(file) as parquet:
        titles = parquet.schema_arrow.names
        table = parquet.read(_matching(titles, _FEATURE_NAMES) + _matching(titles, _LABEL_NAMES))
    columns: dict[str, Any] = dict.fromkeys(titles)  # The other columns only appear in messages.
    columns |= {title: _as_array(table[title], file) for title in table.column_names}
    return _named(file, columns)


def _as_array(column: "pyarrow.ChunkedArray", file: epath.Path) -> np.ndarray:
    """Converts a column, which may hold lists, without making a Python object of each number."""
    from pyarrow import compute

    shape = [len(column)]
    while "list<" in str(column.type).partition(":")[0]:
        lengths = compute.list_value_length(column).unique().to_pylist()
        if len(lengths) != 1 or None in lengths:
            raise UserError(f"The features in {file} are missing or differ in their sizes. {_NEEDS}")
        shape += lengths
        column = compute.list_flatten(column)
    # A dictionary, which is how pandas stores categories, would turn a missing label into another.
    if hasattr(column.type, "value_type"):
        column = column.cast(column.type.value_type)
    return column.to_numpy().reshape(shape)

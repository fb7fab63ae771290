"""Reads and writes feature files: fsljax's own npz, and the pickles and HDF5 files that other code writes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.data.pickles import load_pickle
from fsljax.features.stored import Features
from fsljax.learners import Rows

_HDF5, _PICKLE = (".h5", ".hdf5"), (".plk", ".pkl", ".pickle")
_KEYS = {
    "features": ("features", "vectors", "embeddings", "feats", "all_feats", "x"),
    "labels": ("labels", "targets", "all_labels", "y"),
}


def save_features(features: Features, path: epath.PathLike) -> None:
    header = {"classes": list(features.classes), "names": list(features.names), "origin": features.origin}
    arrays = {
        "labels": features.labels,
        "digests": features.digests,
        "groups": features.groups,
        **features.rows.arrays(),
    }
    storage.write_arrays(path, "features", header, **{k: v for k, v in arrays.items() if v is not None})


def is_feature_file(path: str) -> bool:
    file = storage.locate(path)
    return file.suffix.lower() in (".npz", *_HDF5, *_PICKLE) and not storage.is_dir(file)


def load_features(path: epath.PathLike) -> Features:
    """Reads a file from `save_features`, or another program's npz, pickle or HDF5 file of features."""
    file = storage.locate(path)
    if not storage.exists(file):
        raise UserError(f"There is no feature file {path}.")
    readers = dict.fromkeys(_HDF5, _read_hdf5) | dict.fromkeys(_PICKLE, _read_pickle)
    read_foreign = readers.get(file.suffix.lower(), _read_plain_npz)
    foreign = read_foreign(file)
    if foreign:
        vectors, labels = foreign
        # Classes keep the file's order.
        names, first, labels = np.unique(labels, return_index=True, return_inverse=True)
        order = np.argsort(first)
        vectors = vectors[:, None] if vectors.ndim == 2 else vectors
        return Features.of(vectors, np.argsort(order)[labels], [str(n) for n in names[order]], name=str(path))
    header, arrays = storage.read_arrays(file, "features")
    return Features(
        rows=Rows.from_arrays(arrays),
        classes=header["classes"],
        names=header["names"],
        name=str(path),
        origin=header["origin"],
        labels=arrays["labels"],
        digests=arrays.get("digests"),
        groups=arrays.get("groups"),
    )


def _read_plain_npz(file: epath.Path) -> tuple[np.ndarray, np.ndarray] | None:
    """Reads a file from a plain `np.savez`. Returns None for one of fsljax's own, which has a header."""
    stored = storage.read_npz(file, "features")
    return None if "header" in stored else _named_arrays(file, stored)


def _named_arrays(file: epath.Path, stored: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Finds the features and the labels among a file's entries, by the names in `_KEYS`."""
    found = {kind: [key for key in stored if key.lower() in keys] for kind, keys in _KEYS.items()}
    for kind, keys in found.items():
        if len(keys) != 1:
            raise UserError(
                f"{file} has the entries {', '.join(stored) or '(none)'}: its {kind} are "
                f"{'ambiguous' if keys else 'missing'}. "
                "It needs `features` [image, dim] and `labels` [image]."
            )
    vectors, labels = (np.asarray(stored[key]) for (key,) in found.values())
    if vectors.dtype.kind not in "fiub" or labels.size != len(np.atleast_1d(vectors)):
        raise UserError(
            f"{file} needs numeric features [image, dim] and one label for each image, but its shapes are "
            f"{vectors.shape} and {labels.shape}."
        )
    counts = np.ravel(stored.get("count", ()))
    count = int(counts[0]) if len(counts) == 1 else None  # In CloserLook's files, later rows are padding.
    return vectors[:count].astype(np.float32), labels.ravel()[:count]


def _read_pickle(file: epath.Path) -> tuple[np.ndarray, np.ndarray]:
    content = load_pickle(file)
    if isinstance(content, dict) and any(str(key).lower() in _KEYS["features"][:-1] for key in content):
        return _named_arrays(file, {str(key): value for key, value in content.items()})
    try:
        if isinstance(content, dict):
            classes = {label: np.asarray(rows, np.float32) for label, rows in content.items() if len(rows)}
            labels = np.repeat(list(classes), [len(rows) for rows in classes.values()])
            return np.concatenate(list(classes.values())), labels
        vectors, labels = content
        return np.asarray(vectors, np.float32), np.asarray(labels).ravel()
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{file} holds neither a dict from each label to vectors of one width, nor a pair "
            "(features, labels). If it holds images, give its folder."
        ) from error


def _read_hdf5(file: epath.Path) -> tuple[np.ndarray, np.ndarray]:
    import h5py

    with storage.reading(file) as stream:
        try:
            with h5py.File(stream) as stored:
                return _named_arrays(file, stored)
        except OSError as error:
            raise UserError(f"{file} is damaged, or is not an HDF5 file.") from error

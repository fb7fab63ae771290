"""Reads and writes feature files: fsljax's own npz, and the pickles and HDF5 files that other code writes."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Float, Int

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.data.pickles import load_pickle
from fsljax.learners import Rows

_HDF5, _PICKLE = (".h5", ".hdf5"), (".plk", ".pkl", ".pickle")
_KEYS = {
    "features": ("features", "vectors", "embeddings", "feats", "all_feats", "x"),
    "labels": ("labels", "targets", "all_labels", "y"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Features:
    """Raw features of labelled images. They can be evaluated with no images and no backbone."""

    vectors: Float[np.ndarray, "image view dim"]
    labels: Int[np.ndarray, " image"]
    classes: Sequence[str]
    names: Sequence[str] = ()  # The images' names, where known.
    name: str = "the features"  # What messages call these features.
    # What made the features, where known: `backbone`, `weights` (its fingerprint), `views`, `split`...
    origin: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    digests: np.ndarray | None = None  # A hash of each image's content, where known.
    # Any boxes, readouts and pixels, under the names that `Rows.arrays` gives them.
    more: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.vectors.ndim != 3 or 0 in self.vectors.shape or self.labels.shape != self.vectors.shape[:1]:
            raise UserError(
                f"{self.name}: expected features [image, view, dim] and one label for each image, "
                f"but the shapes are {self.vectors.shape} and {self.labels.shape}."
            )
        bad = np.flatnonzero(~np.isfinite(self.vectors.sum((1, 2), np.float32)))
        if len(bad):
            first = self.names[bad[0]] if len(self.names) else f"row {bad[0]}"
            raise UserError(
                f"{self.name}: NaN or infinite features in {len(bad)} of the images, first in {first}. "
                "Check the backbone's weights, and extract them again."
            )

    @property
    def dim(self) -> int:
        return self.vectors.shape[-1]

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(self.vectors).data)
        digest.update(self.labels.astype("<i4").tobytes())
        return digest.hexdigest()[:16]

    @functools.cached_property
    def rows(self) -> Rows:
        return Rows.from_arrays({**self.more, "vectors": np.asarray(self.vectors, np.float32)})

    @functools.cached_property
    def copies(self) -> np.ndarray:
        """A value for each image, which is equal for copies of one image.

        It is the image's digest if that is recorded, and otherwise a hash of the feature of its first view.
        """
        if self.digests is not None:
            return self.digests
        bits = np.ascontiguousarray(self.vectors[:, 0], np.float32).view(np.uint32)
        return np.einsum(
            "id,d->i", bits, np.random.default_rng(0).integers(2**63, size=self.dim, dtype=np.uint64)
        )

    @property
    def views(self) -> dict[str, Any]:
        return dict(self.origin.get("views", {"name": "stored", "count": self.vectors.shape[1]}))

    def narrowed(self, asked: Mapping[str, Any]) -> "Features":
        """Returns only the views that a method asks for. Raises `UserError` if they are not stored.

        A request for fewer crops gets the first ones, which are those that drawing fewer would have given.
        """
        count = self.vectors.shape[1]
        stored = {**self.origin.get("views", {"name": "crops" if count > 1 else "center", "count": count})}
        # The readouts are means over all of the views, so they cannot be narrowed.
        fewer = asked.get("count", count) < count and not self.rows.readouts
        if fewer:
            stored["count"] = asked["count"]
        if stored.get("size") == 0:  # A size of 0 means the backbone's own.
            stored["size"] = self.origin["image_size"]
        if any(stored.get(k, v) != v for k, v in asked.items() if (k, v) != ("size", 0)):
            held, wanted = (
                ":".join([views["name"], *(f"{k}={views[k]}" for k in asked if k != "name" and k in views)])
                for views in (stored, asked)
            )
            raise UserError(
                f"{self.name} holds the views `{held}`, {count} an image, not `{wanted}`. "
                f"Extract those with `fsljax features --views {wanted}`."
            )
        if not fewer:
            return self
        origin = {**self.origin, "views": self.views | {"count": asked["count"]}}
        more = {name: x[:, : asked["count"]] if name == "boxes" else x for name, x in self.more.items()}
        return dataclasses.replace(self, vectors=self.vectors[:, : asked["count"]], origin=origin, more=more)


def save_features(features: Features, path: epath.PathLike) -> None:
    header = {"classes": list(features.classes), "names": list(features.names), "origin": features.origin}
    arrays = {
        "vectors": features.vectors,
        "labels": features.labels,
        "digests": features.digests,
        **features.more,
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
        return Features(vectors, np.argsort(order)[labels], [str(n) for n in names[order]], name=str(path))
    header, arrays = storage.read_arrays(file, "features")
    more = {name: array for name, array in arrays.items() if name not in ("vectors", "labels", "digests")}
    return Features(
        classes=header["classes"],
        names=header["names"],
        name=str(path),
        origin=header["origin"],
        vectors=arrays["vectors"],
        labels=arrays["labels"],
        digests=arrays.get("digests"),
        more=more,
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

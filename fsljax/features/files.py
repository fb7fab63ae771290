"""Feature files: our own npz, and the pickles and HDF5 files that the field passes around."""

import contextlib
import dataclasses
import functools
import hashlib
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Float, Int

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.core.parts import Choice
from fsljax.data.pickles import load_pickle

_HDF5, _PICKLE = (".h5", ".hdf5"), (".plk", ".pkl", ".pickle")


@dataclasses.dataclass(frozen=True, eq=False)
class Features:
    """Raw features of labelled images. They can be evaluated with no images and no backbone."""

    vectors: Float[np.ndarray, "image view dim"]
    labels: Int[np.ndarray, " image"]
    classes: Sequence[str]
    names: Sequence[str] = ()  # Of the images, where known.
    name: str = "the features"
    # What they were made from, where known: `backbone`, `weights` (its fingerprint), `views`, `split`...
    origin: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.vectors.ndim != 3 or 0 in self.vectors.shape or self.labels.shape != self.vectors.shape[:1]:
            raise UserError(
                f"{self.name}: expected features [image, view, dim] and one label for each image, "
                f"but the shapes are {self.vectors.shape} and {self.labels.shape}."
            )
        if len(bad := np.flatnonzero(~np.isfinite(self.vectors.sum((1, 2))))):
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

    def check_views(self, views: Choice) -> None:
        """A plain `center`, the default, stands for whichever views the file holds."""
        count = self.vectors.shape[1]
        stored = self.origin.get("views", {"name": "crops" if count > 1 else "center", "count": count})
        typed = {name: value for name, value in views.settings if value != views.part.defaults[name]}
        if views.name not in ("center", stored["name"]) or any(
            stored.get(k, v) != v for k, v in typed.items()
        ):
            wanted = ":".join([views.name, *(f"{name}={value}" for name, value in typed.items())])
            raise UserError(
                f"{self.name} holds the views `{stored['name']}`, {count} an image, not `{wanted}`. "
                f"Extract those with `fsljax features --views {wanted}`."
            )


def save_features(features: Features, path: epath.PathLike) -> None:
    header = {"classes": list(features.classes), "names": list(features.names), "origin": features.origin}
    storage.write_arrays(path, "features", header, vectors=features.vectors, labels=features.labels)


def is_feature_file(path: str) -> bool:
    file = storage.locate(path)
    return file.suffix.lower() in (".npz", *_HDF5, *_PICKLE) and not file.is_dir()


def load_features(path: epath.PathLike) -> Features:
    file = storage.locate(path)
    if not file.is_file():
        raise UserError(f"There is no feature file {path}.")
    readers = dict.fromkeys(_HDF5, _read_hdf5) | dict.fromkeys(_PICKLE, _read_pickle)
    if foreign := readers.get(file.suffix.lower(), _read_plain_npz)(file):
        vectors, labels = foreign
        # Classes keep the file's order.
        names, first, labels = np.unique(labels, return_index=True, return_inverse=True)
        order = np.argsort(first)
        vectors = vectors[:, None] if vectors.ndim == 2 else vectors
        return Features(vectors, np.argsort(order)[labels], [str(n) for n in names[order]], name=str(path))
    header, arrays = storage.read_arrays(file, "features")
    stored = header["classes"], header["names"], str(path), header["origin"]
    return Features(arrays["vectors"], arrays["labels"], *stored)


def _read_plain_npz(file: epath.Path) -> tuple[np.ndarray, np.ndarray] | None:
    """From `np.savez(file, vectors=..., labels=...)`. Any other npz is left to our own reader."""
    with contextlib.suppress(ValueError, EOFError, zipfile.BadZipFile), file.open("rb") as stream:
        stored = np.lib.npyio.NpzFile(stream)
        if "header" not in stored and {"vectors", "labels"} <= set(stored):
            return stored["vectors"].astype(np.float32), stored["labels"]
    return None


def _read_pickle(file: epath.Path) -> tuple[np.ndarray, np.ndarray]:
    content = load_pickle(file)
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

    try:
        with file.open("rb") as stream, h5py.File(stream) as stored:
            count = int(np.ravel(stored["count"])[0]) if "count" in stored else None  # Then comes padding.
            return stored["all_feats"][:count].astype(np.float32), stored["all_labels"][:count]
    except (OSError, KeyError) as error:
        raise UserError(f"{file} is not an HDF5 file with `all_feats` and `all_labels`.") from error

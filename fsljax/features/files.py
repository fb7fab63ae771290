"""Reads and writes fsljax's own feature files, and passes other programs' files to `foreign`."""

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.features import foreign
from fsljax.features.stored import Features
from fsljax.learners import Rows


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
    return not storage.is_dir(file) and (file.suffix.lower() == ".npz" or foreign.is_foreign(file))


def load_features(path: epath.PathLike) -> Features:
    """Reads a file from `save_features`, or a file of features that another program saved."""
    file = storage.locate(path)
    if not storage.exists(file):
        raise UserError(f"There is no feature file {path}.")
    if features := foreign.read_foreign(file, name=str(path)):
        return features
    stored = storage.read_npz(file, "features")
    if "header" not in stored:
        return foreign.from_named_arrays(stored, file, name=str(path))
    header, arrays = storage.checked_arrays(stored, file, "features")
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

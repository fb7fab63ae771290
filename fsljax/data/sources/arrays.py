"""Reads pickles and npz files of pixels, the usual form of miniImageNet, tieredImageNet and CIFAR-FS."""

import dataclasses
import logging
import re
import threading
import zipfile
import zlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from etils import epath

from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate
from fsljax.data.dataset import Dataset, ImageSet, Records
from fsljax.data.downloads import check_download
from fsljax.data.layout import Layout
from fsljax.data.naming import by_split, kept_apart
from fsljax.data.pickles import load_pickle
from fsljax.data.pixels.images import decode
from fsljax.data.tree import Tree

logger = logging.getLogger(__name__)

_FILE = re.compile(r"(?P<stem>.*?(?P<split>[a-z]+))(_images(_png)?)?\.(pickle|pkl|npz)", re.IGNORECASE)
_IMAGES = ("data", "image_data", "images")
_LABELS = ("labels", "label_specific", "targets")
_LOADING = threading.Lock()


def read(tree: Tree, layout: Layout) -> Dataset | None:
    """Reads the array files in the root that are named after splits.

    Returns None if there are no such files, or if they are unusable and there are also folders of images.
    """
    root, files = tree.root, tree.others_in()
    matches = {
        file: match
        for file in files
        if (match := _FILE.fullmatch(file))
        and not re.search("train_phase_(val|test)", file)  # Held-out images of the base classes.
        and not (file.endswith("_png.pkl") and file.replace("_png.pkl", ".npz") in files)
    }
    found = by_split({file: match["split"] for file, match in matches.items()}, root)
    if not found:
        return None
    has_folders = any(files for folder, files in tree.items() if folder)
    try:
        splits = {
            split: _read_split(root / file, matches[file]["stem"], split) for split, file in found.items()
        }
        if has_folders:
            next(iter(splits.values())).open(0)
    except UserError:
        if has_folders:  # The arrays are probably features that someone left beside the image folders.
            return None
        raise
    form = f"arrays in {', '.join(found.values())}"
    if has_folders:
        logger.warning("Reading the %s, not the image folders in %s. --labels none reads those.", form, root)
    return Dataset(str(root), form, splits)


def _read_split(path: epath.Path, stem: str, split: str) -> ImageSet:
    separate_labels = path.stem != stem  # tieredImageNet keeps its labels in a second file.
    label_path = path.with_name(f"{stem}_labels.pkl") if separate_labels else path
    if label_path.suffix == ".npz":
        content = _load_npz(path, _LABELS)
        _pick(content, _IMAGES, path)
    else:
        content = _as_dict(load_pickle(label_path), label_path)
    try:
        classes = _class_names(content, split, label_path)
    except UserError:
        raise
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The labels in {label_path} do not give one class to each image: {error}."
        ) from error

    records: Records
    if path.suffix == ".npz":
        records = _NpzImages(path, len(classes))
    elif path.stem.endswith("_png"):
        records = _OpenCvPngs(load_pickle(path), path.name)
    else:
        holder = _as_dict(load_pickle(path), path) if separate_labels else content
        records = _pixels(_pick(holder, _IMAGES, path), path)
    _check_count(len(records), len(classes), path)
    return ImageSet.build([f"{split}/{index:06d}" for index in range(len(classes))], classes, records)


def _class_names(content: dict[str, Any], split: str, path: epath.Path) -> list[str]:
    """Returns each image's class name, from whichever of the known entries `content` has."""
    if "class_dict" in content:
        owners = {int(i): _text(name) for name, indices in content["class_dict"].items() for i in indices}
        return [owners[index] for index in range(len(owners))]
    labels = np.asarray(_pick(content, _LABELS, path))
    if labels.size != len(labels):
        raise ValueError(f"they have shape {labels.shape}")
    if labels.dtype.kind in "SUO":
        return [_text(label) for label in labels.ravel()]
    names = dict(enumerate(content.get("label_specific_str", ())))
    names |= {label: name for name, label in content.get("catname2label", {}).items()}
    names = kept_apart({label: _text(name) for label, name in names.items()})
    # Numbers often restart from 0 in each split, so an unnamed class gets its split's name as a prefix.
    return [names.get(label) or f"{split}-{label:03d}" for label in labels.ravel().astype(int).tolist()]


@dataclasses.dataclass
class _NpzImages:
    """The images of an npz file, loaded on first use.

    Loading waits because tieredImageNet's base split is 9.5 GB, and evaluation may not need that split.
    """

    path: epath.Path
    count: int
    _pixels: np.ndarray | None = None

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> np.ndarray:
        with _LOADING:
            if self._pixels is None:
                pixels = _pixels(_pick(_load_npz(self.path, _IMAGES), _IMAGES, self.path), self.path)
                _check_count(len(pixels), self.count, self.path)
                self._pixels = pixels
        return self._pixels[index]

    def __reduce__(self) -> tuple[type, tuple[epath.Path, int]]:
        return _NpzImages, (self.path, self.count)


@dataclasses.dataclass(frozen=True)
class _OpenCvPngs:
    """PNGs that are decoded in OpenCV's channel order, the reverse of Pillow's, to match the npz form."""

    pngs: Sequence[np.ndarray]
    file: str

    def __len__(self) -> int:
        return len(self.pngs)

    def __getitem__(self, index: int) -> np.ndarray:
        return np.asarray(decode(bytes(self.pngs[index]), f"{index} of {self.file}"))[..., ::-1]


def _load_npz(path: epath.Path, keys: Collection[str]) -> dict[str, Any]:
    """Loads the entries named in `keys`. The file's other entries are listed with the value None."""
    check_download(path)
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            return {key: stored[key] if key in keys else None for key in stored.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read {path} as an npz file of plain arrays: {error}.") from error


def _as_dict(content: Any, path: epath.Path) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}. Expected a dict of images and labels.")
    return {_text(key): value for key, value in content.items()}


def _pick(content: dict[str, Any], keys: Sequence[str], path: epath.Path) -> Any:
    """Returns the value of the first of `keys` that `content` has."""
    for key in keys:
        if key in content:
            return content[key]
    raise UserError(
        f"{path} needs an entry {' or '.join(keys)}, but has {abbreviate(list(content)) or 'none'}."
    )


def _pixels(stored: Any, path: epath.Path) -> np.ndarray:
    """Checks that `stored` is an array of images, and returns it with any channel axis last."""
    try:
        pixels = np.asarray(stored)
    except ValueError as error:
        raise UserError(f"The images in {path} differ in size. Save them as class folders.") from error
    if pixels.ndim == 4 and pixels.shape[1] in (1, 3) and pixels.shape[3] > 4:
        pixels = np.moveaxis(pixels, 1, -1)
    if pixels.dtype.kind not in "uif" or pixels.ndim < 3 or pixels.shape[3:] not in ((), (1,), (3,), (4,)):
        found = f"{pixels.dtype} {list(pixels.shape)}"
        raise UserError(f"{path} holds {found}. Expected numbers [image, height, width, 3].")
    return pixels


def _check_count(images: int, labels: int, path: epath.Path) -> None:
    if images != labels or not images:
        raise UserError(f"{path} has {images:,} images, with {labels:,} labels.")


def _text(value: Any) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else str(value)

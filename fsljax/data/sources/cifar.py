"""Reads the CIFAR-100 download, in its Python or its binary version, and splits it into CIFAR-FS."""

import numpy as np
from etils import epath
from jaxtyping import Int, UInt8

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.data import published
from fsljax.data.dataset import WHOLE, ChainedRecords, Dataset, ImageSet
from fsljax.data.downloads import check_download
from fsljax.data.labels.cell_table import read_text
from fsljax.data.layout import Layout
from fsljax.data.pickles import load_pickle
from fsljax.data.tree import Tree

_SIDE = 32
_PARTS = ("train", "test")  # CIFAR-100 divides the images of each class, so CIFAR-FS merges the two parts.
_PYTHON_FILES = {"meta", *_PARTS}
_BINARY_FILES = {"fine_label_names.txt", "train.bin", "test.bin"}

Part = tuple[Int[np.ndarray, " image"], UInt8[np.ndarray, "image value"]]  # Labels, and rows of pixels.


def read(tree: Tree, layout: Layout) -> Dataset | None:
    """Reads the unpacked download. Returns None if the folder holds something else."""
    root, files = tree.root, set(tree.others_in())
    if any(tree.values()) or not (files >= _PYTHON_FILES or files >= _BINARY_FILES):
        return None
    try:
        if files >= _PYTHON_FILES:
            classes = [str(name) for name in load_pickle(root / "meta")["fine_label_names"]]
            parts = [_python_part(root / part) for part in _PARTS]
        else:
            classes = read_text(root / "fine_label_names.txt").split()
            parts = [_binary_part(root / f"{part}.bin") for part in _PARTS]
        class_names = [classes[label] for labels, _ in parts for label in labels]
        # A row holds the red plane, then the green and the blue.
        pixels = [rows.reshape(len(labels), 3, _SIDE, _SIDE).transpose(0, 2, 3, 1) for labels, rows in parts]
    except UserError:
        raise
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UserError(f"{root} is not a whole copy of CIFAR-100 ({error}). Download it again.") from error
    names = [f"{part}/{n:05d}" for part, each in zip(_PARTS, pixels, strict=True) for n in range(len(each))]
    images = ImageSet.build(names, class_names, ChainedRecords(pixels))
    if published.with_classes(images.classes) != "CIFAR-FS":
        return Dataset(str(root), "CIFAR-100 files", {WHOLE: images})
    chosen = published.benchmarks()["CIFAR-FS"].splits
    splits = {split: images.of_classes(set(classes)) for split, classes in chosen.items()}
    return Dataset(str(root), "CIFAR-100 with the split of Bertinetto et al.", splits)


def _python_part(path: epath.Path) -> Part:
    content = load_pickle(path)
    return np.asarray(content["fine_labels"]), np.asarray(content["data"], np.uint8)


def _binary_part(path: epath.Path) -> Part:
    """Reads records that each hold a coarse label, a fine label and the pixels."""
    check_download(path)
    records = np.frombuffer(storage.read_bytes(path), np.uint8).reshape(-1, 2 + 3 * _SIDE * _SIDE)
    return records[:, 1], records[:, 2:]

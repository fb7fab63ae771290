"""Reads the CUB-200-2011 download, uncropped, with the 100/50/50 split of Chen et al. (2019)."""

import re

from etils import epath

from fsljax.core import storage
from fsljax.data.dataset import SPLITS, Dataset
from fsljax.data.layout import Layout
from fsljax.data.sources import folders, unused

_CYCLE = ("train", "val", "train", "test")  # The splits of species 1 to 4. The pattern then repeats.


def read(root: epath.Path) -> Dataset | None:
    """Reads the unpacked download in `root`. Returns None if `root` holds something else."""
    looks_like_cub = root.name == "CUB_200_2011" or storage.exists(root / "image_class_labels.txt")
    if not looks_like_cub or not storage.is_dir(root / "images"):
        return None
    species = folders.entries(root / "images")[0]
    if not species or not all(re.match(r"\d{3}\.", name) for name in species):
        return None
    tree = folders.scan(root, ("images",))
    unused.warn(tree)
    images = folders.classes_under(tree, ("images",), Layout())
    # The split follows the number in the folder's name, so that a missing folder shifts no other species.
    chosen = {
        split: {name for name in images.classes if _CYCLE[(int(name[:3]) - 1) % 4] == split}
        for split in SPLITS
    }
    splits = {split: images.of_classes(classes) for split, classes in chosen.items() if classes}
    return Dataset(str(root), "CUB-200-2011 with the split of Chen et al.", splits)

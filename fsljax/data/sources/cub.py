"""Reads the CUB-200-2011 download, uncropped, with the 100/50/50 split of Chen et al. (2019)."""

import re

from fsljax.data.dataset import SPLITS, Dataset
from fsljax.data.labels import ignored_files
from fsljax.data.layout import Layout
from fsljax.data.sources import folders
from fsljax.data.tree import Tree

_CYCLE = ("train", "val", "train", "test")  # The splits of species 1 to 4. The pattern then repeats.


def read(tree: Tree, layout: Layout) -> Dataset | None:
    """Reads the unpacked download. Returns None if the folder holds something else."""
    if tree.root.name != "CUB_200_2011" and "image_class_labels.txt" not in tree.others:
        return None
    species = tree.subfolders(("images",))
    if not species or not all(re.match(r"\d{3}\.", name) for name in species):
        return None
    ignored_files.warn(tree.below(tree.root / "images"))
    images = folders.classes_under(tree, ("images",), Layout())
    # The split follows the number in the folder's name, so that a missing folder shifts no other species.
    chosen = {
        split: {name for name in images.classes if _CYCLE[(int(name[:3]) - 1) % 4] == split}
        for split in SPLITS
    }
    splits = {split: images.of_classes(classes) for split, classes in chosen.items() if classes}
    return Dataset(str(tree.root), "CUB-200-2011 with the split of Chen et al.", splits)

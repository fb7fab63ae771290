"""Reads the CUB-200-2011 download, uncropped, with the 100/50/50 split of Chen et al. (2019)."""

import dataclasses
import re

from fsljax.data import published
from fsljax.data.dataset import SPLITS, Dataset, ImageSet
from fsljax.data.labels import ignored_files
from fsljax.data.layout import Layout
from fsljax.data.sources import folders
from fsljax.data.tree import Tree

_CYCLE = ("train", "val", "train", "test")  # The splits of species 1 to 4. The pattern then repeats.


def read(tree: Tree, layout: Layout) -> Dataset | None:
    """Reads the unpacked download. Returns None if the folder holds something else."""
    if tree.subfolders() == ["CUB_200_2011", "segmentations"] and not layout.original_rules:
        tree = tree.below(tree.root / "CUB_200_2011")  # The masks are a second download.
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


def with_species_names(dataset: Dataset, layout: Layout) -> Dataset:
    """Gives the classes of TFDS's `caltech_birds2011` their names in the download, and changes no other set.

    TFDS only numbers the species, from 0. With their names, they are recognised and split as published.
    """
    if (
        dataset.layout != "TensorFlow Datasets"
        or "caltech_birds2011" not in dataset.path
        or layout.original_rules
    ):
        return dataset
    species = sorted(name for names in published.benchmarks()["CUB"].splits.values() for name in names)
    names = {str(number): name for number, name in enumerate(species)}

    def renamed(images: ImageSet) -> ImageSet:
        classes = [names.get(number, number) for number in images.classes]
        return ImageSet.joined([dataclasses.replace(images, classes=classes)])

    return dataclasses.replace(
        dataset, splits={split: renamed(each) for split, each in dataset.splits.items()}
    )

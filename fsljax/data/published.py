"""Recognises a copy of a published benchmark by its class names, and provides the published split."""

import functools
import importlib.resources
import json
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

# Where each benchmark is published, and which forms of it are read.
_SOURCES = {
    "miniImageNet": (
        "Its split is at https://github.com/twitter/meta-learning-lstm and its images come from ImageNet, "
        "https://image-net.org. Copies at 84 px are linked from https://github.com/kjunelee/MetaOptNet.\n"
        "The folder may hold train.csv, val.csv and test.csv beside the images or a link to ImageNet's "
        "training set; miniImageNet_category_split_*.pickle; mini-imagenet-cache-*.pkl; or class folders."
    ),
    "tieredImageNet": (
        "It is published at https://github.com/renmengye/few-shot-ssl-public, and its original images come "
        "from ImageNet, https://image-net.org.\n"
        "The folder may hold SPLIT_labels.pkl with SPLIT_images_png.pkl or SPLIT_images.npz; lists of its "
        "classes beside a link to ImageNet's training set; or class folders."
    ),
    "CIFAR-FS": (
        "It is a split of CIFAR-100, which is published at https://www.cs.toronto.edu/~kriz/cifar.html.\n"
        "The folder may be the unpacked cifar-100-python or cifar-100-binary, or hold CIFAR_FS_SPLIT.pickle "
        "or class folders. tfds:cifar100 also works, once it is prepared."
    ),
    "CUB": (
        "It is a split of CUB-200-2011, which is published at https://data.caltech.edu/records/65de6-vp158.\n"
        "The folder may be the unpacked CUB_200_2011, or hold class folders. tfds:caltech_birds2011 also "
        "works, once it is prepared."
    ),
}
_ALIASES = {name.lower().replace("-", ""): name for name in _SOURCES}
_ALIASES |= {"mini": "miniImageNet", "tiered": "tieredImageNet", "cifar": "CIFAR-FS", "cifar100": "CIFAR-FS"}
_ALIASES |= {"cub200": "CUB", "cub2002011": "CUB"}


class Published(NamedTuple):
    """A benchmark's total number of images, and the class names of each of its splits."""

    credit: str  # Who made the split.
    images: int
    splits: dict[str, list[str]]


@functools.cache
def benchmarks() -> dict[str, Published]:
    """Returns the known benchmarks by name."""
    stored = json.loads(importlib.resources.files("fsljax.data").joinpath("published.json").read_bytes())
    return {
        name: Published(about["credit"], about["images"], {s: c.split() for s, c in about["splits"].items()})
        for name, about in stored.items()
    }


def how_to_get(data: str) -> str:
    """Returns where to get the benchmark that `data` names, and how to give it. Other text gets nothing."""
    name = _ALIASES.get(re.sub(r"[\W_]", "", data.lower()))
    return (
        f"fsljax does not download {name}, so give the folder of your copy.\n{_SOURCES[name]}" if name else ""
    )


def with_classes(classes: Collection[str]) -> str:
    """Returns the name of the benchmark that has exactly these classes, or an empty string."""
    names = (name for name, one in benchmarks().items() if set().union(*one.splits.values()) == set(classes))
    return next(names, "")


def with_split(splits: Mapping[str, Collection[str]]) -> str:
    """Returns the name of the benchmark that agrees with each of these splits, or an empty string."""
    given = [(split, sorted(classes)) for split, classes in splits.items()]
    names = (name for name, one in benchmarks().items() if all(each in one.splits.items() for each in given))
    return next(names, "") if given else ""

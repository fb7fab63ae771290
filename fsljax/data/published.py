"""Recognises a copy of a published benchmark by its class names, and provides the published split."""

import functools
import importlib.resources
import json
from collections.abc import Collection, Mapping
from typing import NamedTuple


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


def with_classes(classes: Collection[str]) -> str:
    """Returns the name of the benchmark that has exactly these classes, or an empty string."""
    names = (name for name, one in benchmarks().items() if set().union(*one.splits.values()) == set(classes))
    return next(names, "")


def with_split(splits: Mapping[str, Collection[str]]) -> str:
    """Returns the name of the benchmark that agrees with each of these splits, or an empty string."""
    given = [(split, sorted(classes)) for split, classes in splits.items()]
    names = (name for name, one in benchmarks().items() if all(each in one.splits.items() for each in given))
    return next(names, "") if given else ""

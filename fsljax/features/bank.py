"""The bank: features of the base classes' images, which some methods compare a task with."""

import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from fsljax.core import sharding
from fsljax.core.errors import UserError
from fsljax.features.extract import Extractor
from fsljax.features.source import FeatureSource
from fsljax.features.stored import Features
from fsljax.features.views import Center
from fsljax.learners import Needs, Resources
from fsljax.models import Backbone
from fsljax.weights import same_fingerprint

_SAMPLE = 256  # How many images `holds_images_of` searches for when it has to compare features.
_copies: weakref.WeakKeyDictionary[Features, dict[Any, Resources]] = weakref.WeakKeyDictionary()


def given_for(
    needs: Needs, bank: Features | None, backbone: Backbone | None, shared: bool = False
) -> Resources:
    """Collects the shared resources that `needs` asks for.

    With `shared`, the bank is copied to the devices once, and stays there for as long as `bank` lives.
    """
    given = Resources()
    if needs.bank and bank:
        labels: Any = bank.labels.astype(np.int32)  # NumPy's array stands in for JAX's until it is traced.
        given = Resources(bank=bank.rows.features, bank_labels=labels, bank_way=int(labels.max()) + 1)
        if shared:
            copies, devices = _copies.setdefault(bank, {}), sharding.replicated()
            given = copies[devices] = copies.get(devices) or sharding.replicate(given)
    if needs.trained:
        given = dataclasses.replace(given, trained=backbone.carried() if backbone else {})
    return dataclasses.replace(given, backbone=backbone) if needs.pixels and backbone else given


def no_bank(method: str) -> UserError:
    """Returns the error to raise when a method needs a bank and there is none."""
    return UserError(
        f"The method {method} needs features of base classes. Give images or a feature file with "
        "--base, or use tcpr-support, which needs none."
    )


def check_bank(
    name: str, dim: int, origin: Mapping[str, Any], bank: FeatureSource, role: str = "bank"
) -> None:
    """Raises `UserError` unless `bank` has the width and the backbone of the features called `name`.

    The backbones are compared only if both origins record a fingerprint of the weights.
    """
    if dim != bank.dim:
        raise UserError(
            f"{name} has features of width {dim}, but the {role} {bank.name} of {bank.dim}. "
            "Extract both with one backbone."
        )
    ours, theirs = origin.get("weights"), bank.origin.get("weights")
    if ours and theirs and not same_fingerprint(*sorted([ours, theirs], key=len)):
        raise UserError(
            f"{name} and the {role} {bank.name} come from different backbones "
            f"({origin['backbone']} {ours} and {bank.origin['backbone']} {theirs}). Extract both with one."
        )


def holds_images_of(other: FeatureSource, source: FeatureSource) -> bool:
    """Returns whether `other` contains a noticeable share of the images of `source`.

    Images are compared by the digests of their content where both sources record them, and otherwise by name
    and then by feature. A few matches do not count, because standard benchmarks have a few duplicates.
    """
    if source.digests is not None and other.digests is not None:
        return bool(np.isin(source.digests, other.digests).mean() > 0.01)
    if len(source.names) and len(other.names):
        ours, theirs = (
            {(s.classes[c], n) for c, n in zip(s.labels, s.names, strict=True)} for s in (source, other)
        )
        if len(ours & theirs) > 0.01 * len(ours):
            return True
    sample, stored = (other, source) if isinstance(other, Extractor) else (source, other)
    rows = np.unique(np.linspace(0, len(sample.labels) - 1, _SAMPLE).astype(int))
    if isinstance(sample, Extractor):
        # In bfloat16, a feature would be too far from its stored float32 twin to be recognised.
        x = dataclasses.replace(sample, precision="float32").extract(Center(), rows).rows.features
    else:
        x = sample.as_bank().rows.features[rows]
    return bool(_found(np.asarray(x), np.asarray(stored.as_bank().rows.features)).mean() > 0.02)


def _found(x: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Returns whether each row of `x` equals a row of `among`, up to rounding."""
    found, centre = np.zeros(len(x), bool), x.mean(0)
    for start in range(0, len(among), 2**15):
        block = among[start : start + 2**15] - centre
        nearest = block[(2 * (x - centre) @ block.T - np.square(block).sum(1)).argmax(1)]
        found |= np.linalg.norm(nearest + centre - x, axis=1) <= 1e-4 * np.linalg.norm(x, axis=1)
    return found

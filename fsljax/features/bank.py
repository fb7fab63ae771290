"""The bank: features of the base classes' images, which some methods compare a task with."""

import dataclasses
import weakref
from typing import Any

import numpy as np

from fsljax.core import sharding
from fsljax.core.errors import UserError
from fsljax.features.extract import Extractor, Source
from fsljax.features.files import Features
from fsljax.features.views import Center
from fsljax.learners import Given, Needs
from fsljax.models import Backbone
from fsljax.weights import same_fingerprint

_SAMPLE = 256  # Images that are looked for in a bank that does not record its own.
_copies: weakref.WeakKeyDictionary[Features, dict[Any, Given]] = weakref.WeakKeyDictionary()


def bank_features(base: Source) -> Features:
    """The centre view of every base image."""
    return base if isinstance(base, Features) else base.extract(Center())


def given_for(needs: Needs, bank: Features | None, backbone: Backbone | None, shared: bool = False) -> Given:
    """What `needs` asks for. A `shared` bank stays on the devices for as long as `bank` lives."""
    given = Given()
    if needs.bank and bank:
        given = Given(bank.rows.features, bank.labels.astype(np.int32), bank_way=int(bank.labels.max()) + 1)  # type: ignore[arg-type]
        if shared:
            copies, devices = _copies.setdefault(bank, {}), sharding.replicated()
            given = copies[devices] = copies.get(devices) or sharding.replicate(given)
    if needs.trained:
        given = dataclasses.replace(given, trained=backbone.carried() if backbone else {})
    return dataclasses.replace(given, backbone=backbone) if needs.pixels and backbone else given


def no_bank(method: str) -> UserError:
    return UserError(
        f"The method {method} needs features of base classes. Give images or a feature file with "
        "--base, or use tcpr-support, which needs none."
    )


def check_bank(name: str, dim: int, origin: Any, bank: Source, role: str = "bank") -> None:
    """That it lies in the same space as the features `name`."""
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


def holds_images_of(other: Source, source: Source) -> bool:
    """By content where both record it, and else by name or feature. Benchmarks have a few duplicates."""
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
    x = (
        sample.extract(Center(), rows).rows.features
        if isinstance(sample, Extractor)
        else sample.rows.features[rows]
    )
    return bool(_found(np.asarray(x), np.asarray(bank_features(stored).rows.features)).mean() > 0.02)


def _found(x: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Whether each row of `x` is one of `among`, but for rounding."""
    found, centre = np.zeros(len(x), bool), x.mean(0)
    for start in range(0, len(among), 2**15):
        block = among[start : start + 2**15] - centre
        nearest = block[(2 * (x - centre) @ block.T - np.square(block).sum(1)).argmax(1)]
        found |= np.linalg.norm(nearest + centre - x, axis=1) <= 1e-4 * np.linalg.norm(x, axis=1)
    return found

"""`auto`: the transform, k, α and β that do best on validation episodes."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from fsljax.core.parts import Choice
from fsljax.data.episodes import Episodes
from fsljax.evaluation.method import Method
from fsljax.evaluation.runner import accuracies, evaluate
from fsljax.evaluation.transforms import TRANSFORMS
from fsljax.features.files import Features

_SHARES = (0.003, 0.01, 0.03, 0.1, 0.26, 0.5, 1.0)  # Of the bank, as k. The paper's is 0.26.
_DISCOUNTS = (0.4, 0.6, 0.8, 1.0)


def tune(
    method: Method, features: Features, episodes: Episodes, bank: Features | None, seed: int
) -> tuple[Method, list[dict[str, Any]]]:
    """The best inductive method, and every trial. Ties go to the earlier trial, and so to no transform.

    The transform is chosen first, and then α and β with it.
    """
    trials: list[dict[str, Any]] = []

    def best(candidates: Iterable[Method]) -> Method:
        scored = {c: accuracies(evaluate(c, features, episodes, bank, seed)).mean() for c in candidates}
        trials.extend({"params": c.describe(), "accuracy": float(score)} for c, score in scored.items())
        return max(scored, key=scored.__getitem__)

    method = best(dataclasses.replace(method, transform=transform) for transform in _transforms(bank))
    if method.classifier.name == "soc":
        alphas = _DISCOUNTS if episodes.shot > 1 else [method.classifier["alpha"]]
        pairs = itertools.product(alphas, _DISCOUNTS)
        choices = (method.classifier.replace(alpha=alpha, beta=beta) for alpha, beta in pairs)
        method = best(dataclasses.replace(method, classifier=choice) for choice in choices)
    return method, trials


def _transforms(bank: Features | None) -> list[Choice]:
    typed = [["l2"], ["power"], ["zn"], ["tcpr-support"]]
    if bank:
        ks = np.unique(np.ceil(np.multiply(_SHARES, len(bank.labels))).astype(int))
        typed += [["simpleshot"], *(["tcpr", f"k={k}"] for k in ks)]
    return [Choice.of(name, TRANSFORMS[name], settings) for name, *settings in typed]

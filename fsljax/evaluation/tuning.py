"""Chooses among a method's candidates on validation episodes."""

import dataclasses
from typing import Any

from fsljax.data.episodes import Episodes
from fsljax.evaluation.runner import accuracies, evaluate
from fsljax.features.bank import given_for
from fsljax.features.method import Method
from fsljax.features.stored import Features
from fsljax.models import Backbone


def best_candidate(
    method: Method,
    features: Features,
    episodes: Episodes,
    bank: Features | None,
    seed: int,
    backbone: Backbone | None = None,
) -> tuple[Method, list[dict[str, Any]]]:
    """Returns the most accurate of the method's candidates, and the settings and accuracy of every trial.

    The transform is chosen first, and then the classifier. A tie goes to the earlier trial.
    """
    trials: list[dict[str, Any]] = []
    given = given_for(method.needs._replace(bank=bank is not None), bank, backbone)
    for role in "transform", "classifier":
        parts = getattr(method, role).bind(given).candidates(episodes.shot or 0)
        candidates = [dataclasses.replace(method, **{role: part}) for part in parts]
        if candidates:
            scores = [
                float(accuracies(evaluate(each, features, episodes, bank, seed, backbone), episodes).mean())
                for each in candidates
            ]
            trials += [
                {"params": c.describe(), "accuracy": s} for c, s in zip(candidates, scores, strict=True)
            ]
            method = candidates[scores.index(max(scores))]
    return method, trials

"""Evaluates a comparison on several sets, and gathers the content of `results.json`."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from fsljax.core.text import shot_name
from fsljax.evaluation import results
from fsljax.evaluation.compare import Comparison, Outcome
from fsljax.evaluation.sets import EvalSet
from fsljax.features import Features
from fsljax.features.bank import holds_images_of

logger = logging.getLogger(__name__)


def evaluate_sets(
    sets: Sequence[EvalSet], comparison: Comparison
) -> tuple[dict[str, Any], list[list[Outcome]]]:
    """Returns the content of `results.json`, and the outcomes on each set. They must have passed `check`."""
    rows, protocols, outcomes, protocol = [], [], [], comparison.protocol
    # Sets that share a base embed it once.
    embedded: Callable[[Any], Features | None] = functools.cache(lambda base: base and base.as_bank())
    for index, each in enumerate(sets):
        outcomes.append(comparison.run(dataclasses.replace(each, base=embedded(each.base))))
        name = each.columns["data"]
        namesakes = sum(other.columns["data"] == name for other in sets[:index])
        if namesakes:
            name += f" ({namesakes + 1})"
        rows += _mark_leaks(
            results.rows(outcomes[-1], protocol, **each.columns | {"data": name}), each, outcomes[-1]
        )
        protocols.append({"data": name} | results.describe_protocol(each.source, protocol, each.base))
    further = {"further_data": protocols[1:]} if len(protocols) > 1 else {}
    return {"protocol": protocols[0] | further, "results": rows}, outcomes


def _mark_leaks(
    rows: list[results.ResultRow], evaluated: EvalSet, outcomes: Sequence[Outcome]
) -> list[results.ResultRow]:
    """Marks a row as transductive if its method's bank or validation set holds the evaluated images."""
    in_bank = evaluated.base and holds_images_of(evaluated.base, evaluated.source)
    in_tuning = evaluated.validation and holds_images_of(evaluated.validation, evaluated.source)
    for row, outcome in zip(rows, outcomes, strict=True):
        if (in_bank and outcome.method.needs.bank) or (in_tuning and outcome.trials):
            row["transductive"] = True
            what = "validation set" if in_tuning and outcome.trials else "bank"
            message = "%s at %s: its %s holds images of %s itself, so the row is marked transductive."
            logger.warning(message, row["method"], shot_name(row["shot"]), what, evaluated.source.name)
    return rows

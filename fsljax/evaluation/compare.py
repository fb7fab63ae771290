"""Several methods on the same episodes and the same crops."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from fsljax.config import EvalConfig
from fsljax.core.errors import UserError
from fsljax.core.settings import checked
from fsljax.data.episodes import Episodes, sample_episodes
from fsljax.evaluation.method import Method, parse_method
from fsljax.evaluation.runner import Predictions, accuracies, evaluate
from fsljax.evaluation.tuning import tune
from fsljax.features.bank import bank_features, check_bank, given_for, no_bank
from fsljax.features.extract import Extractor, Source
from fsljax.features.files import Features

_TUNING_EPISODES = 1000
_MOST_ROWS = 10**9  # Images over all episodes of one shot. Their indices alone take 4 GB.


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What one method answered at one shot, over all repeats."""

    method: Method
    episodes: Episodes
    predictions: Predictions
    trials: Sequence[dict[str, Any]] = ()  # What was tried on validation classes.
    views: dict[str, Any] | None = None  # Those that were really used, if a file decided them.

    @property
    def accuracies(self) -> Float[np.ndarray, " episode"]:
        return accuracies(self.predictions, self.episodes)


def compare(
    source: Source, protocol: EvalConfig, base: Source | None = None, validation: Source | None = None
) -> list[Outcome]:
    """Each method at each shot. `base` gives the bank, and `auto` tunes on `validation`."""
    methods = check_protocol(source, protocol := checked(protocol), base, validation)
    bank = bank_features(base) if base and any(method.uses_bank for method in methods) else None
    backbone = source.backbone if isinstance(source, Extractor) else None
    shots = list(dict.fromkeys(protocol.shots))
    chosen: dict[tuple[str, int], tuple[Method, list[dict[str, Any]]]]
    chosen = {(method.text, shot): (method, []) for method in methods for shot in shots}
    if validation and (tunable := [method for method in methods if method.needs.validation]):
        count = min(protocol.episodes, _TUNING_EPISODES)
        drawn = _draw(validation, dataclasses.replace(protocol, episodes=count, disjoint=False))
        for method, features, episodes in _jobs(validation, tunable, drawn, protocol.seed, 0):
            chosen[method.text, episodes.shot] = tune(
                method, features, episodes, bank, protocol.seed, backbone
            )

    repeats = [_draw(source, protocol, repeat) for repeat in range(protocol.repeats)]
    predictions: dict[tuple[str, int], list[np.ndarray]] = {key: [] for key in chosen}
    for repeat, drawn in enumerate(repeats):
        for method, features, episodes in _jobs(source, methods, drawn, protocol.seed, repeat):
            key, seed = (method.text, episodes.shot), protocol.seed + repeat
            predictions[key].append(evaluate(chosen[key][0], features, episodes, bank, seed, backbone))

    whole = {s: Episodes(np.concatenate([d[i].indices for d in repeats]), s) for i, s in enumerate(shots)}
    outcomes = []
    for (text, shot), (method, trials) in chosen.items():
        method = method.bind(given_for(method.needs, bank, backbone))
        if isinstance(source, Extractor):
            views = method.views.describe() | {"size": method.views.size or source.backbone.config.image_size}
        else:
            views = source.narrowed(method.asked_views).views
        outcomes.append(Outcome(method, whole[shot], np.concatenate(predictions[text, shot]), trials, views))
    return outcomes


def check_protocol(
    source: Source, protocol: EvalConfig, base: Source | None = None, validation: Source | None = None
) -> list[Method]:
    """Raises for whatever is known to fail before any image is embedded."""
    if not protocol.methods or not protocol.shots:
        raise UserError("Give at least one method and one shot.")
    if protocol.disjoint and protocol.repeats > 1:
        raise UserError("Repeats would reuse the images of disjoint episodes. Ask for one or the other.")
    each = protocol.way * (max(protocol.shots) + protocol.queries)
    if (rows := protocol.episodes * protocol.repeats * each) > _MOST_ROWS:
        raise UserError(
            f"These episodes hold {rows:,} images, and the limit is {_MOST_ROWS:,}. Ask for fewer."
        )
    methods = list({method.text: method for method in map(parse_method, protocol.methods)}.values())
    _draw(source, dataclasses.replace(protocol, episodes=2, shots=(max(protocol.shots),)))
    for method in methods:
        if method.needs.bank and base is None:
            raise no_bank(method.text)
        if base and method.uses_bank:
            check_bank(source.name, source.dim, source.origin, base)
        _check_source(source, method)
        if method.needs.validation:
            if validation is None:
                raise UserError(
                    f"The method {method.text} tunes on validation classes, and there are none. Give some "
                    "with --val, or use tcpr-adaptive or tcpr-support, which need no tuning."
                )
            _draw(validation, dataclasses.replace(protocol, episodes=2, disjoint=False))
            _check_source(validation, method)
    return methods


def _check_source(source: Source, method: Method) -> None:
    if isinstance(source, Extractor):
        return source.check_views(method.views)
    readouts = source.narrowed(method.asked_views).rows.readouts
    if method.needs.pixels or (method.needs.readouts and not readouts):
        raise UserError(
            f"The method {method.text} needs more of the backbone than {source.name} holds. "
            "Give the images and a --backbone."
        )


def _draw(source: Source, protocol: EvalConfig, repeat: int = 0) -> list[Episodes]:
    return [
        sample_episodes(
            source.labels,
            source.classes,
            way=protocol.way,
            shot=shot,
            queries=protocol.queries,
            count=protocol.episodes,
            seed=protocol.seed,
            repeat=repeat,
            disjoint=protocol.disjoint,
            what=source.name,
            digests=source.copies if isinstance(source, Features) else source.digests,
        )
        for shot in dict.fromkeys(protocol.shots)
    ]


def _jobs(
    source: Source, methods: Sequence[Method], drawn: Sequence[Episodes], seed: int, repeat: int
) -> Iterator[tuple[Method, Features, Episodes]]:
    """Embeds each kind of view once, and only the images that the episodes use."""
    if isinstance(source, Features):
        for method in methods:
            features = source.narrowed(method.asked_views)
            yield from ((method, features, episodes) for episodes in drawn)
        return
    rows = np.unique(np.concatenate([episodes.indices.ravel() for episodes in drawn]))
    drawn = [Episodes(rows.searchsorted(e.indices).astype(np.int32), e.shot) for e in drawn]
    for views in dict.fromkeys(method.views for method in methods):
        sharing = [method for method in methods if method.views == views]
        needs = functools.reduce(operator.or_, (method.needs for method in sharing))
        features = source.extract(views, rows, (seed, repeat), needs)
        yield from ((method, features, episodes) for method in sharing for episodes in drawn)

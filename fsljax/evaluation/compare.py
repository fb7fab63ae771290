"""Compares several methods on the same episodes and the same crops."""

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
from fsljax.data.episodes import AnyEpisodes, sample_episodes, stacked
from fsljax.data.uneven_episodes import MOST_IMAGES, sample_imbalanced, sample_variable
from fsljax.evaluation.runner import Predictions, accuracies, evaluate
from fsljax.evaluation.tuning import tune
from fsljax.features.bank import bank_features, check_bank, given_for, no_bank
from fsljax.features.extract import Extractor, Source
from fsljax.features.files import Features
from fsljax.features.method import Method, parse_method

_TUNING_EPISODES = 1000
_MOST_ROWS = 10**9  # The limit on the images in all episodes of one shot. Their indices alone take 4 GB.


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The predictions of one method at one shot, over all repeats."""

    method: Method
    episodes: AnyEpisodes
    predictions: Predictions
    trials: Sequence[dict[str, Any]] = ()  # The candidates that were tried on validation classes.
    views: dict[str, Any] | None = None  # The views that were really used, which a feature file may decide.
    precision: str | None = None  # The type that the backbone computed in. None if a file does not record it.

    @property
    def accuracies(self) -> Float[np.ndarray, " episode"]:
        return accuracies(self.predictions, self.episodes)


def compare(
    source: Source, protocol: EvalConfig, base: Source | None = None, validation: Source | None = None
) -> list[Outcome]:
    """Evaluates each of the protocol's methods at each of its shots, and returns an outcome for each pair.

    `base` supplies the bank of base features. A method such as `auto` is tuned on the classes of
    `validation`.
    """
    protocol = checked(protocol)
    methods = check_protocol(source, protocol, base, validation)
    bank = bank_features(base) if base and any(method.uses_bank for method in methods) else None
    backbone = source.backbone if isinstance(source, Extractor) else None
    repeats = [draw_episodes(source, protocol, repeat) for repeat in range(protocol.repeats)]
    episodes_by_shot = {first.shot: first.joined(*later) for first, *later in zip(*repeats, strict=True)}

    # For each method and shot: the method to evaluate, and the validation trials that chose it, if any.
    chosen: dict[tuple[str, int | None], tuple[Method, list[dict[str, Any]]]]
    chosen = {(method.text, shot): (method, []) for method in methods for shot in episodes_by_shot}
    tunable = [method for method in methods if method.needs.validation]
    if validation and tunable:
        count = min(protocol.episodes, _TUNING_EPISODES)
        drawn = draw_episodes(validation, dataclasses.replace(protocol, episodes=count, disjoint=False))
        for method, features, episodes in _jobs(validation, tunable, drawn, protocol.seed, 0):
            chosen[method.text, episodes.shot] = tune(
                method, features, episodes, bank, protocol.seed, backbone
            )

    predictions: dict[tuple[str, int | None], list[np.ndarray]] = {key: [] for key in chosen}
    for repeat, drawn in enumerate(repeats):
        for method, features, episodes in _jobs(source, methods, drawn, protocol.seed, repeat):
            key = method.text, episodes.shot
            tuned, _ = chosen[key]
            seed = protocol.seed + repeat
            predictions[key].append(evaluate(tuned, features, episodes, bank, seed, backbone))

    outcomes = []
    for (text, shot), (method, trials) in chosen.items():
        method = method.bind(given_for(method.needs, bank, backbone))
        if isinstance(source, Extractor):
            used, precision = method.views.at(source.precision, source.backbone)
            views = used.describe() | {"size": used.size or source.backbone.config.image_size}
        else:
            views, precision = source.narrowed(method.asked_views).views, source.origin.get("precision", "")
        answers = stacked(predictions[text, shot], 0)
        outcomes.append(Outcome(method, episodes_by_shot[shot], answers, trials, views, precision or None))
    return outcomes


def check_protocol(
    source: Source, protocol: EvalConfig, base: Source | None = None, validation: Source | None = None
) -> list[Method]:
    """Returns the protocol's distinct methods, parsed.

    Raises `UserError` for any problem that can be detected before an image is embedded.
    """
    if not protocol.methods or not protocol.shots:
        raise UserError("Give at least one method and one shot.")
    if protocol.disjoint and protocol.repeats > 1:
        raise UserError("Repeats would reuse the images of disjoint episodes. Ask for one or the other.")
    kinds = {"disjoint": protocol.disjoint, "imbalanced": protocol.imbalance, "variable": protocol.variable}
    asked = [kind for kind, value in kinds.items() if value]
    if len(asked) > 1:
        raise UserError(f"Episodes cannot be both {asked[0]} and {asked[1]}. Ask for one or the other.")
    if protocol.variable:
        per_episode = MOST_IMAGES
    else:
        per_episode = protocol.way * (max(protocol.shots) + protocol.queries)
    rows = protocol.episodes * protocol.repeats * per_episode
    if rows > _MOST_ROWS:
        raise UserError(
            f"These episodes hold {rows:,} images, and the limit is {_MOST_ROWS:,}. Ask for fewer."
        )
    methods = list({method.text: method for method in map(parse_method, protocol.methods)}.values())
    # Drawing two episodes raises an error if the data is too small. Balanced episodes are enough for this
    # check, because imbalanced ones ask no more of the data.
    sample = dataclasses.replace(protocol, episodes=2, shots=(max(protocol.shots),), imbalance=0)
    draw_episodes(source, sample)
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
            draw_episodes(validation, dataclasses.replace(sample, disjoint=False))
            _check_source(validation, method)
            check_bank(source.name, source.dim, source.origin, validation, "validation set")
    return methods


def _check_source(source: Source, method: Method) -> None:
    """Raises `UserError` unless `source` can supply the views, readouts and pixels that `method` needs."""
    if isinstance(source, Extractor):
        return source.check_views(method.views)
    readouts = source.narrowed(method.asked_views).rows.readouts
    if method.needs.pixels or (method.needs.readouts and not readouts):
        raise UserError(
            f"The method {method.text} needs more of the backbone than {source.name} holds. "
            "Give the images and a --backbone."
        )


def draw_episodes(source: Source, protocol: EvalConfig, repeat: int = 0) -> list[AnyEpisodes]:
    """Draws the episodes of one repeat: a set for each shot, or a single set if the shots are variable."""
    labels, classes = source.labels, source.classes
    digests = source.copies if isinstance(source, Features) else source.digests
    options: dict[str, Any] = {"count": protocol.episodes, "seed": protocol.seed, "repeat": repeat}
    options |= {"what": source.name, "digests": digests}
    if protocol.variable:
        return [sample_variable(labels, classes, **options)]
    options |= {"way": protocol.way, "queries": protocol.queries}
    shots = dict.fromkeys(protocol.shots)
    if protocol.imbalance:
        return [
            sample_imbalanced(labels, classes, shot=shot, concentration=protocol.imbalance, **options)
            for shot in shots
        ]
    return [
        sample_episodes(labels, classes, shot=shot, disjoint=protocol.disjoint, **options) for shot in shots
    ]


def _jobs(
    source: Source, methods: Sequence[Method], drawn: Sequence[AnyEpisodes], seed: int, repeat: int
) -> Iterator[tuple[Method, Features, AnyEpisodes]]:
    """Yields each method with its features and each set of episodes, which index those features.

    Each kind of view is embedded once, and only for the images that the episodes use.
    """
    if isinstance(source, Features):
        for method in methods:
            features = source.narrowed(method.asked_views)
            yield from ((method, features, episodes) for episodes in drawn)
        return
    used = [x[y >= 0] for e in drawn for x, y in ((e.support, e.support_labels), (e.query, e.query_labels))]
    rows = np.unique(np.concatenate(used))
    drawn = [episodes.among(rows) for episodes in drawn]
    for views in dict.fromkeys(method.views for method in methods):
        sharing = [method for method in methods if method.views == views]
        needs = functools.reduce(operator.or_, (method.needs for method in sharing))
        features = source.extract(views, rows, (seed, repeat), needs)
        yield from ((method, features, episodes) for method in sharing for episodes in drawn)

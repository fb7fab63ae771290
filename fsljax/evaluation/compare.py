"""Compares several methods on the same episodes and the same crops."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from fsljax.config import EvalConfig
from fsljax.core.errors import UserError
from fsljax.core.settings import checked
from fsljax.data.episodes import Episodes, Sampler, sample_episodes, stacked
from fsljax.data.uneven_episodes import MOST_IMAGES, sample_imbalanced, sample_variable
from fsljax.evaluation.runner import Predictions, accuracies, evaluate
from fsljax.evaluation.sets import EvalSet
from fsljax.evaluation.tuning import best_candidate
from fsljax.features.bank import check_bank, given_for, no_bank
from fsljax.features.method import Method, parse_method
from fsljax.features.source import FeatureSource

_TUNING_EPISODES = 1000
_MOST_ROWS = 10**9  # The limit on the images in all episodes of one shot. Their indices alone take 4 GB.


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The predictions of one method at one shot, over all repeats."""

    method: Method
    episodes: Episodes
    predictions: Predictions
    trials: Sequence[dict[str, Any]] = ()  # The candidates that were tried on validation classes.
    views: dict[str, Any] | None = None  # The views that were really used, which a feature file may decide.
    precision: str | None = None  # The type that the backbone computed in. None if a file does not record it.

    @property
    def accuracies(self) -> Float[np.ndarray, " episode"]:
        return accuracies(self.predictions, self.episodes)


def compare(
    source: FeatureSource,
    protocol: EvalConfig,
    base: FeatureSource | None = None,
    validation: FeatureSource | None = None,
) -> list[Outcome]:
    """Evaluates each of the protocol's methods at each of its shots, and returns an outcome for each pair.

    `base` supplies the bank of base features. A method such as `auto` is tuned on the classes of
    `validation`.
    """
    comparison, evaluated = Comparison.of(protocol), EvalSet(source, base=base, validation=validation)
    comparison.check(evaluated)
    return comparison.run(evaluated)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A protocol whose settings have been checked, with its distinct methods.

    The three steps are separate so that a command can find every mistake before any long work: `of` needs no
    data, `check` embeds no image, and `run` does the rest.
    """

    protocol: EvalConfig
    methods: tuple[Method, ...]

    @classmethod
    def of(cls, protocol: EvalConfig) -> "Comparison":
        """Parses the methods. Raises `UserError` if the protocol's settings cannot work together."""
        protocol = checked(protocol)
        if not protocol.methods or not protocol.shots:
            raise UserError("Give at least one method and one shot.")
        if protocol.disjoint and protocol.repeats > 1:
            raise UserError("Repeats would reuse the images of disjoint episodes. Ask for one or the other.")
        kinds = {
            "disjoint": protocol.disjoint,
            "imbalanced": protocol.imbalance,
            "variable": protocol.variable,
        }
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
        methods = {method.text: method for method in map(parse_method, protocol.methods)}
        return cls(protocol, tuple(methods.values()))

    @property
    def uses_bank(self) -> bool:
        return any(method.uses_bank for method in self.methods)

    def check(self, evaluated: EvalSet) -> None:
        """Raises `UserError` if the set is too small for the episodes, or lacks what a method needs."""
        source, base, validation = evaluated.source, evaluated.base, evaluated.validation
        # Drawing two episodes raises an error if the data is too small. Balanced episodes are enough for this
        # check, because imbalanced ones ask no more of the data.
        sample = dataclasses.replace(
            self.protocol, episodes=2, shots=(max(self.protocol.shots),), imbalance=0
        )
        draw_episodes(source, sample)
        _announce_copies(source, sample)
        for method in self.methods:
            if method.needs.bank and base is None:
                raise no_bank(method.text)
            if base and method.uses_bank:
                check_bank(source.name, source.dim, source.origin, base)
            source.check(method)
            if method.needs.validation:
                if validation is None:
                    raise UserError(
                        f"The method {method.text} tunes on validation classes, and there are none. Give "
                        "some with --val, or use tcpr-adaptive or tcpr-support, which need no tuning."
                    )
                draw_episodes(validation, dataclasses.replace(sample, disjoint=False))
                validation.check(method)
                check_bank(source.name, source.dim, source.origin, validation, "validation set")

    def run(self, evaluated: EvalSet) -> list[Outcome]:
        """Returns an outcome for each method and shot, on a set that has passed `check`."""
        protocol, source, backbone = self.protocol, evaluated.source, evaluated.source.backbone
        bank = evaluated.base.as_bank() if evaluated.base and self.uses_bank else None
        repeats = [draw_episodes(source, protocol, repeat) for repeat in range(protocol.repeats)]
        episodes_by_shot = {first.shot: first.joined(*later) for first, *later in zip(*repeats, strict=True)}

        # For each method and shot: the method to evaluate, and the validation trials that chose it, if any.
        chosen: dict[tuple[str, int | None], tuple[Method, list[dict[str, Any]]]]
        chosen = {(method.text, shot): (method, []) for method in self.methods for shot in episodes_by_shot}
        tunable = [method for method in self.methods if method.needs.validation]
        if evaluated.validation and tunable:
            short = dataclasses.replace(
                protocol, episodes=min(protocol.episodes, _TUNING_EPISODES), disjoint=False
            )
            drawn = draw_episodes(evaluated.validation, short)
            for method, features, episodes in evaluated.validation.for_episodes(
                tunable, drawn, (protocol.seed, 0)
            ):
                chosen[method.text, episodes.shot] = best_candidate(
                    method, features, episodes, bank, protocol.seed, backbone
                )

        predictions: dict[tuple[str, int | None], list[np.ndarray]] = {key: [] for key in chosen}
        for repeat, drawn in enumerate(repeats):
            for method, features, episodes in source.for_episodes(
                self.methods, drawn, (protocol.seed, repeat)
            ):
                key = method.text, episodes.shot
                tuned, _ = chosen[key]
                predictions[key].append(
                    evaluate(tuned, features, episodes, bank, protocol.seed + repeat, backbone)
                )

        outcomes = []
        for (text, shot), (method, trials) in chosen.items():
            used = source.views_used(method)
            outcome = Outcome(
                method=method.bind(given_for(method.needs, bank, backbone)),
                episodes=episodes_by_shot[shot],
                predictions=stacked(predictions[text, shot], fill=0),
                trials=trials,
                views=used.settings,
                precision=used.precision,
            )
            outcomes.append(outcome)
        return outcomes


def _announce_copies(source: FeatureSource, protocol: EvalConfig) -> None:
    """Tells the user of any near copies in `source`, and how the protocol's episodes treat them."""
    shot, queries = (1, 1) if protocol.variable else (max(protocol.shots), protocol.queries)
    sampler = Sampler(source.labels, source.classes, 1, shot + queries, source.name, source.copies)
    if sides := sampler.sides(source.groups, shot):
        sides.announce()


def draw_episodes(source: FeatureSource, protocol: EvalConfig, repeat: int = 0) -> list[Episodes]:
    """Draws the episodes of one repeat: a set for each shot, or a single set if the shots are variable."""
    labels, classes = source.labels, source.classes
    options: dict[str, Any] = {"count": protocol.episodes, "seed": protocol.seed, "repeat": repeat}
    options |= {"what": source.name, "digests": source.copies, "groups": source.groups}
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

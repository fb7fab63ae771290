"""Several methods on the same episodes and the same crops."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from fsljax.config import EvalConfig
from fsljax.core.errors import UserError
from fsljax.core.parts import Choice
from fsljax.core.settings import checked
from fsljax.data.episodes import Episodes, sample_episodes
from fsljax.data.survey import warn_if_shrunk
from fsljax.evaluation.method import Method, parse_method
from fsljax.evaluation.runner import accuracies, check_bank, evaluate, no_bank
from fsljax.evaluation.tuning import tune
from fsljax.features.extract import Extractor
from fsljax.features.files import Features

Source = Features | Extractor
_TUNING_EPISODES = 1000


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What one method answered at one shot, over all repeats."""

    method: Method
    episodes: Episodes
    predictions: Int[np.ndarray, "episode way query"]
    trials: Sequence[dict[str, Any]] = ()  # What `auto` tried on validation classes.

    @property
    def accuracies(self) -> Float[np.ndarray, " episode"]:
        return accuracies(self.predictions)


def compare(
    source: Source, protocol: EvalConfig, base: Source | None = None, validation: Source | None = None
) -> list[Outcome]:
    """Each method at each shot. `base` gives the bank, and `auto` tunes on `validation`."""
    methods = check_protocol(source, protocol := checked(protocol), base, validation)
    bank = bank_features(base) if base and any(method.uses_bank for method in methods) else None
    shots = list(dict.fromkeys(protocol.shots))
    chosen: dict[tuple[str, int], tuple[Method, list[dict[str, Any]]]] = {
        (m.text, shot): (m.with_bank(len(bank.labels)) if bank else m, []) for m in methods for shot in shots
    }
    if validation and (tunable := [method for method in methods if method.transform.name == "auto"]):
        short = dataclasses.replace(
            protocol, episodes=min(protocol.episodes, _TUNING_EPISODES), disjoint=False
        )
        for method, features, episodes in _jobs(validation, tunable, _draw(validation, short), short.seed, 0):
            chosen[method.text, episodes.shot] = tune(method, features, episodes, bank, protocol.seed)

    drawn = [_draw(source, protocol, repeat) for repeat in range(protocol.repeats)]
    predictions: dict[tuple[str, int], list[np.ndarray]] = {key: [] for key in chosen}
    for repeat, episode_sets in enumerate(drawn):
        for method, features, episodes in _jobs(source, methods, episode_sets, protocol.seed, repeat):
            key = method.text, episodes.shot
            predictions[key].append(
                evaluate(chosen[key][0], features, episodes, bank, protocol.seed + repeat)
            )
    whole = {s: Episodes(np.concatenate([d[i].indices for d in drawn]), s) for i, s in enumerate(shots)}
    return [
        Outcome(_as_run(method, source), whole[shot], np.concatenate(predictions[text, shot]), trials)
        for (text, shot), (method, trials) in chosen.items()
    ]


def check_protocol(
    source: Source, protocol: EvalConfig, base: Source | None = None, validation: Source | None = None
) -> list[Method]:
    """Raises for whatever is known to fail before any image is embedded."""
    if not protocol.methods or not protocol.shots:
        raise UserError("Give at least one method and one shot.")
    if protocol.disjoint and protocol.repeats > 1:
        raise UserError("Repeats would reuse the images of disjoint episodes. Ask for one or the other.")
    methods = list({method.text: method for method in map(parse_method, protocol.methods)}.values())
    _draw(source, dataclasses.replace(protocol, episodes=2, shots=(max(protocol.shots),)))
    for method in methods:
        if method.transform.part.needs_bank and base is None:
            raise no_bank(method)
        if base and method.uses_bank:
            check_bank(source, base)
        sources = [source]
        if method.transform.name == "auto":
            if validation is None:
                raise UserError(
                    f"The method {method.text} tunes on validation classes, and there are none. Give some "
                    "with --val, or use tcpr-adaptive or tcpr-support, which need no tuning."
                )
            _draw(validation, dataclasses.replace(protocol, episodes=2, disjoint=False))
            sources.append(validation)
        for each in sources:
            each.check_views(method.views)
    return methods


def warn_about_resolution(source: Source, methods: Sequence[str]) -> None:
    if isinstance(source, Extractor) and any(parse_method(text).classifier.name == "soc" for text in methods):
        warn_if_shrunk(source.images, source.backbone.config.image_size)


def bank_features(base: Source) -> Features:
    """The centre view of every base image."""
    return base if isinstance(base, Features) else base.extract(parse_method("center").views)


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
        )
        for shot in dict.fromkeys(protocol.shots)
    ]


def _jobs(
    source: Source, methods: Sequence[Method], episode_sets: Sequence[Episodes], seed: int, repeat: int
) -> Iterator[tuple[Method, Features, Episodes]]:
    """Embeds each kind of view once, and only the images that the episodes use."""
    rows = None
    if isinstance(source, Extractor):
        rows = np.unique(np.concatenate([episodes.indices.ravel() for episodes in episode_sets]))
        episode_sets = [Episodes(rows.searchsorted(e.indices).astype(np.int32), e.shot) for e in episode_sets]
    for views in dict.fromkeys(method.views for method in methods):
        features = source.extract(views, rows, (seed, repeat)) if isinstance(source, Extractor) else source
        for method in methods:
            if method.views == views:
                yield from ((method, features, episodes) for episodes in episode_sets)


def _as_run(method: Method, source: Source) -> Method:
    """With the views that were really used: a file's own, or those at the backbone's size."""
    if isinstance(source, Features):
        stored = dict(source.origin.get("views", {"name": "stored", "count": source.vectors.shape[1]}))
        views = Choice(stored.pop("name"), method.views.part, tuple(stored.items()))
    else:
        views = method.views.replace(size=method.views["size"] or source.backbone.config.image_size)
    return dataclasses.replace(method, views=views)

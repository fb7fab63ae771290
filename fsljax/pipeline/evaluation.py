"""A run's last stage. Nothing is overwritten: other settings or weights get a results file of their own."""

import dataclasses
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fsljax import weights
from fsljax.config import Config, EvalConfig, Precision
from fsljax.core import settings, sharding, storage
from fsljax.data.benchmark import Benchmark
from fsljax.data.episodes import Episodes
from fsljax.evaluation import parse_method, results
from fsljax.evaluation.compare import Outcome, compare
from fsljax.evaluation.datasets import Opener, evaluate_targets
from fsljax.features import Features, save_features
from fsljax.features.bank import bank_features
from fsljax.features.extract import Extractor
from fsljax.learners.driver import Fitted
from fsljax.models import Backbone
from fsljax.models.precision import extraction_dtype
from fsljax.pipeline.published import add_published
from fsljax.report import sheets
from fsljax.runs import Run, training_splits

logger = logging.getLogger(__name__)


def evaluation_stage(
    config: Config, folder: Run, data: Benchmark, backbone: Backbone, resuming: bool, finished: bool = True
) -> dict[str, Any]:
    """Only a run that is `resuming` reuses stored results, and keeps features until it ends."""
    backbone, own = backbone.adjust(config.eval.image_size), folder.config()
    asked = json.loads(json.dumps(settings.to_dict(config.eval)))
    made_from = {"weights": weights.fingerprint(backbone), "eval": asked}
    if code := "".join(parse_method(text).code for text in config.eval.methods):
        made_from["code"] = code
    if (dtype := extraction_dtype(config.precision)) != "float32":
        made_from["precision"] = dtype
    files = folder.results_files()
    if not finished or (config.eval, config.precision) != (own.eval, own.precision):
        next(files)  # `results.json` is for the finished run under its own settings.
    file = next(f for f in files if not storage.exists(f) or _made_from(storage.read_json(f)) == made_from)
    stored = sharding.agree(storage.exists(file))
    if stored and resuming:
        logger.info("eval: already done, in %s.", file)
        return storage.read_json(file)

    def stored_bank(backbone: Backbone) -> Features | None:
        return folder.bank(backbone) if sharding.agree(storage.exists(folder.bank_file)) else None

    cache, lineage = folder.cache if resuming else None, training_splits(folder.folder)
    opener = Opener(
        backbone,
        str(folder.folder),
        lineage,
        cache=cache,
        stored_bank=stored_bank,
        precision=config.precision,
    )
    target = opener.target(data, config.eval)
    if target.base:
        target = dataclasses.replace(target, base=(bank := bank_features(target.base)))
        # The finished run stores its bank, for evaluation on other data.
        keep = finished and (config.eval.image_size, config.precision) == (own.eval.image_size, own.precision)
        if keep and sharding.is_leader() and not storage.exists(folder.bank_file):
            save_features(bank, folder.bank_file)
    content, (outcomes,) = evaluate_targets([target], config.eval)
    add_published(content["results"], config, data.dataset.benchmark)
    content["made_from"], content["protocol"]["training_seed"] = made_from, config.seed
    assert isinstance(target.source, Extractor)
    sheet = _matches(target.source, outcomes, config.eval.seed)  # Every host takes part in embedding.
    if sharding.is_leader() and not stored:
        if sheet:
            storage.write_bytes(file.with_name(f"{file.stem}-soc.png"), sheet)
        results.save_episodes(file.with_name(f"{file.stem}-episodes.npz"), outcomes, target.source)
        storage.write_json(file, content)
        logger.info("eval: wrote %s.", file)
    return {"format": storage.FORMAT, **content}


def _made_from(content: dict[str, Any]) -> dict[str, Any]:
    """With today's defaults for the settings that an older file lacks."""
    made_from = dict(content.get("made_from", {}))
    defaults = json.loads(json.dumps(settings.to_dict(EvalConfig())))
    return made_from | {"eval": defaults | made_from.get("eval", {})}


def _matches(source: Extractor, outcomes: Sequence[Outcome], seed: int) -> bytes | None:
    """Of the first episode, under a method that compares views: each image's best view for its own class."""
    matching = [o for o in outcomes if o.method.needs.views and not o.method.needs.pixels]
    if not (balanced := [(o.method, o.episodes) for o in matching if isinstance(o.episodes, Episodes)]):
        return None
    method, episodes = max(balanced, key=lambda pair: pair[1].shot)
    shot = episodes.shot
    indices = episodes.indices[0, :8, : shot + 3]
    rows = source.extract(method.views, indices.ravel(), (seed, 0), method.needs).rows
    labels, places = np.divmod(np.arange(len(rows)), indices.shape[1])
    support = places < shot
    if (views := Fitted(method.learner, rows[support], labels[support])(rows).views) is None:
        return None
    boxes = np.asarray(rows.boxes)[np.arange(len(rows)), views[np.arange(len(rows)), labels]]
    return sheets.matches_sheet(source.images, indices, boxes.reshape(*indices.shape, 4), shot)


def validator(protocol: EvalConfig, data: Benchmark, precision: Precision) -> Callable[[Backbone], float]:
    def validate(backbone: Backbone) -> float:
        target = Opener(backbone, None, {}, precision=precision).target(data, protocol)
        return float(compare(target.source, protocol, target.base, target.validation)[0].accuracies.mean())

    return validate

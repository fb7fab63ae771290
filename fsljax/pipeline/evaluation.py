"""Evaluates a run's backbone, both in the last stage and for validation during training.

Results are never overwritten. Each results file records, under "made_from", the weights and settings that
gave it, and other weights or settings get a new file.
"""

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
from fsljax.data.survey import warn_if_shrunk
from fsljax.evaluation import results
from fsljax.evaluation.compare import Comparison, Outcome
from fsljax.evaluation.sets import set_of_images
from fsljax.evaluation.tabulate import evaluate_sets
from fsljax.features import save_features
from fsljax.features.extract import Extractor
from fsljax.learners.driver import FittedLearner
from fsljax.models import Backbone
from fsljax.models.precision import extraction_dtype
from fsljax.pipeline.published import add_published
from fsljax.report import sheets
from fsljax.runs import Run, training_splits

logger = logging.getLogger(__name__)


def evaluation_stage(
    config: Config, folder: Run, data: Benchmark, backbone: Backbone, resuming: bool, finished: bool = True
) -> dict[str, Any]:
    """Evaluates the backbone, writes the results if they are new, and returns the results file's content.

    With `resuming`, stored results are returned without evaluating again, and features are cached until the
    run ends, in case it is interrupted. `finished` says whether the backbone's training is complete.
    """
    backbone = backbone.adjust(config.eval.image_size)
    original = folder.config()
    # The trip through JSON turns tuples into lists, so that the settings compare equal to stored ones.
    asked = json.loads(json.dumps(settings.to_dict(config.eval)))
    made_from = {"weights": weights.fingerprint(backbone), "eval": asked}
    comparison = Comparison.of(config.eval)
    code = "".join(method.code for method in comparison.methods)
    if code:  # Only a user's own parts have a fingerprint of their code.
        made_from["code"] = code
    dtype = extraction_dtype(config.precision)
    if dtype != "float32" or config.precision != original.precision:
        made_from["precision"] = dtype
    files = folder.results_files()
    if not finished or (config.eval, config.precision) != (original.eval, original.precision):
        next(files)  # Skip `results.json`, which is reserved for the finished run with its original settings.
    file = next(f for f in files if not storage.exists(f) or _made_from(storage.read_json(f)) == made_from)
    stored = sharding.broadcast_from_leader(storage.exists(file))
    if stored and resuming:
        logger.info("eval: already done, in %s.", file)
        return storage.read_json(file)

    stored_bank = comparison.uses_bank and sharding.broadcast_from_leader(storage.exists(folder.bank_file))
    evaluated = set_of_images(
        data,
        config.eval.split,
        backbone,
        comparison.methods,
        backbone_name=str(folder.folder),
        trained_on=training_splits(folder.folder),
        run_bank=folder.bank(backbone) if stored_bank else None,
        cache=folder.cache if resuming else None,
        precision=config.precision,
    )
    if not resuming:  # A run's evaluation was checked before its training.
        comparison.check(evaluated)
        if any(method.needs.views for method in comparison.methods):
            warn_if_shrunk(evaluated.source.images, backbone.config.image_size)
    evaluated.warn_if_seen()
    if evaluated.base:
        bank = evaluated.base.as_bank()
        evaluated = dataclasses.replace(evaluated, base=bank)
        # A finished run stores the features of its base classes, for later evaluation on other data.
        unchanged = (
            config.eval.image_size == original.eval.image_size and config.precision == original.precision
        )
        if finished and unchanged and sharding.is_leader() and not storage.exists(folder.bank_file):
            save_features(bank, folder.bank_file)
    content, (outcomes,) = evaluate_sets([evaluated], comparison)
    add_published(content["results"], config, data.dataset.benchmark)
    content["made_from"] = made_from
    content["protocol"]["training_seed"] = config.seed
    content["protocol"]["training_precision"] = folder.training_precision()
    if training_code := folder.code():
        content["protocol"]["training_code"] = training_code
    # Only the leader writes the picture, but every host must take part in embedding its images.
    sheet = _picture_of_matches(evaluated.source, outcomes, config.eval.seed)
    if sharding.is_leader() and not stored:
        if sheet:
            storage.write_bytes(file.with_name(f"{file.stem}-soc.png"), sheet)
        results.save_episodes(file.with_name(f"{file.stem}-episodes.npz"), outcomes, evaluated.source)
        storage.write_json(file, content)
        logger.info("eval: wrote %s.", file)
    return {"format": storage.FORMAT, **content}


def _made_from(content: dict[str, Any]) -> dict[str, Any]:
    """Returns a results file's "made_from", with the current defaults for settings that an old file lacks."""
    made_from = dict(content.get("made_from", {}))
    defaults = json.loads(json.dumps(settings.to_dict(EvalConfig())))
    return made_from | {"eval": defaults | made_from.get("eval", {})}


def _picture_of_matches(source: Extractor, outcomes: Sequence[Outcome], seed: int) -> bytes | None:
    """Returns a PNG of the first episode, which outlines the view of each image that best matches its class.

    The result is None unless a method that compares single views, such as SOC, ran on balanced episodes and
    can say which view counted most.
    """
    matching = [o for o in outcomes if o.method.needs.views and not o.method.needs.pixels]
    balanced = [(o.method, o.episodes) for o in matching if o.episodes.balanced]
    if not balanced:
        return None
    method, episodes = max(balanced, key=lambda pair: pair[1].support.shape[1])
    shot = episodes.support.shape[1] // episodes.way
    indices = episodes.indices[0, :8, : shot + 3]  # Up to eight classes, with three queries each.
    rows = source.extract(method.views, indices.ravel(), (seed, 0), method.needs).rows
    labels, position_in_class = np.divmod(np.arange(len(rows)), indices.shape[1])
    support = position_in_class < shot
    fitted = FittedLearner.fit(method.learner, rows[support], labels[support])
    views = fitted(rows).views  # The best view of each image for each class.
    if views is None:
        return None
    boxes = np.asarray(rows.boxes)[np.arange(len(rows)), views[np.arange(len(rows)), labels]]
    return sheets.matches_sheet(source.images, indices, boxes.reshape(*indices.shape, 4), shot)


def validator(protocol: EvalConfig, data: Benchmark, precision: Precision) -> Callable[[Backbone], float]:
    """Returns a function that gives a backbone's mean accuracy on the episodes of `protocol`."""
    comparison = Comparison.of(protocol)

    def validate(backbone: Backbone) -> float:
        evaluated = set_of_images(data, protocol.split, backbone, comparison.methods, precision=precision)
        return float(comparison.run(evaluated)[0].accuracies.mean())

    return validate

"""A run's last stage. Nothing is overwritten: other settings or weights get a results file of their own."""

import dataclasses
import json
import logging
from collections.abc import Callable
from typing import Any

from fsljax import weights
from fsljax.config import Config, EvalConfig
from fsljax.core import settings, sharding, storage
from fsljax.data.benchmark import Benchmark
from fsljax.evaluation import results
from fsljax.evaluation.compare import bank_features, compare
from fsljax.evaluation.datasets import Opener, evaluate_targets
from fsljax.features import Features, save_features
from fsljax.features.extract import Extractor
from fsljax.models import Backbone
from fsljax.report import sheets
from fsljax.runs import Run, resized, training_splits

logger = logging.getLogger(__name__)


def evaluation_stage(
    config: Config, folder: Run, data: Benchmark, backbone: Backbone, resuming: bool, finished: bool = True
) -> dict[str, Any]:
    """Only a run that is `resuming` reuses stored results, and keeps features until it ends."""
    backbone, own = resized(backbone, config.eval.image_size), folder.config().eval
    asked = json.loads(json.dumps(settings.to_dict(config.eval)))
    made_from = {"weights": weights.fingerprint(backbone), "eval": asked}
    files = folder.results_files()
    if not finished or config.eval != own:
        next(files)  # `results.json` is for the finished run under its own settings.
    file = next(f for f in files if not f.exists() or storage.read_json(f).get("made_from") == made_from)
    stored = sharding.agree(file.exists())
    if stored and resuming:
        logger.info("eval: already done, in %s.", file)
        return storage.read_json(file)

    cache = folder.cache if resuming else None
    opener = Opener(backbone, str(folder.folder), training_splits(folder.folder), cache=cache)
    target = opener.target(data, config.eval)
    if isinstance(target.base, Extractor):
        bank = _bank(folder, target.base, keep=finished and config.eval.image_size == own.image_size)
        target = dataclasses.replace(target, base=bank)
    content, (outcomes,) = evaluate_targets([target], config.eval)
    content["made_from"], content["protocol"]["training_seed"] = made_from, config.seed
    assert isinstance(target.source, Extractor)
    sheet = sheets.soc_sheet(target.source, outcomes, config.eval.seed)  # Every host takes part in embedding.
    if sharding.is_leader() and not stored:
        if sheet:
            storage.write_bytes(file.with_name(f"{file.stem}-soc.png"), sheet)
        results.save_episodes(file.with_name(f"{file.stem}-episodes.npz"), outcomes, target.source)
        storage.write_json(file, content)
        logger.info("eval: wrote %s.", file)
    return {"format": storage.FORMAT, **content}


def _bank(folder: Run, base: Extractor, keep: bool) -> Features:
    """The finished run stores its bank, for evaluation on other data."""
    stored = folder.bank(base.backbone) if sharding.agree(folder.bank_file.exists()) else None
    if stored and stored.origin["data_fingerprint"] == base.fingerprint:
        return stored
    bank = bank_features(base)
    if keep and sharding.is_leader() and not folder.bank_file.exists():
        save_features(bank, folder.bank_file)
    return bank


def validator(protocol: EvalConfig, data: Benchmark) -> Callable[[Backbone], float]:
    def validate(backbone: Backbone) -> float:
        target = Opener(backbone, None, {}).target(data, protocol)
        return float(compare(target.source, protocol, target.base, target.validation)[0].accuracies.mean())

    return validate

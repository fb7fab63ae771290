"""A run's stages in order. Those that are finished are not done again."""

import dataclasses
import json
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import Float

from fsljax import preemption, settings, sharding, storage, weights
from fsljax.config import Config, TrainConfig
from fsljax.data import survey
from fsljax.data.batches import Fusion
from fsljax.data.benchmark import Benchmark
from fsljax.data.dataset import ImageSet
from fsljax.errors import UserError
from fsljax.evaluation import results
from fsljax.evaluation.compare import bank_features, compare
from fsljax.evaluation.datasets import Opener, evaluate_targets
from fsljax.features import Features, save_features
from fsljax.features.extract import Extractor
from fsljax.foreground.boxes import ForegroundBoxes
from fsljax.foreground.fusion import box_overlap, fusion_from_cos, fusion_from_single
from fsljax.foreground.saliency import saliency_boxes
from fsljax.foreground.seek import cos_inputs, seek_foreground
from fsljax.models import Backbone, build_backbone
from fsljax.preflight import check_config, check_data, validation_protocol
from fsljax.report import sheets
from fsljax.runs import Run, differences, load_backbone, resized
from fsljax.training.loop import Stage, train
from fsljax.training.objective import Objective, Setup

logger = logging.getLogger(__name__)


def run(config: Config, workdir: epath.PathLike) -> dict[str, Any]:
    """Trains and evaluates, or resumes doing so. Returns the content of the results file."""
    config, folder = check_config(config), Run(workdir)
    folder.check_config(config)
    _start(config, folder)
    data = _open(config, folder)
    backbone = _first_backbone(config)
    check_data(config, data, backbone)
    config.data.path = data.dataset.path

    with folder.claimed(config, data.describe()), preemption.watch():
        objective: Objective | None = None
        for name, stage in config.stages().items():
            seed = (2 * config.seed + (name == "train")) % 2**31
            made_from = {"weights": weights.fingerprint(backbone), "data": survey.fingerprint(data["train"])}
            fusion = _fusion(config, name, stage, folder, data, backbone)
            made_from["boxes"] = fusion.fingerprint() if fusion else ""
            rngs = nnx.Rngs(jax.random.fold_in(jax.random.key(seed), 2**31 - 1))
            setup = Setup(
                backbone, len(data["train"].classes), len(data["train"]), stage.augment, rngs, objective
            )
            objective = stage.objective.build(setup)
            validate = _validator(config, stage, data)
            inputs = data["train"], seed, made_from, fusion, validate, config.precision, config.runtime
            train(objective, Stage(name, folder.folder, stage, *inputs))
            backbone = objective.backbone
        content = _evaluate(config, folder, data, backbone, reuse=True)
        if sharding.is_leader():
            (folder.folder / "cache").rmtree(missing_ok=True)
        return content


def evaluate_run(config: Config, workdir: epath.PathLike) -> dict[str, Any]:
    """Restores the run's backbone and evaluates it. `config` may differ from the run's in `eval` alone."""
    config, folder = settings.checked(config), Run(workdir)
    if changes := differences(folder.config(), config):
        raise UserError(f"--mode eval can change only --config.eval settings, but {changes}.")
    if not config.data.path:
        raise UserError(
            f"{folder.folder} holds imported weights. Use `fsljax evaluate DATA --backbone {workdir}`."
        )
    _start(config, folder)
    if config.stages():
        backbone, progress = folder.backbone()
        finished = progress.finished and (folder.folder / list(config.stages())[-1]).exists()
    else:
        backbone, finished = _first_backbone(config), True
    data = _open(config, folder)
    folder.check_data(data.describe(config.eval.split))
    return _evaluate(config, folder, data, backbone, reuse=False, finished=finished)


def _start(config: Config, folder: Run) -> None:
    if config.runtime.compilation_cache:
        jax.config.update("jax_compilation_cache_dir", str(storage.locate(config.runtime.compilation_cache)))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    synthetic = " (synthetic)" if config.data.path.partition(":")[0] == "scenes" else ""
    logger.info("Preset:  %s:%s\nData:    %s%s", config.name, config.preset, config.data.path, synthetic)
    logger.info("Devices: %s\nFolder:  %s", sharding.describe(), folder.folder)


def _first_backbone(config: Config) -> Backbone:
    if config.init:
        return load_backbone(config.init, config.backbone.image_size)
    return build_backbone(config.backbone, config.seed)


def _open(config: Config, folder: Run) -> Benchmark:
    data = Benchmark(config.data)
    if data.unsplit:
        stored = (
            {name: split["classes"] for name, split in folder.data()["splits"].items()}
            if folder.exists()
            else {}
        )
        if set().union(*stored.values()) == set(next(iter(data.dataset.splits.values())).classes):
            data.use_split(stored)
        else:
            data.split_by_class(config.eval.way)
    return data


def _validator(config: Config, stage: TrainConfig, data: Benchmark) -> Callable[[Backbone], float] | None:
    protocol = validation_protocol(config, stage, data)
    if protocol is None:
        return None

    def validate(backbone: Backbone) -> float:
        target = Opener(backbone, None, {}).target(data, protocol)
        return float(compare(target.source, protocol, target.base, target.validation)[0].accuracies.mean())

    return validate


def _fusion(
    config: Config, name: str, stage: TrainConfig, folder: Run, data: Benchmark, backbone: Backbone
) -> Fusion | None:
    if stage.foreground == "none":
        return None
    if stage.foreground == "boxes":
        return fusion_from_single(np.asarray(data.with_boxes("train").boxes), stage.foreground_share)
    if stage.foreground != "cos":
        return fusion_from_single(_salient(folder, data["train"], stage.foreground), stage.foreground_share)
    images, file = data["train"], folder.folder / "cos" / "boxes.npz"
    if sharding.agree(file.exists()):
        logger.info("cos: already done.")
        found = ForegroundBoxes.load(file, cos_inputs(backbone, images, config.cos, config.seed))
    else:
        logger.info("cos: %d crops of each of %d images.", config.cos.crops, len(images))
        survey.warn_if_shrunk(images, backbone.config.image_size)
        found = seek_foreground(backbone, images, config.cos, config.seed, folder.folder / "cache")
        if sharding.is_leader():
            sheets.cos_sheet(images, found, file.with_name("crops.png"))
            if images.boxes is not None:
                overlap = box_overlap(images, found)
                storage.write_json(file.with_name("overlap.json"), overlap)
                logger.info(
                    "cos: mean IoU with the true box is %(top).3f; a random crop's is %(random).3f.", overlap
                )
            found.save(file)
    return fusion_from_cos(found, config.cos.enlarge)


def _salient(folder: Run, images: ImageSet, detector: str) -> Float[np.ndarray, "image 4"]:
    file, made_from = folder.folder / detector / "boxes.npz", {"data": survey.fingerprint(images)}
    if sharding.agree(file.exists()):
        return ForegroundBoxes.load(file, made_from).boxes[:, 0]
    boxes = saliency_boxes(images, detector)
    if sharding.is_leader():
        ForegroundBoxes(images.names, boxes[:, None], np.ones((len(boxes), 1)), made_from).save(file)
    return boxes


def _bank(folder: Run, base: Extractor, keep: bool) -> Features:
    """The finished run stores its bank, for evaluation on other data."""
    stored = folder.bank(base.backbone) if sharding.agree(folder.bank_file.exists()) else None
    if stored and stored.origin["data_fingerprint"] == base.fingerprint:
        return stored
    bank = bank_features(base)
    if keep and sharding.is_leader() and not folder.bank_file.exists():
        save_features(bank, folder.bank_file)
    return bank


def _evaluate(
    config: Config, folder: Run, data: Benchmark, backbone: Backbone, reuse: bool, finished: bool = True
) -> dict[str, Any]:
    """Nothing is overwritten: other settings or weights get a results file of their own."""
    backbone = resized(backbone, config.eval.image_size)
    made_from = {
        "weights": weights.fingerprint(backbone),
        "eval": json.loads(json.dumps(settings.to_dict(config.eval))),
    }
    # `results.json` is kept for the finished run under its own settings.
    files = folder.results_files()
    if not finished or config.eval != folder.config().eval:
        next(files)
    file = next(f for f in files if not f.exists() or storage.read_json(f).get("made_from") == made_from)
    stored = file.exists()
    sharding.barrier("results named")
    if stored and reuse:
        logger.info("eval: already done, in %s.", file)
        return storage.read_json(file)

    opener = Opener(
        backbone,
        str(folder.folder),
        folder.data()["splits"],
        cache=folder.folder / "cache" if reuse else None,
    )
    target = opener.target(data, config.eval)
    if isinstance(target.base, Extractor):
        target = dataclasses.replace(target, base=_bank(folder, target.base, keep=finished))
    content, (outcomes,) = evaluate_targets([target], config.eval)
    content |= {"made_from": made_from}
    content["protocol"] |= {"training_seed": config.seed}
    assert isinstance(target.source, Extractor)
    sheet = sheets.soc_sheet(target.source, outcomes, config.eval.seed)  # Every host takes part in embedding.
    if sharding.is_leader() and not stored:
        if sheet:
            storage.write_bytes(file.with_name(f"{file.stem}-soc.png"), sheet)
        results.save_episodes(file.with_name(f"{file.stem}-episodes.npz"), outcomes, target.source)
        storage.write_json(file, content)
        logger.info("eval: wrote %s.", file)
    return {"format": storage.FORMAT, **content}

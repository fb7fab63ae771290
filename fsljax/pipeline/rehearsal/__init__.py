"""Rehearses a run for `--mode check`, to project the time, memory and disk space that it will need.

Each stage runs with its real model, image size and batch size, but on a sample of its steps or images, and
writes to a temporary folder.
"""

import contextlib
import copy
import dataclasses
import datetime
import logging
import math
import shutil
import time
import uuid
from collections.abc import Iterator

import jax
import numpy as np
from etils import epath

from fsljax.config import Config, TrainConfig
from fsljax.core import preemption, resources, sharding, storage
from fsljax.core.columns import markdown_table
from fsljax.data.batches import Fusion
from fsljax.data.benchmark import Benchmark
from fsljax.models import Backbone
from fsljax.pipeline import foreground, stages
from fsljax.pipeline.checks import check_config, validation_protocol
from fsljax.pipeline.rehearsal.measure import Cost, Stopwatch, grown, timed
from fsljax.pipeline.rehearsal.sampled_evaluation import project_evaluation, size_on_disk
from fsljax.runs import Run
from fsljax.training.logs import MetricsLog
from fsljax.training.objective import Objective

logger = logging.getLogger(__name__)

_NEVER = 2**62  # An interval, in steps, that no stage reaches.
_MOST_CHECKPOINTS = 4  # A stage has at most the best, the last two, and one that is being written.
_LOG_BYTES = 500  # An estimate of the disk space that one logged step takes.


def _peak_memory() -> int:
    """Returns the peak bytes in use on the fullest local accelerator or, on a CPU, in this process.

    Neither counter can be reset, so the peak includes all earlier stages.
    """
    if sharding.on_accelerator():
        return max(
            (device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices()
        )
    return resources.peak_memory()


@dataclasses.dataclass(frozen=True)
class Projection:
    """The projected needs of one stage, which make one row of the table."""

    stage: str
    seconds: float
    work: str  # Describes how much work the stage has, as in "38,400 images".
    disk: float = 0  # In bytes, as is `memory`.
    input_wait: float | None = None  # The share of a training step that is spent waiting for input.
    memory: int = dataclasses.field(default_factory=_peak_memory)


def rehearse(config: Config, workdir: epath.PathLike) -> list[Projection]:
    """Returns what each stage of a new run would need. It changes no existing run, and leaves no file."""
    config = check_config(config)
    folder = Run(workdir)
    start = time.perf_counter()
    folder.check_config(config)
    with stages.started(config, folder), preemption.watch():
        data, backbone, record = stages.open_inputs(config, folder)
        folder.check_data(record)
        count = sum(split["images"] for split in record["splits"].values())
        rows = [Projection("start", time.perf_counter() - start, f"reading {count:,} images")]
        with _scratch(folder) as scratch:
            objective = None
            for name, stage in config.stages().items():
                fusion = _foreground(config, stage, scratch, data, backbone, rows)
                objective = _training(config, name, scratch, data, backbone, objective, fusion, rows)
                backbone = objective.backbone
            _evaluation(config, scratch, data, backbone.adjust(config.eval.image_size), rows)
            _warn_if_full(scratch.folder, sum(row.disk for row in rows))
    return rows


def table(rows: list[Projection]) -> str:
    """Formats the projections as a Markdown table, with their total in the last row."""
    total = Projection(
        stage="total",
        seconds=sum(r.seconds for r in rows),
        work="",
        disk=sum(r.disk for r in rows),
        memory=max(r.memory for r in rows),
    )
    header = "stage", "projected time", "peak memory", "input wait", "disk", "work"
    cells = []
    for row in (*rows, total):
        wait = "" if row.input_wait is None else f"{row.input_wait:.0%}"
        cells.append(
            [row.stage, _duration(row.seconds), _bytes(row.memory), wait, _bytes(row.disk), row.work]
        )
    return markdown_table(header, cells)


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=math.ceil(seconds)))


def _bytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"


@contextlib.contextmanager
def _scratch(run: Run) -> Iterator[Run]:
    """Creates a temporary run folder, and afterwards removes it and any parents that were made for it.

    It lies inside the folder that the run will have, or beside that folder if the run exists, so that it is
    on the same storage. No run ever reads it.
    """
    place = run.folder.parent if run.exists() else run.folder
    scratch = Run(place / sharding.broadcast_from_leader(f".check-{uuid.uuid4().hex[:8]}"))
    local = not storage.in_bucket(place)
    made = [folder for folder in (place, *place.parents) if local and not storage.exists(folder)]
    try:
        with sharding.refusing_together(), storage.translated("write in", place):
            if sharding.is_leader():
                scratch.folder.mkdir(parents=True)
        yield scratch
        sharding.barrier("rehearsed")
    finally:
        if sharding.is_leader() and storage.exists(scratch.folder):
            with storage.translated("remove", scratch.folder):
                scratch.folder.rmtree()
            with contextlib.suppress(OSError):  # Someone else has put something there since.
                for folder in made:
                    folder.rmdir()


def _foreground(
    config: Config,
    stage: TrainConfig,
    scratch: Run,
    data: Benchmark,
    backbone: Backbone,
    rows: list[Projection],
) -> Fusion | None:
    """Times the search for boxes on a sample, and adds its projection to `rows`.

    It returns the fusion sampling to rehearse training with. A stage that needs no search adds no projection.
    """
    if stage.foreground not in foreground.FINDERS:
        return foreground.foreground_stage(config, stage, scratch, data, backbone)
    logger.info("%s: on a sample of the images.", stage.foreground)
    images, found = data["train"], []
    finder = foreground.FINDERS[stage.foreground](config, stage, backbone)
    foreground.true_boxes(data)  # Warns of a broken file.

    def sample(count: int) -> Cost:
        # Images are sorted by class, so all classes of this sample but the last are complete.
        first = images.take(np.arange(count))
        return timed(lambda: found.append(finder.search(first)))

    cost, count = grown(sample, least=4, most=len(images))
    # The sample's boxes are repeated for all images. Training takes as long on another image's boxes.
    sampled = finder.fusion(found[-1])
    repeated = np.arange(len(images)) % count
    fusion = Fusion(sampled.boxes[repeated], sampled.probabilities[repeated])
    disk = 2 * (fusion.boxes.nbytes + fusion.probabilities.nbytes) + sum(map(len, images.names))
    seconds = (cost * (len(images) / count)).total
    rows.append(Projection(stage.foreground, seconds, f"{len(images):,} images", disk))
    return fusion


def _training(
    config: Config,
    name: str,
    scratch: Run,
    data: Benchmark,
    backbone: Backbone,
    earlier: Objective | None,
    fusion: Fusion | None,
    rows: list[Projection],
) -> Objective:
    """Times the first steps of a stage, adds its projections to `rows`, and returns its objective."""
    stage = config.stages()[name]
    clock = Stopwatch()
    validation = Cost()  # The projected cost of one validation, which `validate` sets.
    steps = stage.length(len(data["train"]))
    protocol = validation_protocol(config.eval, stage, data)
    once = copy.deepcopy(config)  # This copy validates and saves only at the last step.
    once.runtime.checkpoint_every = once.stages()[name].validation.every = _NEVER
    once.runtime.profile = False

    def validate(trained: Backbone) -> float:
        nonlocal validation
        assert protocol
        validation, _, accuracy = project_evaluation(
            protocol, data, trained, scratch.cache / name, config.precision
        )
        return accuracy

    start = time.perf_counter()
    with contextlib.closing(MetricsLog(scratch.folder)) as log:
        objective = stages.training_stage(
            once,
            name,
            scratch,
            images=data["train"],
            backbone=backbone,
            earlier=earlier,
            fusion=fusion,
            validate=validate if protocol else None,
            log=log,
            clock=clock,
        )
    # This time includes the real stage's fixed costs: compiling, starting the input, one save and a restore.
    rehearsed = time.perf_counter() - start - clock.spent["validation"]

    step, input_wait = clock.rate()
    # The real stage validates at these steps. It saves at each of them, and at every checkpoint interval.
    validated = {*range(stage.validation.every, steps, stage.validation.every), steps} if protocol else set()
    checkpointed = {*range(config.runtime.checkpoint_every, steps, config.runtime.checkpoint_every), steps}
    saves = len(checkpointed | validated)
    # A checkpoint is written in the background, so writing delays training only if it outlasts the steps
    # between two saves.
    save = clock.spent["copy"] + max(clock.spent["write"] - step * steps / saves, 0)
    seconds = rehearsed + step * (steps - clock.steps) + save * (saves - 1)
    checkpoint_bytes = size_on_disk(scratch.folder / name) * min(saves, _MOST_CHECKPOINTS)
    disk = checkpoint_bytes + _LOG_BYTES * steps / config.runtime.log_every
    work = f"{steps:,} steps of {step:.3g} s; {saves:,} × save of {clock.spent['write']:.2g} s"
    rows.append(Projection(name, seconds, work, disk, input_wait))
    if validated:
        work = f"{len(validated):,} × {validation.seconds:.3g} s"
        rows.append(Projection(f"{name} validation", (validation * len(validated)).total, work))
    return objective


def _evaluation(
    config: Config, scratch: Run, data: Benchmark, backbone: Backbone, rows: list[Projection]
) -> None:
    """Times the final evaluation on a sample, and adds its projection to `rows`."""
    logger.info("eval: on a sample of the images and episodes.")
    protocol = config.eval
    with stages.evaluating():
        cost, disk, _ = project_evaluation(protocol, data, backbone, scratch.cache / "eval", config.precision)
    work = f"{protocol.repeats * protocol.episodes:,} episodes of {', '.join(protocol.methods)}"
    rows.append(Projection("eval", cost.total, work, disk))


def _warn_if_full(folder: epath.Path, needed: float) -> None:
    if not storage.in_bucket(folder) and (free := shutil.disk_usage(folder).free) < needed:
        logger.warning("The run needs %s of disk, but only %s is free there.", _bytes(needed), _bytes(free))

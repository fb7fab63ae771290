"""`--mode check`: a sample of every stage at full size, from which the whole run's needs are projected."""

import contextlib
import copy
import dataclasses
import datetime
import logging
import math
import resource
import shutil
import sys
import time
import uuid
from collections.abc import Iterator

import jax
import numpy as np
from etils import epath

from fsljax.config import Config, TrainConfig
from fsljax.core import preemption, sharding, storage
from fsljax.data.batches import Fusion
from fsljax.data.benchmark import Benchmark
from fsljax.models import Backbone
from fsljax.pipeline import foreground, stages
from fsljax.pipeline.checks import check_config, validation_protocol
from fsljax.pipeline.measure import Cost, Stopwatch, grown, timed
from fsljax.pipeline.sampled_evaluation import project_evaluation, size_on_disk
from fsljax.runs import Run
from fsljax.training.logs import MetricsLog
from fsljax.training.objective import Objective

logger = logging.getLogger(__name__)

_NEVER = 2**62
_HELD = 4  # Checkpoints at most: the best, the last two, and one that is being written.


def _peak_memory() -> int:
    """A device's or, on a CPU, the process's. Neither count can be reset, so it is the peak so far."""
    if sharding.on_accelerator():
        return max(
            (device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices()
        )
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@dataclasses.dataclass(frozen=True)
class Projection:
    stage: str
    seconds: float
    work: str
    disk: float = 0  # Bytes, like `memory`.
    input_wait: float | None = None
    memory: int = dataclasses.field(default_factory=_peak_memory)


def rehearse(config: Config, workdir: epath.PathLike) -> list[Projection]:
    """What a run from the start would need, stage by stage. It changes no run, and leaves no file."""
    config, folder, start = check_config(config), Run(workdir), time.perf_counter()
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
    whole = Projection(
        "total",
        sum(r.seconds for r in rows),
        "",
        sum(r.disk for r in rows),
        None,
        max(r.memory for r in rows),
    )
    cells = [["stage", "projected time", "peak memory", "input wait", "disk", "work"]]
    for row in (*rows, whole):
        wait = "" if row.input_wait is None else f"{row.input_wait:.0%}"
        cells.append(
            [row.stage, _duration(row.seconds), _bytes(row.memory), wait, _bytes(row.disk), row.work]
        )
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=math.ceil(seconds)))


def _bytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"


@contextlib.contextmanager
def _scratch(run: Run) -> Iterator[Run]:
    """Where the run will be, or beside it if it is there already. No run ever looks in this folder."""
    place = run.folder.parent if run.exists() else run.folder
    scratch = Run(place / sharding.agree(f".check-{uuid.uuid4().hex[:8]}"))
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
    if stage.foreground not in foreground.FINDERS:
        return foreground.foreground_stage(config, stage, scratch, data, backbone)
    logger.info("%s: on a sample of the images.", stage.foreground)
    images, found = data["train"], []
    finder = foreground.FINDERS[stage.foreground](config, stage, backbone)
    foreground.true_boxes(data)  # Warns of a broken file.

    def sample(count: int) -> Cost:
        first = images.take(np.arange(count))  # Whole classes, as far as they go.
        return timed(lambda: found.append(finder.search(first)))

    cost, count = grown(sample, 4, len(images))
    # Training takes as long on another image's boxes as on its own.
    fusion, again = finder.fusion(found[-1]), np.arange(len(images)) % count
    fusion = Fusion(fusion.boxes[again], fusion.probabilities[again])
    disk = 2 * (fusion.boxes.nbytes + fusion.probabilities.nbytes) + sum(map(len, images.names))
    rows.append(
        Projection(stage.foreground, (cost * (len(images) / count)).total, f"{len(images):,} images", disk)
    )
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
    stage, clock, validation = config.stages()[name], Stopwatch(), Cost()
    steps, protocol = stage.length(len(data["train"])), validation_protocol(config.eval, stage, data)
    once = copy.deepcopy(config)  # Validates and saves at the last step alone.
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
        inputs = data["train"], backbone, earlier, fusion, validate if protocol else None
        objective = stages.training_stage(once, name, scratch, *inputs, log, clock)
    # This has compiled, started the input, saved and restored, as the stage itself will.
    rehearsed = time.perf_counter() - start - clock.spent["validation"]

    step, input_wait = clock.rate()
    validated = {*range(stage.validation.every, steps, stage.validation.every), steps} if protocol else set()
    saves = len(
        {*range(config.runtime.checkpoint_every, steps, config.runtime.checkpoint_every), steps} | validated
    )
    # Writing holds training up only if it outlasts the steps between two saves.
    save = clock.spent["copy"] + max(clock.spent["write"] - step * steps / saves, 0)
    seconds = rehearsed + step * (steps - clock.steps) + save * (saves - 1)
    disk = size_on_disk(scratch.folder / name) * min(saves, _HELD) + 500 * steps / config.runtime.log_every
    work = f"{steps:,} steps of {step:.3g} s; {saves:,} × save of {clock.spent['write']:.2g} s"
    rows.append(Projection(name, seconds, work, disk, input_wait))
    if validated:
        work = f"{len(validated):,} × {validation.seconds:.3g} s"
        rows.append(Projection(f"{name} validation", (validation * len(validated)).total, work))
    return objective


def _evaluation(
    config: Config, scratch: Run, data: Benchmark, backbone: Backbone, rows: list[Projection]
) -> None:
    logger.info("eval: on a sample of the images and episodes.")
    protocol = config.eval
    with stages.evaluating():
        cost, disk, _ = project_evaluation(protocol, data, backbone, scratch.cache / "eval", config.precision)
    work = f"{protocol.repeats * protocol.episodes:,} episodes of {', '.join(protocol.methods)}"
    rows.append(Projection("eval", cost.total, work, disk))


def _warn_if_full(folder: epath.Path, needed: float) -> None:
    if not storage.in_bucket(folder) and (free := shutil.disk_usage(folder).free) < needed:
        logger.warning("The run needs %s of disk, but only %s is free there.", _bytes(needed), _bytes(free))

"""The training loop, for every objective."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from etils import epath
from flax import nnx

from fsljax.config import Precision, RuntimeConfig, TrainConfig
from fsljax.core import preemption, sharding
from fsljax.core.errors import UserError
from fsljax.core.progress import progress as progress_bar
from fsljax.data.batches import Batch, Fusion, affordable_workers, prefetched, training_batches
from fsljax.data.dataset import ImageSet
from fsljax.models import Backbone
from fsljax.training.logs import MetricsLog
from fsljax.training.objective import Objective
from fsljax.training.step import State, make_step
from fsljax.weights.checkpoint import Checkpoints, Progress

logger = logging.getLogger(__name__)

_PROFILED = range(5, 15)  # Steps since this start. The first ones compile and fill the input queue.


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    run: epath.Path
    config: TrainConfig
    images: ImageSet
    seed: int
    made_from: dict[str, Any]  # Fingerprints of its inputs. A checkpoint made from others is refused.
    fusion: Fusion | None = None
    validate: Callable[[Backbone], float] | None = None
    precision: Precision = "auto"
    runtime: RuntimeConfig = dataclasses.field(default_factory=RuntimeConfig)


def train(objective: Objective, stage: Stage) -> None:
    """Trains, or goes on from the last checkpoint, and leaves `objective` as it was at the kept one."""
    steps, checkpoints = stage.config.length(len(stage.images)), Checkpoints(stage.run / stage.name)
    step, first = make_step(objective, stage.config.optimizer, steps, stage.seed, stage.precision)

    def resume(at: int) -> tuple[State, Progress]:
        progress = checkpoints.progress(at)
        if changed := [
            name for name, value in stage.made_from.items() if progress.made_from.get(name) != value
        ]:
            raise UserError(
                f"{checkpoints.folder} was trained from other {' and '.join(changed)} than this run now has. "
                "Use another --workdir, or move that folder away to train it again."
            )
        checkpoints.restore(progress.kept_step, first)  # Without it this checkpoint is of no use.
        return checkpoints.restore(at, first), progress

    fresh = first, Progress(dataclasses.asdict(objective.backbone.config), stage.made_from, steps)
    state, progress = checkpoints.newest(resume) or fresh
    if progress.finished:
        logger.info("%s: already done.", stage.name)
    else:
        logger.info(
            "%s: %s, from step %d to %d.", stage.name, stage.config.objective.name, progress.step, steps
        )
        state = _run(objective, stage, step, state, progress, checkpoints)
    state = checkpoints.restore(progress.kept_step, state)
    nnx.update(objective, state.params, state.rest)


def _run(
    objective: Objective,
    stage: Stage,
    step: Callable,
    state: State,
    progress: Progress,
    checkpoints: Checkpoints,
) -> State:
    config, runtime, start = stage.config, stage.runtime, progress.step
    with (
        _batches(stage, objective.backbone, start) as batches,
        contextlib.closing(MetricsLog(stage.run, stage.name, start)) as log,
        progress_bar(stage.name, progress.steps, "steps", start) as advance,
        contextlib.ExitStack() as profiling,
    ):
        clock, note, previous = _Clock(), "", None
        for n in range(start + 1, progress.steps + 1):
            if runtime.profile and n - start == _PROFILED.start:
                profiling.enter_context(jax.profiler.trace(str(stage.run / "tensorboard" / stage.name)))
            if n - start == _PROFILED.stop:
                profiling.close()
            with clock.waiting():
                batch = sharding.shard(next(batches))
            state, metrics = step(state, batch, np.int32(n - 1))
            # Reading the loss one step late keeps the device busy meanwhile.
            _check_finite(stage, n - 1, previous)
            previous, last = metrics["loss"], n == progress.steps

            if last or n % runtime.log_every == 0:
                _check_finite(stage, n, previous)
                figures = {name: float(value) for name, value in metrics.items()}
                log.write(n, figures | clock.lap(config.batch_size))
                note = f"loss {figures['loss']:.3f}"
            advance(1, note)

            validating = stage.validate and (last or n % config.validation.every == 0)
            stopping = preemption.requested()
            if last or validating or stopping or n % runtime.checkpoint_every == 0:
                with clock.paused():
                    _check_finite(stage, n, previous, *jax.tree.leaves(state))
                    nnx.update(objective, state.params, state.rest)
                    before = dataclasses.replace(progress)
                    _record(stage, objective.backbone, n, progress, log, bool(validating))
                    log.flush()
                    checkpoints.save(state, progress, before)
            if stopping:
                raise preemption.Preempted
    return state


def _record(
    stage: Stage, backbone: Backbone, n: int, progress: Progress, log: MetricsLog, validating: bool
) -> None:
    progress.step = n
    if stage.validate and validating:
        accuracy = stage.validate(backbone)
        log.write(n, {"validation_accuracy": accuracy})
        logger.info("%s: step %d, validation accuracy %.2f", stage.name, n, accuracy)
        if progress.best_accuracy is None or accuracy > progress.best_accuracy:
            progress.best_accuracy, progress.kept_step = accuracy, n
    if progress.best_accuracy is None or stage.config.validation.keep == "last":
        progress.kept_step = n


def _check_finite(stage: Stage, n: int, *arrays: jax.Array | None) -> None:
    if not all(np.isfinite(array).all() for array in arrays if array is not None):
        steps = Checkpoints(stage.run / stage.name).steps()
        kept = (
            f"The last good checkpoint, of step {steps[0]}, is kept" if steps else "No checkpoint was written"
        )
        raise UserError(
            f"{stage.name}: the loss or the weights became non-finite at step {n}. {kept}. "
            f"Try a lower --config.{stage.name}.optimizer.learning_rate in another --workdir."
        )


def _batches(
    stage: Stage, backbone: Backbone, start: int
) -> contextlib.AbstractContextManager[Iterator[Batch]]:
    rows = sharding.host_rows(stage.config.batch_size)
    batches = training_batches(stage.images, stage.config, backbone.config, stage.seed, stage.fusion, rows)
    workers = stage.runtime.workers
    if workers < 0:  # On a CPU, the cores are better spent on the step.
        workers = affordable_workers(stage.images) if sharding.on_accelerator() else 0
    return prefetched(batches[start : stage.config.length(len(stage.images))], workers=workers)


class _Clock:
    """Images a second, and the share of the time spent waiting for them, since the last lap."""

    def __init__(self) -> None:
        self.start, self.waited, self.steps = time.perf_counter(), 0.0, 0

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.waited += time.perf_counter() - start
        self.steps += 1

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.start += time.perf_counter() - start

    def lap(self, batch_size: int) -> dict[str, float]:
        now = time.perf_counter()
        seconds = now - self.start
        figures = {
            "images_per_second": self.steps * batch_size / seconds,
            "input_wait": self.waited / seconds,
        }
        self.start, self.waited, self.steps = now, 0.0, 0
        return figures

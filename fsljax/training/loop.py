"""The training loop, which all objectives share. It also logs, validates, saves checkpoints and resumes."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath
from flax import nnx

from fsljax.config import Precision, RuntimeConfig, TrainConfig
from fsljax.core import preemption, sharding
from fsljax.core.errors import DamagedFile, UserError
from fsljax.core.progress import progress as progress_bar
from fsljax.core.user_code import is_ours
from fsljax.data.batches import Fusion, Planner
from fsljax.data.dataset import ImageSet
from fsljax.models import Backbone
from fsljax.models.precision import extraction_dtype, training_dtype
from fsljax.training import memory
from fsljax.training.clock import Clock
from fsljax.training.compilation import CompiledStep, compile_to_fit
from fsljax.training.logs import MetricsLog
from fsljax.training.objective import Objective
from fsljax.training.step import State, first_state, make_step
from fsljax.weights import same_fingerprint
from fsljax.weights.checkpoint import Checkpoints, Progress

logger = logging.getLogger(__name__)

# The steps that are profiled, counted from the start or resumption. Earlier ones warm up and fill the input
# queue.
_PROFILED = range(5, 15)


@dataclasses.dataclass(frozen=True)
class Stage:
    """Everything that the loop needs to train one stage, apart from the objective."""

    name: str  # "pretrain" or "train", which is also the name of the folder of its checkpoints.
    run: epath.Path  # The run's folder.
    config: TrainConfig
    images: ImageSet
    seed: int
    made_from: dict[str, Any]  # Fingerprints of the inputs. A checkpoint made from other inputs is refused.
    fusion: Fusion | None = None  # The foreground boxes to sample from, if there are any.
    validate: Callable[[Backbone], float] | None = None  # Returns a backbone's validation accuracy.
    precision: Precision = "auto"
    runtime: RuntimeConfig = dataclasses.field(default_factory=RuntimeConfig)


def train(objective: Objective, stage: Stage, log: MetricsLog, clock: Clock) -> None:
    """Trains `objective` in place, resuming from the stage's last checkpoint if there is one.

    Afterwards `objective` has the weights of the kept checkpoint. That is the best on validation, or the last
    if the stage does not validate or `validation.keep` is "last".
    """
    checkpoints = Checkpoints(stage.run / stage.name)
    state, progress = _starting_point(objective, stage, checkpoints)
    if progress.finished:
        logger.info("%s: already done.", stage.name)
    else:
        stage = dataclasses.replace(stage, precision=_precision(objective, stage, progress))
        dtype = extraction_dtype(stage.precision)
        progress.made_from = progress.made_from | {"precision": dtype}
        what = f"{stage.config.objective.name} in {dtype}"
        logger.info("%s: %s, from step %d to %d.", stage.name, what, progress.step, progress.steps)
        log.begin(stage.name, progress.step)
        work = f"{stage.name}: a batch of {stage.config.batch_size}"
        with checkpoints, memory.fitting(work, memory.advice(stage.name, stage.config, stage.runtime)):
            step = compile_stage(objective, stage, state, steps_left=progress.steps - progress.step)
            state = _run(objective, stage, step, state, progress, checkpoints, log, clock)
    state = checkpoints.restore(progress.kept_step, state)
    nnx.update(objective, state.params, state.rest)


def _starting_point(objective: Objective, stage: Stage, checkpoints: Checkpoints) -> tuple[State, Progress]:
    """Returns the state and progress of the newest undamaged checkpoint, or else of a new stage."""
    first = sharding.replicate(first_state(objective, stage.config.optimizer))
    finished = False  # Whether any checkpoint that was tried, even a damaged one, had finished the stage.

    def resume(at: int) -> tuple[State, Progress]:
        nonlocal finished
        progress = checkpoints.progress(at)
        stored = stage.made_from | progress.made_from  # An input that was not recorded counts as unchanged.
        changed = [name for name, now in stage.made_from.items() if not same_fingerprint(stored[name], now)]
        if changed:
            raise UserError(
                f"{checkpoints.folder} was trained from other {' and '.join(changed)} than this run now has. "
                "Use another --workdir, or move that folder away to train it again."
            )
        finished |= progress.finished
        state = checkpoints.restore(at, first)
        try:
            if progress.kept_step != at:  # Check now that the kept checkpoint can be read at the end.
                checkpoints.restore(progress.kept_step, first)
        except DamagedFile as error:
            if finished:  # Later stages and results depend on the kept checkpoint, so none may replace it.
                raise
            logger.warning("%s It was the best so far. Choosing the best afresh, from step %d on.", error, at)
            progress.kept_step, progress.best_accuracy = at, None
        return state, progress

    steps = stage.config.length(len(stage.images))
    fresh = Progress(
        backbone=dataclasses.asdict(objective.backbone.config), made_from=stage.made_from, steps=steps
    )
    return checkpoints.newest(resume) or (first, fresh)


def _precision(objective: Objective, stage: Stage, progress: Progress) -> Precision:
    """Resolves "auto" on a CPU. A resumed stage keeps the type that it began in, even on another CPU."""
    if stage.precision != "auto" or sharding.on_accelerator():
        return stage.precision
    if progress.step:
        return progress.made_from.get("precision", "float32")
    # A user's objective may take second derivatives, which a CPU's bfloat16 layers do not have.
    return training_dtype("auto", objective.backbone) if is_ours(objective) else "float32"


def compile_stage(objective: Objective, stage: Stage, state: State, steps_left: int) -> CompiledStep:
    """Compiles the stage's training step, and chooses where its images are kept so that it fits in memory."""
    config, steps = stage.config, stage.config.length(len(stage.images))
    return compile_to_fit(
        stage.name,
        functools.partial(make_step, objective, config.optimizer, steps, stage.seed, stage.precision),
        state,
        Planner(stage.images, config, objective.backbone.config, stage.seed, stage.fusion),
        steps=steps_left,
        runtime=stage.runtime,
    )


def _run(
    objective: Objective,
    stage: Stage,
    step: CompiledStep,
    state: State,
    progress: Progress,
    checkpoints: Checkpoints,
    log: MetricsLog,
    clock: Clock,
) -> State:
    """Takes the stage's remaining steps, and returns the last state. It updates `progress` in place.

    If a signal asks the run to stop, it saves a checkpoint and raises `Preempted`.
    """
    config, runtime, start = stage.config, stage.runtime, progress.step

    def check_finite(n: int, tree: Any) -> None:
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(tree)):
            raise _diverged(stage.name, n, checkpoints)

    with (
        step.feed.inputs(range(start, progress.steps), runtime) as all_inputs,
        progress_bar(stage.name, progress.steps, "steps", start) as advance,
        contextlib.ExitStack() as profiling,
    ):
        n = start  # The number of the step that is under way, counted from 1.
        note = ""  # The text beside the progress bar.
        loss = None
        last = False
        leaves, structure = jax.tree.flatten(state)
        counter = sharding.replicate(np.int32(start))  # The number of finished steps, on the devices.
        clock.start()
        while not last:
            n += 1
            if runtime.profile and n - start == _PROFILED.start:
                profiling.enter_context(jax.profiler.trace(str(stage.run / "tensorboard" / stage.name)))
            if n - start == _PROFILED.stop:
                profiling.close()
            with clock.timing("input"):
                inputs = next(all_inputs)
            leaves, counter, metrics = step.run(leaves, counter, inputs)
            # Reading a loss waits for its step. Checking the previous step's loss keeps the device busy
            # meanwhile.
            check_finite(n - 1, loss)
            loss = metrics["loss"]
            last = clock.enough(n - start) or n == progress.steps

            if last or n % runtime.log_every == 0:
                check_finite(n, loss)
                figures = {name: float(value) for name, value in metrics.items()}
                log.write(n, figures | clock.lap(n - start, config.batch_size))
                note = f"loss {figures['loss']:.3f}"
                checkpoints.check()
            advance(1, note)

            validating = stage.validate and (last or n % config.validation.every == 0)
            stopping = preemption.requested()
            if last or validating or stopping or n % runtime.checkpoint_every == 0:
                check_finite(n, loss)
                state = jax.tree.unflatten(structure, leaves)
                with clock.timing("copy"):
                    # The checkpoint is written in the background while the next step reuses the state's
                    # buffers, so it needs a copy on the host.
                    snapshot = jax.tree.map(np.array, state)
                    check_finite(n, snapshot)
                before = dataclasses.replace(progress)  # A copy, because `_record` changes `progress`.
                accuracy = None
                if validating:
                    nnx.update(objective, state.params, state.rest)
                    with clock.timing("validation"):
                        accuracy = _validate(stage, objective.backbone, n, log)
                _record(progress, n, accuracy, config.validation.keep)
                log.flush()
                with clock.timing("write"):
                    checkpoints.start_saving(snapshot, progress, before)
                    if last or stopping:
                        checkpoints.wait()
            if stopping:
                raise preemption.Preempted
    return state


def _validate(stage: Stage, backbone: Backbone, n: int, log: MetricsLog) -> float:
    assert stage.validate
    setting = f"--config.{stage.name}.validation"
    with memory.fitting(f"{stage.name}: validation", f"Try {setting}.method=proto, or {setting}.every=0."):
        accuracy = stage.validate(backbone)
    log.write(n, {"validation_accuracy": accuracy})
    logger.info("%s: step %d, validation accuracy %.2f", stage.name, n, accuracy)
    return accuracy


def _record(progress: Progress, n: int, accuracy: float | None, keep: str) -> None:
    """Advances `progress` to step `n`, and updates its best accuracy and its kept step."""
    progress.step = n
    if accuracy is not None and (progress.best_accuracy is None or accuracy > progress.best_accuracy):
        progress.best_accuracy, progress.kept_step = accuracy, n
    if progress.best_accuracy is None or keep == "last":
        progress.kept_step = n


def _diverged(name: str, n: int, checkpoints: Checkpoints) -> UserError:
    """Returns the error to raise when the loss or the weights are no longer finite."""
    checkpoints.wait()
    steps = checkpoints.steps()
    kept = f"The last good checkpoint, of step {steps[0]}, is kept" if steps else "No checkpoint was written"
    return UserError(
        f"{name}: the loss or the weights became non-finite at step {n}. {kept}. "
        f"Try a lower --config.{name}.optimizer.learning_rate in another --workdir."
    )

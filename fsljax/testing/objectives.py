"""Checks a training objective for the mistakes that JAX lets pass without an error."""

import dataclasses
import math
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import cloudpickle
import jax
import numpy as np
import optax
from flax import nnx

from fsljax.config import ObjectiveConfig, OptimizerConfig, TrainConfig
from fsljax.core import sharding
from fsljax.core.errors import UserError
from fsljax.core.user_code import is_ours
from fsljax.data.batches import Batch
from fsljax.models import BACKBONES, Backbone, BackboneConfig, build_backbone
from fsljax.testing.indices import with_index_faults
from fsljax.training.objective import Setup
from fsljax.training.step import first_state, make_step

# There are more classes and images than a batch has rows, so that a label or an index is out of range for
# an array whose size was taken from the batch, the episode or the feature.
_CLASSES, _IMAGES_PER_CLASS = 67, 3
_MIN_BATCH_SIZE = 16
_STEPS = 3  # A layer that starts at zero hides the gradients of the layers before it in the first step.
_SIMULATED_DEVICES = 4
# Without weight decay, the momentum of a weight stays zero exactly if its gradient does.
_OPTIMIZER = OptimizerConfig(learning_rate=1e-3, weight_decay=0.0, schedule="constant")


def check_objective(
    objective: ObjectiveConfig,
    *,
    earlier: ObjectiveConfig | None = None,
    backbone: BackboneConfig | None = None,
    tolerance: float = 1e-3,
) -> None:
    """Trains an objective for a few steps on random images, and raises AssertionError if it misbehaves.

    No index may be out of range, the loss and gradients must be finite, and every trained weight must get a
    gradient. The result must also not depend on the number of devices. A second process checks that on
    simulated CPU devices, so one real device is enough.

    `earlier` is the objective of a previous stage, if this one needs a teacher. `backbone` replaces the tiny
    Conv-4 that is trained by default. `tolerance` is the relative difference allowed between device counts.
    """
    assert isinstance(objective, ObjectiveConfig), (
        "Give an instance of the objective's config, as in Cosine()."
    )
    devices = len(sharding.devices())
    # A batch must divide among either number of devices, and hold at least two whole episodes.
    unit = math.lcm(devices, _SIMULATED_DEVICES, 2 * math.prod(objective.episode() or ()))
    stage = TrainConfig(objective, batch_size=unit * math.ceil(_MIN_BATCH_SIZE / unit), optimizer=_OPTIMIZER)
    objective.check(stage, earlier or ObjectiveConfig())
    backbone = backbone or BackboneConfig("conv4", widths=(8, 12), image_size=12)
    trial = _Trial(stage, earlier, backbone, backbone_class=BACKBONES.find(backbone.name))
    try:
        here = trial.run()
    except UserError as error:  # The step itself refuses a constant index that is out of range.
        raise AssertionError(str(error)) from error

    assert not here.index_faults, (
        f"An index is out of range at {' and '.join(here.index_faults)}. JAX would clamp or ignore it. "
        "If you mean that, clip the index yourself."
    )
    assert np.isfinite(here.losses).all(), f"The loss is not finite: {here.losses}."
    broken = [name for name, gradient in here.gradients.items() if not np.isfinite(gradient).all()]
    assert not broken, f"The gradient is not finite for {', '.join(broken)}."
    unused = [name for name, gradient in here.gradients.items() if not gradient.any()]
    assert not unused, (
        f"There is no gradient for {', '.join(unused)}. Use each weight in the loss, or keep it under an "
        "attribute named `frozen`."
    )

    other_devices = _SIMULATED_DEVICES if devices == 1 else 1
    there = _run_on_cpu_devices(trial, other_devices).vectors()
    for what, ours in here.vectors().items():
        theirs, allowed = there[what], tolerance * np.linalg.norm(ours)
        assert ours.shape == theirs.shape and np.linalg.norm(ours - theirs) <= allowed, (
            f"The {what} depends on the number of devices: it differs between {devices} and {other_devices}. "
            "Write the loss for the whole batch, and take random numbers only from `train` and `setup.rngs`."
        )


@dataclasses.dataclass(frozen=True)
class _TrialResult:
    """What a few steps of training gave. The arrays are keyed by their dotted names in the objective."""

    index_faults: list[str]  # The lines of code at which an index was out of range.
    losses: np.ndarray
    gradients: dict[str, np.ndarray]  # Each is a decaying sum over the steps.
    variables: dict[str, np.ndarray]  # The state that the optimiser does not train, such as a queue.

    def vectors(self) -> dict[str, np.ndarray]:
        """Returns everything that must not depend on the devices, as named vectors."""
        vectors = {
            "loss": self.losses,
            "gradient": np.concatenate([x.ravel() for x in self.gradients.values()]),
        }
        return vectors | {f"variable {name}": x.ravel().astype(float) for name, x in self.variables.items()}


@dataclasses.dataclass(frozen=True)
class _Trial:
    """A few steps of training on random images. It can be sent to another process."""

    stage: TrainConfig
    earlier: ObjectiveConfig | None
    backbone: BackboneConfig
    # The backbone's class travels with the trial, because another process has not registered a user's.
    backbone_class: Callable[..., Backbone]

    def run(self) -> _TrialResult:
        """Trains on this process's devices, with the step that `fsljax run` uses."""
        way, _ = self.stage.objective.episode() or (0, 0)
        classes = _CLASSES + way
        setup = Setup(
            backbone=build_backbone(self.backbone),
            classes=classes,
            images=classes * _IMAGES_PER_CLASS,
            augment=self.stage.augment,
            rngs=nnx.Rngs(0),
        )
        if self.earlier:
            teacher = self.earlier.build(setup)
            setup = dataclasses.replace(setup, backbone=teacher.backbone, earlier=teacher)
        objective = self.stage.objective.build(setup)
        step = make_step(objective, _OPTIMIZER, steps=_STEPS, seed=0, precision="float32")
        compiled_step = jax.jit(with_index_faults(step), out_shardings=sharding.replicated())

        state, losses = sharding.replicate(first_state(objective, _OPTIMIZER)), []
        index_faults: set[str] = set()
        rng = np.random.default_rng(0)
        for n in range(_STEPS):
            (state, metrics), faults = compiled_step(state, self._batch(rng, classes), np.int32(n))
            index_faults.update(place for place, fault in faults.items() if fault)
            losses.append(float(metrics["loss"]))
        return _TrialResult(
            index_faults=sorted(index_faults),
            losses=np.array(losses),
            gradients=_by_name(optax.tree.get(state.optimizer, "trace")),
            variables=_by_name(state.rest),
        )

    def _batch(self, rng: np.random.Generator, classes: int) -> Batch:
        """Returns a batch of noise, in episodes or in pairs of one class. The last class is always in it."""
        rows, views, size = self.stage.batch_size, self.stage.objective.views(), self.backbone.image_size
        episode = self.stage.objective.episode()
        way, per_class = episode or (rows // 2, 2)
        chosen = [
            [classes - 1, *rng.permutation(classes - 1)[: way - 1]] for _ in range(rows // (way * per_class))
        ]
        labels = np.repeat(chosen, per_class).astype(np.int32)
        # Counting down gives the first row the index of the very last image.
        indices = (labels + 1) * _IMAGES_PER_CLASS - 1 - np.arange(rows, dtype=np.int32) % _IMAGES_PER_CLASS
        order = np.arange(rows) if episode else rng.permutation(rows)
        return Batch(
            pixels=sharding.shard(rng.integers(0, 256, (rows, views, size, size, 3), np.uint8)),
            zoom=sharding.shard(np.ones((rows, views), np.float32)),
            labels=sharding.shard(labels[order]),
            indices=sharding.shard(indices[order]),
        )


def _by_name(state: nnx.State) -> dict[str, np.ndarray]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _run_on_cpu_devices(trial: _Trial, devices: int) -> _TrialResult:
    """Runs the trial in a new process, because JAX fixes its number of devices when it starts."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "exchange")
        file.write_bytes(_pickled(trial))
        program = f"import sys, {__name__} as checks; checks._serve(sys.argv[1])"
        process = subprocess.run(
            [sys.executable, "-c", program, file],
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )
        assert not process.returncode, f"The objective fails on {devices} CPU device(s):\n{process.stderr}"
        return pickle.loads(file.read_bytes())


def _pickled(trial: _Trial) -> bytes:
    """Pickles the trial with the code of its objective, whose module another process may not find."""
    objective = trial.stage.objective
    module = sys.modules.get(type(objective).__module__)
    if not module or is_ours(objective) or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return cloudpickle.dumps(trial)
    cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(trial)
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _serve(path: str) -> None:
    """Replaces the trial in a file with its result. This is all that the second process does."""
    trial = pickle.loads(Path(path).read_bytes())
    BACKBONES.setdefault(trial.backbone.name, trial.backbone_class)
    Path(path).write_bytes(pickle.dumps(trial.run()))

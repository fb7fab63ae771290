"""The real training loop: against its bare step, and with a step that does nothing."""

import contextlib
import dataclasses
import io
import statistics
import tempfile
from collections.abc import Iterator

import jax.numpy as jnp
from etils import epath
from flax import nnx
from PIL import Image

from fsljax.config import Config, RuntimeConfig, TrainConfig
from fsljax.config_files import load_config
from fsljax.data.batches import Batch
from fsljax.data.dataset import ImageSet
from fsljax.models import BackboneConfig, build_backbone
from fsljax.models.layers import TrainContext
from fsljax.models.precision import training_dtype
from fsljax.training.clock import Clock
from fsljax.training.logs import MetricsLog, read_metrics
from fsljax.training.loop import Stage, train
from fsljax.training.objective import Metrics, Objective, Setup

from .networks import bare_step, build_objective
from .stages import photos
from .timing import Effort, Row, Side, installed, race


def loops(effort: Effort) -> Iterator[Row]:
    """A CPU trains the cosine classifier on Conv-4. An accelerator trains the papers' own stages."""
    names = effort.pick(["cosine:conv4"], ["cosine:conv4"], ["cosoc:paper", "cosine:cifar"])
    for name in names:
        config = load_config(name)
        stage = next(iter(config.stages().values()))
        stage.steps, stage.augment.crop, calls = effort.pick(4, 36, 600), "resized", effort.pick(1, 2, 20)
        if effort.tiny:
            config.backbone.widths, config.backbone.image_size, stage.batch_size = (8,), 16, 4
        step = bare_step(
            config.backbone, stage, training_dtype("auto", build_backbone(config.backbone)), calls
        )
        bare = race("", "images", stage.batch_size * calls, step, {}, effort.rounds).ours
        size = (32, 32) if config.preset == "cifar" else (500, 375)
        for placement in "resident", "streamed":
            objective, images = (
                build_objective(config.backbone, stage),
                photos(64, effort.pick(1, 4, 4), size),
            )
            rate, wait = _run_loop(objective, stage, images, placement)
            work = f"`{name}` loop, {placement} JPEGs of {size[0]} × {size[1]}, waiting {wait:.0%} for input"
            yield Row(work, "images", rate, {"the bare step": bare})


class _Idle(Objective):
    """It looks at no pixel, so the compiler drops the cropping too, and only the host's work is left."""

    def __call__(self, batch: Batch, train: TrainContext) -> Metrics:
        return {"loss": jnp.mean(batch.zoom)}


def input_pipeline(effort: Effort) -> Iterator[Row]:
    """Times the host alone. The state has as many arrays as a ResNet-12's, but they are tiny."""
    exemplar, cifar = load_config("cosoc:paper"), load_config("cosine:cifar")
    small = photos(*effort.pick((2, 2), (64, 16), (64, 16)))
    rival = None
    if installed("torchvision"):
        sample = _torchvision(photos(1, count := effort.pick(4, 64, 64)), exemplar.backbone)
        rival = race("", "images", count, sample, {}, effort.rounds).ours
    # Grain's shuffle takes longer for each image, the further a set's size is below 65,536.
    larger = photos(*effort.pick((2, 3), (64, 128), (64, 128)))
    cases = (larger, "resident", 600), (small, "resident", 600), (small, "cached", 60), (small, "streamed", 6)
    for images, placement, steps in cases:
        stage = dataclasses.replace(exemplar.pretrain, steps=effort.pick(4, steps, steps))
        stage.batch_size = effort.pick(4, 256, 256)
        rate = _idle_rate(exemplar, stage, images, placement)
        work = f"Exemplar's input on one core, {len(images):,} {placement} JPEGs of 500 × 375"
        yield Row(work, "images", rate, {"torchvision": rival})
    stage = dataclasses.replace(cifar.train, steps=effort.pick(4, 3000, 3000))
    rate = _idle_rate(cifar, stage, photos(*effort.pick((2, 2), (64, 600), (64, 600)), (32, 32)), "resident")
    yield Row("`cosine:cifar` loop on one core, resident", "steps", rate / stage.batch_size, {})


def _idle_rate(config: Config, stage: TrainConfig, images: ImageSet, placement: str) -> float:
    backbone = build_backbone(dataclasses.replace(config.backbone, widths=(1, 1, 1, 1)))
    objective = _Idle(Setup(backbone, len(images.classes), len(images), stage.augment, nnx.Rngs(0)))
    return _run_loop(objective, stage, images, placement, workers=0)[0]


def _run_loop(
    objective: Objective, config: TrainConfig, images: ImageSet, placement: str, workers: int = -1
) -> tuple[float, float]:
    """Returns the images a second, and the share of time spent waiting for input, over the second half."""
    every = min(max(config.steps // 6, 1), RuntimeConfig.log_every)
    runtime = RuntimeConfig(workers, checkpoint_every=config.steps, log_every=every, images=placement)
    with tempfile.TemporaryDirectory() as folder:
        run = epath.Path(folder)
        stage = Stage("train", run, config, images, seed=0, made_from={}, runtime=runtime)
        with contextlib.closing(MetricsLog(run)) as log:
            train(objective, stage, log, Clock())
        laps = [line for line in read_metrics(run) if line["step"] > config.steps / 2]
    rate = statistics.harmonic_mean(lap["images_per_second"] for lap in laps)
    return rate, statistics.mean(lap["input_wait"] for lap in laps)


def _torchvision(images: ImageSet, backbone: BackboneConfig) -> Side:
    """The recipe of COSOC's authors, who jitter and blur the original."""
    import torch
    from torchvision import transforms as T

    torch.set_num_threads(1)  # As in a DataLoader's worker.
    jitter = T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.3)
    blur = T.RandomApply([T.GaussianBlur(3, (1, 2))], 0.2)
    finish = T.RandomResizedCrop(backbone.image_size), T.ToTensor(), T.Normalize(backbone.mean, backbone.std)
    recipe = T.Compose([jitter, T.RandomGrayscale(0.2), T.RandomHorizontalFlip(), blur, *finish])

    def run() -> None:
        opened = (Image.open(io.BytesIO(images.records[n])).convert("RGB") for n in range(len(images)))
        torch.stack([recipe(image) for image in opened for _ in range(2)])

    return run

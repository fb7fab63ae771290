"""The settings of a run. A flag can set any field, as in `--config.train.batch_size=64`.

`Config`, at the end of this file, holds all the others.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from fsljax.core.registry import register
from fsljax.core.settings import (
    Between,
    Count,
    Fraction,
    Natural,
    Positive,
    Seed,
    Share,
    Variant,
    Weight,
)
from fsljax.models.backbone import BackboneConfig
from fsljax.models.precision import Precision

Foreground = Literal["none", "cos", "boxes", "ft", "rbd", "mbd"]

# These limits are far above any published protocol, but low enough to catch a mistyped number at once.
EpisodeCount = Annotated[int, Between(2, 1_000_000)]
ImageCount = Annotated[int, Between(1, 10_000)]  # The number of images of one class in an episode.
CropCount = Annotated[int, Between(1, 1000)]


@dataclass
class DataConfig:
    """Says where the images are, and how to read their classes and splits."""

    path: str = "scenes"  # The default is the built-in synthetic data set.
    # A data set without splits is split by class, with this seed and not the run's. A known benchmark gets
    # its published split instead, unless you change one of these three settings.
    split_seed: Seed = 0
    val_share: Share = 0.16  # The share of the classes that is kept for validation.
    test_share: Fraction = 0.2  # The share of the classes that is kept for testing.
    skip_unreadable: bool = False  # Leaves out images that cannot be decoded, instead of stopping.
    # The rest say where the labels are. Each is inferred from the files if it is left empty. See
    # `fsljax.data.layout.Layout`.
    labels: str = ""  # The file that holds the labels, or several files separated by commas.
    image_column: str = ""  # A column is given by its title, or by its position, counted from 1.
    label_column: str = ""
    split_column: str = ""
    class_pattern: str = ""  # A regular expression, whose first group is the class in a file's name.
    class_level: str = ""  # The folder levels that name the class: "1", "2" or "1,2".
    pool_splits: bool = False  # Merges the data's own splits into one unsplit set.
    skip_multi_label: bool = False  # Leaves out images that have several labels, instead of stopping.
    keep_unlabelled: bool = False  # Takes a folder such as `no_label` for a class, instead of leaving it out.


@dataclass
class AugmentConfig:
    """Says how training images are cropped and augmented."""

    # "resized" takes a random resized crop. "pad" pads the resized image with black and crops it back at a
    # random offset. "none" takes the whole image, and "center" takes the centre view that evaluation uses.
    crop: Literal["resized", "pad", "none", "center"] = "resized"
    min_area: Fraction = 0.08  # The smallest share of the whole image that a random resized crop covers.
    padding: Annotated[int, Between(0, 2048)] = 4  # The pixels that `crop="pad"` adds on each side.
    flip: bool = True  # Mirrors half of the images, from left to right.
    jitter: Share = 0.0  # The probability of colour jitter, which the next three settings describe.
    strength: Share = 0.4  # Brightness, contrast and saturation are each scaled by up to 1 ± this.
    hue: Annotated[float, Between(0, 0.5)] = 0.0  # The largest shift of hue, as a share of the colour circle.
    shuffle_jitter: bool = True  # Applies those four adjustments in a random order.
    grey: Share = 0.0  # The probability of conversion to greyscale.
    blur: Share = 0.0  # The probability of a Gaussian blur.


@dataclass
class OptimizerConfig:
    """Describes a stage's optimiser and its learning-rate schedule."""

    name: Literal["sgd", "adam", "adamw"] = "sgd"
    learning_rate: Positive = 0.1  # The peak rate. It is not scaled by the batch size.
    momentum: Share = 0.9  # This and `nesterov` apply only to "sgd".
    nesterov: bool = True
    # Every trained tensor decays. "sgd" and "adam" add an L2 term to the gradient, and "adamw" decouples it.
    weight_decay: Weight = 5e-4
    schedule: Literal["cosine", "constant", "step"] = "cosine"
    # The "step" schedule multiplies the rate by `decay` after each of these shares of the stage's steps.
    milestones: tuple[Share, ...] = ()
    decay: Fraction = 0.1
    warmup_steps: Natural = 0  # The rate rises linearly over this many steps at the start.
    # This many of the backbone's first stages keep their weights and BatchNorm statistics.
    frozen_stages: Natural = 0
    head_factor: Positive = 1.0  # Heads and a learner's weights train at this many times the backbone's rate.


@dataclass
class ValidationConfig:
    """Says how a stage is validated on few-shot episodes. The way and the queries come from `EvalConfig`."""

    every: Natural = 1000  # The steps between two validations. With 0 there is no validation.
    method: str = "proto"
    shot: ImageCount = 5
    episodes: EpisodeCount = 1200
    keep: Literal["best", "last"] = "best"  # The checkpoint that the next stage or evaluation uses.


@register("none")
@dataclass
class ObjectiveConfig(Variant):
    """The base class of each training objective's settings.

    Each file in `fsljax.training.objectives` registers a subclass. This class is itself the objective "none",
    which skips its stage.
    """

    def views(self) -> int:
        """Returns how many crops of each image a batch holds. Random crops are drawn independently."""
        return 1

    def grid_sides(self) -> tuple[int, ...]:
        """Returns the number of cells along a side of each grid, if the crops are the cells of grids."""
        return ()

    def episode(self) -> tuple[int, int] | None:
        """Returns an episode's number of classes and of images in each, if a batch consists of episodes."""
        return None

    def check(self, stage: "TrainConfig", earlier: "ObjectiveConfig") -> None:
        """Raises `UserError` if this cannot train in `stage`, after a stage that trained `earlier`."""

    def build(self, setup: Any) -> Any:
        """Returns the `Objective` for a `fsljax.training.objective.Setup`."""
        raise NotImplementedError


@dataclass
class TrainConfig:
    """Describes one training stage. `pretrain` and `train` each have these settings."""

    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    epochs: Positive = 60.0
    steps: Natural = 0  # If this is not 0, the stage takes this many steps and `epochs` is ignored.
    batch_size: Annotated[int, Between(2, 65_536)] = 128  # The images in a step, over all devices together.
    # Fusion sampling trains at random on either a foreground box or the whole image. The boxes come from COS
    # ("cos"), the data's boxes.csv ("boxes") or a saliency detector ("ft", "rbd" or "mbd").
    foreground: Foreground = "none"
    # The probability of training on the box. COS ignores this, and derives each image's from its scores.
    foreground_share: Share = 0.5
    from_scratch: bool = False  # Starts from random weights, so that the earlier weights serve only COS.
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)

    @property
    def enabled(self) -> bool:
        return self.objective.name != "none"

    def length(self, images: int) -> int:
        """Returns the stage's number of steps, for a training set of this many images."""
        return self.steps or max(round(self.epochs * images / self.batch_size), 1)


@dataclass
class CosConfig:
    """The settings of COS, which finds the object in each training image. See `fsljax.methods.cos`."""

    crops: CropCount = 30  # The number of random crops of each image.
    clusters: CropCount = 5  # The number of k-means clusters for each class.
    gamma: Share = 0.5  # A cluster is an object if at least this share of a class's images have a crop in it.
    top_k: CropCount = 3  # How many of each image's best crops are kept for training.
    enlarge: Annotated[float, Between(1)] = 1.2  # Training scales both sides of a kept crop by this factor.
    reference: bool = False  # Follows the authors' code where it departs from the paper.
    # The backbone that embeds the crops, at the run's image size: a run, a file or a Hugging Face name. If
    # this is empty, COS uses the run's own backbone, as `pretrain` or `init` left it.
    backbone: str = ""


@dataclass
class EvalConfig:
    """Says which methods are evaluated, and on which episodes."""

    # All methods see the same episodes, and each is compared with the first, episode by episode.
    methods: tuple[str, ...] = ("proto", "multicrop", "soc")
    split: Literal["train", "val", "test"] = "test"
    way: Annotated[int, Between(2, 10_000)] = 5  # The number of classes in an episode.
    # The support images of each class. Each value is evaluated in turn.
    shots: tuple[ImageCount, ...] = (1, 5)
    queries: ImageCount = 15  # The query images of each class.
    episodes: EpisodeCount = 2000  # The number of episodes for each shot and repeat.
    repeats: Annotated[int, Between(1, 100)] = 1  # Each repeat draws new crops and new episodes.
    seed: Seed = 0  # This is not the run's seed, so that differently seeded runs get the same episodes.
    disjoint: bool = False  # Draws as many episodes as fit without sharing an image, up to `episodes`.
    image_size: Annotated[int, Between(0, 2048)] = 0  # 0 means the size that the backbone was trained at.
    # If this is not 0, the classes' shares of the queries are drawn from a Dirichlet distribution with this
    # concentration. A lower value gives more imbalance.
    imbalance: Weight = 0.0
    variable: bool = False  # Draws Meta-Dataset's episodes of varying size, ignoring way, shots and queries.


@dataclass
class RuntimeConfig:
    """Settings that change no result, and so may differ each time that a run is resumed."""

    # The number of processes that decode streamed images on each host. -1 means none when training on a CPU,
    # and otherwise one for each spare core, as far as memory allows.
    workers: Annotated[int, Between(-1, 1024)] = -1
    checkpoint_every: Count = 1000  # The steps between two checkpoints. Each validation also saves one.
    log_every: Count = 50  # The steps between two entries in the log of metrics.
    profile: bool = False  # Traces ten steps of each stage into its TensorBoard folder.
    compilation_cache: str = ""  # A folder that keeps compiled programs, so that a restart can reuse them.
    # Where the decoded training images are kept: on every device ("resident"), in the host's memory
    # ("cached"), or nowhere, so that each step decodes its own ("streamed"). "auto" takes the first of these
    # that has room, but streams for a stage of less than one epoch.
    images: Literal["auto", "resident", "cached", "streamed"] = "auto"


@dataclass
class Config:
    """All settings of a run.

    The stages run in this order: `pretrain`, `cos` (if `train.foreground` is "cos"), `train` and `eval`.
    """

    name: str = "run"  # The name of the recipe, such as "cosoc".
    preset: str = ""  # The recipe's variant, such as "small" or "paper".
    seed: Seed = 0  # This seeds the initial weights, the batches, augmentation and COS.
    data: DataConfig = field(default_factory=DataConfig)
    backbone: BackboneConfig = field(default_factory=BackboneConfig)
    # The weights to start from: a run, a file or a Hugging Face name. They bring their own architecture and
    # preprocessing. Of `backbone`, only `image_size` then applies, and `pooling` if you set it.
    init: str = ""
    # The floating-point type that the backbone computes in. "auto" means bfloat16 on an accelerator. On a CPU
    # it means float32, except that training and COS use bfloat16 if the CPU and backbone are quicker in it.
    precision: Precision = "auto"
    pretrain: TrainConfig = field(default_factory=TrainConfig)
    cos: CosConfig = field(default_factory=CosConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)

    def stages(self) -> dict[str, TrainConfig]:
        """Returns the training stages that have an objective, by name and in the order in which they run."""
        return {name: stage for name in ("pretrain", "train") if (stage := getattr(self, name)).enabled}

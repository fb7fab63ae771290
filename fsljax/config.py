"""Everything that a run can be told. Any field can be set as `--config.train.batch_size=64`."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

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

# Far above any published protocol, and low enough that a slip of the finger is refused at once.
Episodes = Annotated[int, Between(2, 1_000_000)]
Images = Annotated[int, Between(1, 10_000)]  # Of one class in an episode.
Crops = Annotated[int, Between(1, 1000)]


@dataclass
class DataConfig:
    path: str = "scenes"
    # A set without splits is split by class. The split does not follow the run's seed.
    split_seed: Seed = 0
    val_share: Share = 0.16
    test_share: Fraction = 0.2
    skip_unreadable: bool = False
    # Where the classes are, if the files do not settle it. See `fsljax.data.layout.Layout`.
    labels: str = ""
    image_column: str = ""
    label_column: str = ""
    split_column: str = ""
    class_pattern: str = ""
    class_level: str = ""
    pool_splits: bool = False


@dataclass
class AugmentConfig:
    crop: Literal["resized", "pad", "none", "center"] = "resized"  # "center" is evaluation's view.
    min_area: Fraction = 0.08  # Of a random resized crop, as a share of the whole image.
    padding: Annotated[int, Between(0, 2048)] = 4  # In pixels, for `crop="pad"`.
    flip: bool = True
    jitter: Share = 0.0  # The chance of colour jitter, whose strengths follow.
    strength: Share = 0.4  # Brightness, contrast and saturation vary by this much.
    hue: Annotated[float, Between(0, 0.5)] = 0.0
    shuffle_jitter: bool = True  # Whether those four act in a random order.
    grey: Share = 0.0
    blur: Share = 0.0


@dataclass
class OptimizerConfig:
    name: Literal["sgd", "adam", "adamw"] = "sgd"
    learning_rate: Positive = 0.1  # As given: it is not scaled by the batch size.
    momentum: Share = 0.9
    nesterov: bool = True
    weight_decay: Weight = 5e-4  # Of every trained tensor: L2, added to its gradient, but for "adamw".
    schedule: Literal["cosine", "constant", "step"] = "cosine"
    milestones: tuple[Share, ...] = ()  # "step" multiplies the rate by `decay` at these shares of the stage.
    warmup_steps: Natural = 0
    frozen_stages: Natural = 0  # The backbone's first stages keep their weights and BatchNorm statistics.
    decay: Fraction = 0.1
    head_factor: Positive = 1.0  # Heads and a learner's weights take this many times the backbone's rate.


@dataclass
class ValidationConfig:
    every: Natural = 1000  # Steps. With 0 there is no validation.
    method: str = "proto"
    shot: Images = 5
    episodes: Episodes = 1200
    keep: Literal["best", "last"] = "best"  # The checkpoint that the next stage takes.


@dataclass
class ObjectiveConfig(Variant, name="none"):
    """Each file of `fsljax.training.objectives` adds a kind. This one, "none", skips its stage."""

    def views(self) -> int:
        """How many independent crops of each image a batch holds."""
        return 1

    def grid_sides(self) -> tuple[int, ...]:
        """If those crops are the cells of grids, how many lie along a side of each."""
        return ()

    def episode(self) -> tuple[int, int] | None:
        """Classes, and images of each, if a batch is made of episodes."""
        return None

    def check(self, stage: "TrainConfig", earlier: "ObjectiveConfig") -> None:
        """Raises `UserError` if this cannot train in `stage`, after a stage that trained `earlier`."""

    def build(self, setup: Any) -> Any:
        """The `Objective`, from a `fsljax.training.objective.Setup`."""
        raise NotImplementedError


@dataclass
class TrainConfig:
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    epochs: Positive = 60.0
    steps: Natural = 0  # If not 0, this is the length, whatever `epochs` says.
    batch_size: Annotated[int, Between(2, 65_536)] = 128  # Images, over all devices.
    # Fusion sampling takes its boxes from COS, the data's boxes.csv or a saliency detector.
    foreground: Foreground = "none"
    foreground_share: Share = 0.5  # The chance of training on the box. COS has its own for each image.
    from_scratch: bool = False  # Starts from random weights, so that the earlier ones serve COS alone.
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)

    @property
    def enabled(self) -> bool:
        return self.objective.name != "none"

    def length(self, images: int) -> int:
        return self.steps or max(round(self.epochs * images / self.batch_size), 1)


@dataclass
class CosConfig:
    crops: Crops = 30
    clusters: Crops = 5
    gamma: Share = 0.5  # A cluster is an object if this share of the class's images has a crop in it.
    top_k: Crops = 3
    enlarge: Annotated[float, Between(1)] = 1.2  # Training widens a chosen crop by this factor.
    reference: bool = False  # The authors' code, where it departs from the paper.
    # Scores the crops, at the run's image size: a run, a file or a Hugging Face name. Empty: the run's own.
    backbone: str = ""


@dataclass
class EvalConfig:
    methods: tuple[str, ...] = ("proto", "multicrop", "soc")  # The others are paired with the first.
    split: Literal["train", "val", "test"] = "test"
    way: Annotated[int, Between(2, 10_000)] = 5
    shots: tuple[Images, ...] = (1, 5)
    queries: Images = 15  # For each class.
    episodes: Episodes = 2000
    repeats: Annotated[int, Between(1, 100)] = 1  # Each has fresh crops and episodes.
    seed: Seed = 0  # Apart from the run's, so that differently seeded runs meet the same episodes.
    disjoint: bool = False  # Draws as many episodes as fit without sharing an image, up to `episodes`.
    image_size: Annotated[int, Between(0, 2048)] = 0  # With 0, the size that the backbone was trained at.
    imbalance: Weight = 0.0  # If not 0, the Dirichlet concentration of the classes' shares of the queries.
    variable: bool = False  # Meta-Dataset's episodes, in place of `way`, `shots` and `queries`.


@dataclass
class RuntimeConfig:
    """Nothing here changes a result, so it may differ each time that a run is resumed."""

    # The processes that decode streamed images, on each host. -1: none on a CPU, else its spare cores.
    workers: Annotated[int, Between(-1, 1024)] = -1
    checkpoint_every: Count = 1000  # Steps. Every validation saves too.
    log_every: Count = 50
    profile: bool = False  # Traces ten steps of each stage into its TensorBoard folder.
    compilation_cache: str = ""  # A folder in which compiled programs outlive the process.
    # Where the decoded training images wait. "auto" takes the first of the other three that has room.
    images: Literal["auto", "resident", "cached", "streamed"] = "auto"


@dataclass
class Config:
    """The stages run in this order: `pretrain`, `cos` (if `train.foreground` asks), `train`, `eval`."""

    name: str = "run"
    preset: str = ""
    seed: Seed = 0
    data: DataConfig = field(default_factory=DataConfig)
    backbone: BackboneConfig = field(default_factory=BackboneConfig)
    # Weights to start from: a run, a file or a Hugging Face name. They bring their own architecture and
    # preprocessing, and take from `backbone` only `image_size` and a `pooling` that you set.
    init: str = ""
    # What the backbone computes in. "auto" is bfloat16 on an accelerator. On a CPU it is float32, except
    # for training and COS where bfloat16 is quicker.
    precision: Precision = "auto"
    pretrain: TrainConfig = field(default_factory=TrainConfig)
    cos: CosConfig = field(default_factory=CosConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)

    def stages(self) -> dict[str, TrainConfig]:
        return {name: stage for name in ("pretrain", "train") if (stage := getattr(self, name)).enabled}

"""What every backbone shares: its description, and the way from pixels to a feature vector."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fsljax.core.errors import UserError, check_choice
from fsljax.core.registry import Registry
from fsljax.core.settings import Between, Count, Fraction, Natural, Positive, Suggested
from fsljax.methods.sphere import normalize
from fsljax.models.flax_layers import in_mode
from fsljax.models.layers import Map, Train, rematerialized
from fsljax.models.readouts import evenly_spaced, summaries

Pixels = Float[Array, "batch height width 3"]  # RGB in [0, 1]
Features = Float[Array, "batch dim"]
Stage = Callable[[Map, Train | None], Map]

MAX_SIZE = 2048
Width = Annotated[int, Between(1, 8192)]


@dataclasses.dataclass(unsafe_hash=True)
class BackboneConfig:
    """An architecture and its preprocessing. It is stored beside the weights."""

    name: str = "resnet12"
    widths: tuple[Width, ...] = ()  # Channels of each stage; empty means the architecture's own.
    # "mean": the spatial mean. "unit": the mean of unit vectors, as COSOC's authors pool.
    # "flatten": the whole map. "token": a transformer's class token, or SigLIP's attention pooling.
    pooling: str = Suggested("mean")
    dropout: Annotated[float, Between(0, 0.99)] = 0.0  # DropBlock, in ResNet-12's last two blocks.
    drop_block: Count = 5  # The side of DropBlock's squares.
    image_size: Annotated[int, Between(1, MAX_SIZE)] = 84
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[Positive, ...] = (0.229, 0.224, 0.225)
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    crop_fraction: Fraction = 84 / 92  # The share of a side that the centre view keeps.
    squash: bool = True  # Whether that is of each side, or a square cut from the shorter one.
    # The rest describe transformers only.
    heads: Natural = 0  # 0 means one for every 64 channels.
    patch: Annotated[int, Between(1, 256)] = 14
    grid: Annotated[int, Between(1, 256)] = 37  # The side of the stored position embeddings, in patches.
    swiglu: bool = False  # The gated MLP of DINOv2's giant model.
    hidden: Annotated[int, Between(0, 32_768)] = 0  # The MLP's width. 0 means the usual one.
    # Training sets this: the shapes of `Backbone.learner_weights`, as in "feat_query:640x640".
    learner_weights: tuple[str, ...] = ()

    def adjustments(self) -> dict[str, Any]:
        """What applies to weights that bring their own architecture: the size, and a chosen pooling."""
        chosen = {} if isinstance(self.pooling, Suggested) else {"pooling": self.pooling}
        return {"image_size": self.image_size, **chosen}


class Backbone(nnx.Module):
    """Subclasses build their layers, set `channels` and list their `stages`."""

    kinds: ClassVar[Registry[Callable[..., "Backbone"]]] = Registry("backbone")
    poolings: ClassVar[tuple[str, ...]] = ("mean", "unit", "flatten")
    channels: int
    min_size = 1  # The smallest input that leaves a feature map.
    frozen_stages = 0  # This many of the first stages run as in inference, even in training.
    rematerialize = False  # Training then keeps only each stage's input, and computes the rest again.
    quick_in_bfloat16 = False  # Whether a CPU with bfloat16 instructions trains it faster with them.

    def __init__(self, config: BackboneConfig):
        self.config = config
        self.trained_size = config.image_size  # Stays when the backbone is given another size.
        self.dtype = "float32"  # Of the computation. Weights and features are always float32.
        check_choice(f"pooling for {config.name}", config.pooling, self.poolings)
        self.carry({name: jnp.zeros(shape) for name, shape in map(_named_shape, config.learner_weights)})

    def carry(self, weights: Mapping[str, Array]) -> None:
        """Takes the weights of a learner that trains with this backbone, in place of any earlier ones.

        They mean nothing without it, and in it they reach every checkpoint, export and classifier.
        """
        self.learner_weights = nnx.Dict({name: nnx.Param(value) for name, value in weights.items()})
        shapes = tuple(f"{name}:{'x'.join(map(str, value.shape))}" for name, value in weights.items())
        self.config = dataclasses.replace(self.config, learner_weights=shapes)

    def carried(self) -> dict[str, Array]:
        return {name: weight[...] for name, weight in self.learner_weights.items()}

    def check_size(self, size: int) -> None:
        """Raises `UserError` unless images of this many pixels a side can be given."""
        if not self.min_size <= size <= MAX_SIZE:
            bound = f"at least {self.min_size}" if size < self.min_size else f"at most {MAX_SIZE}"
            raise UserError(f"{self.config.name} needs an image size of {bound}, not {size}.")

    def adjust(self, image_size: int | None = None, pooling: str | None = None) -> Self:
        """Changes, in place, the settings that the weights do not depend on."""
        size, pooling = image_size or self.config.image_size, pooling or self.config.pooling
        self.check_size(size)
        check_choice(f"pooling for {self.config.name}", pooling, self.poolings)
        self.config = dataclasses.replace(self.config, image_size=size, pooling=pooling)
        return self

    def stages(self) -> Sequence[Stage]:
        """Manifold mixup may act before the first of these, and after each."""
        raise NotImplementedError

    def finish(self, x: Map, train: Train | None) -> Map:
        """Layers after the last place where mixup may act."""
        return x

    def standardize(self, pixels: Pixels) -> Map:
        return ((pixels - jnp.array(self.config.mean)) / jnp.array(self.config.std)).astype(self.dtype)

    def through(self, stages: Sequence[Stage], pixels: Pixels, train: Train | None = None) -> list[Map]:
        """The map after each of `stages`, and then after `finish`."""
        mix = train.mix if train and train.mix else lambda x, site: x
        with in_mode(self, train):
            maps = [mix(self.standardize(pixels), 0)]
            for site, stage in enumerate(stages, 1):
                frozen = site <= self.frozen_stages
                if self.rematerialize and not frozen:
                    stage = functools.partial(rematerialized, functools.partial(_run_stage, site - 1), self)
                with in_mode(self, None) if frozen else contextlib.nullcontext():
                    maps.append(mix(stage(maps[-1], None if frozen else train), site))
            return [*maps[1:], self.finish(maps[-1], train).astype(jnp.float32)]

    def feature_map(self, pixels: Pixels, train: Train | None = None) -> Map:
        return self.through(self.stages(), pixels, train)[-1]

    def pool(self, x: Map) -> Features:
        if self.config.pooling == "flatten":  # Channels first, to match features made with PyTorch.
            return x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        return (normalize(x) if self.config.pooling == "unit" else x).mean((1, 2))

    def __call__(self, pixels: Pixels, train: Train | None = None) -> Features:
        return self.pool(self.feature_map(pixels, train))

    def readouts(self, pixels: Pixels) -> tuple[Features, ...]:
        """From one pass: the `summaries` of up to four depths, and last the feature."""
        cls = type(self)
        if cls.stages is Backbone.stages:
            return (self(pixels),)
        *maps, finished = self.through(self.stages(), pixels)
        # Where a subclass has its own way to the feature, the compiler merges what the two passes share.
        usual = cls.__call__ is Backbone.__call__ and cls.feature_map is Backbone.feature_map
        # The last means often equal the feature. Left out, adapt does worse on birds.
        return (*summaries(evenly_spaced(maps)), self.pool(finished) if usual else self(pixels))

    @property
    def dim(self) -> int:
        if self.config.pooling != "flatten":
            return self.channels
        size = self.config.image_size
        return nnx.eval_shape(lambda model: model(jnp.zeros((1, size, size, 3))), self).shape[-1]


def _run_stage(index: int, backbone: Backbone, x: Map, train: Train | None) -> Map:
    return backbone.stages()[index](x, train)


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    if not (match := re.fullmatch(r"(\w+):(\d{1,4}(x\d{1,4})?)", text)):
        raise UserError(f"backbone.learner_weights needs entries such as name:64x64, not {text!r}.")
    return match[1], tuple(map(int, match[2].split("x")))

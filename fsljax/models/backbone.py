"""What every backbone shares: its description, and the way from pixels to a feature vector."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fsljax.core.errors import check_choice
from fsljax.core.settings import Between, Count, Fraction, Natural, Positive
from fsljax.methods.sphere import normalize
from fsljax.models.layers import Map, Train

POOLINGS = ("mean", "unit", "flatten", "token")
Pixels = Float[Array, "batch height width 3"]  # RGB in [0, 1]
Stage = Callable[[Map, Train | None], Map]


@dataclasses.dataclass(unsafe_hash=True)
class BackboneConfig:
    """An architecture and its preprocessing. It is stored beside the weights."""

    name: str = "resnet12"
    widths: tuple[Count, ...] = ()  # Channels of each stage; empty means the architecture's own.
    # "mean": the spatial mean. "unit": the mean of unit vectors, as COSOC's authors pool.
    # "flatten": the whole map. "token": a transformer's class token.
    pooling: str = "mean"
    dropout: Annotated[float, Between(0, 0.99)] = 0.0  # DropBlock, in ResNet-12's last two blocks.
    drop_block: Count = 5  # The side of DropBlock's squares.
    image_size: Count = 84
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[Positive, ...] = (0.229, 0.224, 0.225)
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    crop_fraction: Fraction = 84 / 92  # The share of a side that the centre view keeps.
    squash: bool = True  # Whether that is of each side, or a square cut from the shorter one.
    # The rest describe DINOv2 only.
    heads: Natural = 0  # 0 means one for every 64 channels.
    patch: Count = 14
    grid: Count = 37  # The side of the stored position embeddings, in patches.
    swiglu: bool = False  # The giant model's gated MLP.

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, also after JSON has turned the tuples into lists."""
        for name in fields:
            check_choice("backbone setting", name, [field.name for field in dataclasses.fields(cls)])
        values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        return cls(**values)


class Backbone(nnx.Module):
    """Subclasses build their layers, set `channels` and list their `stages`."""

    channels: int
    min_size = 1  # The smallest input that leaves a feature map.

    def __init__(self, config: BackboneConfig):
        self.config = config
        self.trained_size = config.image_size  # Stays when `config` is given another size.
        self.dtype = "float32"  # Of the computation. Weights and features are always float32.

    def stages(self) -> Sequence[Stage]:
        """Manifold mixup may act before the first of these, and after each."""
        raise NotImplementedError

    def finish(self, x: Map, train: Train | None) -> Map:
        """Layers after the last place where mixup may act."""
        return x

    def standardize(self, pixels: Pixels) -> Map:
        return ((pixels - jnp.array(self.config.mean)) / jnp.array(self.config.std)).astype(self.dtype)

    def feature_map(self, pixels: Pixels, train: Train | None = None) -> Map:
        mix = train.mix if train and train.mix else lambda x, site: x
        x = mix(self.standardize(pixels), 0)
        for site, stage in enumerate(self.stages(), 1):
            x = mix(stage(x, train), site)
        return self.finish(x, train).astype(jnp.float32)

    def pool(self, x: Map) -> Float[Array, "batch dim"]:
        if self.config.pooling == "flatten":  # Channels first, to match features made with PyTorch.
            return x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        return (normalize(x) if self.config.pooling == "unit" else x).mean((1, 2))

    def __call__(self, pixels: Pixels, train: Train | None = None) -> Float[Array, "batch dim"]:
        return self.pool(self.feature_map(pixels, train))

    @property
    def dim(self) -> int:
        if self.config.pooling != "flatten":
            return self.channels
        size = self.config.image_size
        return nnx.eval_shape(lambda model: model(jnp.zeros((1, size, size, 3))), self).shape[-1]

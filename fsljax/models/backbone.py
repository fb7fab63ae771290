"""The config and the base class of all backbones, the networks that turn an image into a feature vector."""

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
from fsljax.core.settings import Between, Count, Fraction, Natural, Positive, Suggested, Weight
from fsljax.methods.sphere import normalize
from fsljax.models.flax_layers import in_mode
from fsljax.models.layers import Map, TrainContext, rematerialized
from fsljax.models.readouts import Readouts, evenly_spaced

Pixels = Float[Array, "batch height width 3"]  # RGB in [0, 1]
FeatureBatch = Float[Array, "batch dim"]
BackboneStage = Callable[[Map, TrainContext | None], Map]

MAX_SIZE = 2048
Width = Annotated[int, Between(1, 8192)]


@dataclasses.dataclass(unsafe_hash=True)
class BackboneConfig:
    """Describes an architecture and its preprocessing. It is stored beside the weights."""

    name: str = "resnet12"
    widths: tuple[Width, ...] = ()  # The channels of each stage. Empty means the architecture's usual ones.
    # How the last feature map becomes a vector. "mean" averages over its positions. "unit" first scales each
    # position to unit length, as COSOC's authors do. "flatten" keeps the whole map. "token" takes a
    # transformer's class token, or SigLIP's attention pooling. `vit.py` describes the rarer ones.
    pooling: str = Suggested("mean")
    # The dropout rate of ResNet-12 and WRN. ResNet-12's last two blocks apply it as DropBlock.
    dropout: Annotated[float, Between(0, 0.99)] = 0.0
    drop_block: Count = 5  # The side of DropBlock's squares.
    image_size: Annotated[int, Between(1, MAX_SIZE)] = 84  # The side of the square input, in pixels.
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # This and `std` standardise the RGB values.
    std: tuple[Positive, ...] = (0.229, 0.224, 0.225)
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    crop_fraction: Fraction = 84 / 92  # The share of a side that the centre view keeps.
    # If true, the centre view keeps that share of each side, and is squashed to a square. If false, it is a
    # square whose side is that share of the shorter side.
    squash: bool = True
    # The next four describe transformers only.
    heads: Natural = 0  # The number of attention heads. 0 means one for every 64 channels.
    patch: Annotated[int, Between(1, 256)] = 14  # The side of a patch, in pixels.
    grid: Annotated[int, Between(1, 256)] = 37  # The side of the stored position embeddings, in patches.
    swiglu: bool = False  # Uses a gated MLP, as DINOv2's giant model does.
    # The width of a transformer's MLP, or inside the first blocks of a ResNet. 0 means the usual one.
    hidden: Annotated[int, Between(0, 32_768)] = 0
    # Training sets this to the names and shapes of `Backbone.learner_weights`, as in "feat_query:640x640".
    learner_weights: tuple[str, ...] = ()
    # The libraries resize an image to whole pixels and then crop it, with the margin rounded "down"
    # (transformers) or to the "nearest" pixel (torchvision). With "none", the view is exactly central.
    crop_rounding: Literal["none", "down", "nearest"] = "none"
    depths: tuple[Count, ...] = ()  # The blocks in each stage of a ResNet or ConvNeXt. Empty means the usual.
    stem: Annotated[int, Between(0, 8192)] = 0  # The channels of a ResNet's stem. 0 means the usual number.
    epsilon: Weight = 0.0  # That of a transformer's LayerNorms, or of ConvNeXt's last. 0 means the usual one.
    # The rest describe transformers only.
    activation: Literal["usual", "gelu", "gelu_tanh", "quick_gelu"] = "usual"  # That of an MLP with no gate.
    layer_scale: bool = False  # Gives each residual branch a gain for each channel, which DINOv2 always has.
    registers: Annotated[int, Between(0, 256)] = 0  # The number of learnt tokens after the class token.
    antialias: bool = False  # Whether the position embeddings are resized with antialiasing.
    projection: Annotated[int, Between(0, 8192)] = 0  # The width that CLIP projects its class token to.

    def adjustments(self) -> dict[str, Any]:
        """Returns the arguments of `Backbone.adjust` for loaded weights, which bring their own architecture.

        These are the image size, and the pooling if the user set it.
        """
        chosen = {} if isinstance(self.pooling, Suggested) else {"pooling": self.pooling}
        return {"image_size": self.image_size, **chosen}


class Backbone(nnx.Module):
    """A network that maps a batch of images to one feature vector each.

    It standardises the pixels, runs its `stages` in order, applies `finish`, and pools the resulting map. A
    subclass builds its layers, sets `channels` and implements `stages`. Methods that take `train` run in
    inference mode if it is None.
    """

    kinds: ClassVar[Registry[Callable[..., "Backbone"]]] = Registry("backbone")
    poolings: ClassVar[tuple[str, ...]] = ("mean", "unit", "flatten")
    channels: int  # The number of channels in the last feature map.
    min_size = 1  # The smallest input size that leaves a feature map of at least one pixel.
    frozen_stages = 0  # This many of the first stages run as in inference, even in training.
    rematerialize = False  # If true, training keeps only each stage's input, and recomputes the rest.
    # The config with which release 0.2 read the same files, if it differs. See `weights.match_fingerprint`.
    earlier_config: BackboneConfig | None = None
    quick_in_bfloat16 = False  # Whether a CPU with bfloat16 instructions trains it faster with them.

    def __init__(self, config: BackboneConfig):
        self.config = config
        self.trained_size = config.image_size  # `adjust` changes the input size, but not this record of it.
        self.dtype = "float32"  # The type that it computes in. Weights and features are always float32.
        check_choice(f"pooling for {config.name}", config.pooling, self.poolings)
        self.carry({name: jnp.zeros(shape) for name, shape in map(_named_shape, config.learner_weights)})

    def carry(self, weights: Mapping[str, Array]) -> None:
        """Stores the weights of a learner that is trained with this backbone, replacing any earlier ones.

        Such weights, like FEAT's attention, are useless with another backbone. Keeping them in this one puts
        them in every checkpoint, export and saved classifier.
        """
        self.learner_weights = nnx.Dict({name: nnx.Param(value) for name, value in weights.items()})
        shapes = tuple(f"{name}:{'x'.join(map(str, value.shape))}" for name, value in weights.items())
        self.config = dataclasses.replace(self.config, learner_weights=shapes)

    def carried(self) -> dict[str, Array]:
        """Returns the learner's weights that `carry` stored, by name."""
        return {name: weight[...] for name, weight in self.learner_weights.items()}

    def check_size(self, size: int) -> None:
        """Raises `UserError` unless the backbone accepts images of `size` pixels a side."""
        if not self.min_size <= size <= MAX_SIZE:
            bound = f"at least {self.min_size}" if size < self.min_size else f"at most {MAX_SIZE}"
            raise UserError(f"{self.config.name} needs an image size of {bound}, not {size}.")

    def adjust(self, image_size: int | None = None, pooling: str | None = None) -> Self:
        """Changes the input size or pooling in place, and returns `self`. No weight depends on either."""
        size, pooling = image_size or self.config.image_size, pooling or self.config.pooling
        self.check_size(size)
        check_choice(f"pooling for {self.config.name}", pooling, self.poolings)
        self.config = dataclasses.replace(self.config, image_size=size, pooling=pooling)
        return self

    def stages(self) -> Sequence[BackboneStage]:
        """Returns the network as a sequence of functions, each called as `stage(x, train)`.

        Stages are the units that are frozen, rematerialised and summarised as readouts. Manifold mixup may
        act before the first stage, and after each.
        """
        raise NotImplementedError

    def finish(self, x: Map, train: TrainContext | None) -> Map:
        """Applies any layers that follow the last stage. Manifold mixup never acts after them."""
        return x

    def standardize(self, pixels: Pixels) -> Map:
        return ((pixels - jnp.array(self.config.mean)) / jnp.array(self.config.std)).astype(self.dtype)

    def through(
        self, stages: Sequence[BackboneStage], pixels: Pixels, train: TrainContext | None = None
    ) -> list[Map]:
        """Runs `stages` on the pixels. Returns the map after each, and then the map after `finish`."""
        if pixels.ndim != 4:
            raise UserError(
                f"A backbone takes pixels as [batch, height, width, 3], not {list(pixels.shape)}. "
                "Reshape them, or choose one of an objective's views, as in `crops[:, 0]`."
            )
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

    def feature_map(self, pixels: Pixels, train: TrainContext | None = None) -> Map:
        """Returns the last feature map, before pooling."""
        return self.through(self.stages(), pixels, train)[-1]

    def pool(self, x: Map) -> FeatureBatch:
        """Reduces a feature map to one vector for each image, as `config.pooling` says."""
        if self.config.pooling == "flatten":  # Channels first, to match features made with PyTorch.
            return x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        return (normalize(x) if self.config.pooling == "unit" else x).mean((1, 2))

    def __call__(self, pixels: Pixels, train: TrainContext | None = None) -> FeatureBatch:
        return self.pool(self.feature_map(pixels, train))

    def maps_and_feature(self, pixels: Pixels) -> tuple[list[Map], FeatureBatch]:
        """Returns up to four evenly spaced intermediate maps, and the output feature, from one pass.

        A backbone that does not implement `stages` has no maps.
        """
        cls = type(self)
        if cls.stages is Backbone.stages:
            return [], self(pixels)
        *maps, finished = self.through(self.stages(), pixels)
        # A subclass that computes its feature in its own way is called again. The compiler merges what the
        # two passes share.
        usual = cls.__call__ is Backbone.__call__ and cls.feature_map is Backbone.feature_map
        # The last map's means often equal the feature. They are kept because `adapt` does worse on birds
        # without them.
        return evenly_spaced(maps), self.pool(finished) if usual else self(pixels)

    def named_readouts(self, pixels: Pixels) -> Readouts:
        """Returns the summaries of the intermediate maps that `readouts.py` describes, and the feature."""
        return Readouts.of(*self.maps_and_feature(pixels))

    def readouts(self, pixels: Pixels) -> tuple[FeatureBatch, ...]:
        """Returns `named_readouts` as one tuple, which ends with the output feature."""
        return self.named_readouts(pixels).flat()

    @property
    def dim(self) -> int:
        """The length of the feature vector."""
        if self.config.pooling != "flatten":
            return self.channels
        size = self.config.image_size
        return nnx.eval_shape(lambda model: model(jnp.zeros((1, size, size, 3))), self).shape[-1]


def _run_stage(index: int, backbone: Backbone, x: Map, train: TrainContext | None) -> Map:
    return backbone.stages()[index](x, train)


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    """Parses an entry of `learner_weights`, such as "feat_query:640x640", into its name and shape."""
    if not (match := re.fullmatch(r"(\w+):(\d{1,4}(x\d{1,4})?)", text)):
        raise UserError(f"backbone.learner_weights needs entries such as name:64x64, not {text!r}.")
    return match[1], tuple(map(int, match[2].split("x")))

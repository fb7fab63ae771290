"""The vision transformer (Dosovitskiy et al. 2021). DINOv2, SigLIP and CLIP are small changes to it.

Besides the poolings of every backbone, it has those that the libraries' classification heads are trained on:

- "token" is the class token.
- "token_and_mean" joins the class token and the mean of the patches (DINOv2).
- "two_tokens" averages the class token and the distillation token, which is stored as a register (DeiT).
- "mean_then_norm" applies the final norm to the mean of the patches, and not to each (timm).
- "mean_without_norm" leaves the final norm out (CLIP).
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fsljax.core.errors import UserError
from fsljax.core.registry import register
from fsljax.models.attention import ACTIVATIONS, Embedding, LayerNorm, Tokens, TransformerBlock, swiglu
from fsljax.models.backbone import Backbone, BackboneConfig, BackboneStage, FeatureBatch, Pixels
from fsljax.models.layers import Map, TrainContext
from fsljax.models.readouts import evenly_spaced

# The poolings that read the class token, and how many of the first tokens each reads. None means all.
_TOKEN_POOLINGS = {"token": 1, "two_tokens": 2, "token_and_mean": None}
_UNNORMALIZED_POOLINGS = ("mean_then_norm", "mean_without_norm")


@register("vit")
class VisionTransformer(Backbone):
    """A vision transformer. `config.widths` has one entry for each block, and all must be equal."""

    poolings = (*Backbone.poolings, *_TOKEN_POOLINGS, *_UNNORMALIZED_POOLINGS)
    default_widths = (768,) * 12
    default_epsilon = 1e-12  # The epsilon of every LayerNorm.
    default_activation = "gelu"
    gains = False  # Whether the blocks always scale their residual branches. See `TransformerBlock`.
    class_token = True
    normalizes_embeddings = False

    def __init__(self, config: BackboneConfig, *, rngs: nnx.Rngs):
        super().__init__(config)
        widths = config.widths or self.default_widths
        width, heads = widths[0], config.heads or max(widths[0] // 64, 1)
        if set(widths) != {width} or width % heads:
            raise UserError(f"{config.name} needs equal widths that its {heads} heads divide, not {widths}.")
        if config.pooling == "two_tokens" and not config.registers:
            raise UserError("The pooling two_tokens needs a second token. Set backbone.registers to 1.")
        self.hidden = config.hidden or (8 * math.ceil(8 * width // 3 / 8) if config.swiglu else 4 * width)
        self.epsilon = config.epsilon or self.default_epsilon
        self.activation = ACTIVATIONS.get(config.activation) or ACTIVATIONS[self.default_activation]
        activation, gains = swiglu if config.swiglu else self.activation, self.gains or config.layer_scale
        first_norm = LayerNorm(width, self.epsilon) if self.normalizes_embeddings else None
        self.embedding = Embedding(width, config, self.class_token, first_norm, rngs=rngs)
        self.blocks = nnx.List(
            TransformerBlock(width, self.hidden, heads, activation, self.epsilon, gains, rngs=rngs)
            for _ in widths
        )
        self.norm = LayerNorm(width, self.epsilon)
        self.channels, self.min_size, self.heads = width, config.patch, heads
        self.leading = int(self.class_token) + config.registers  # The number of tokens before the patches.

    @property
    def pools_by_attention(self) -> bool:
        """Whether the feature comes from `token`, so that `token_and_attention` and `last_attended` apply."""
        return self.config.pooling in _TOKEN_POOLINGS

    @property
    def dim(self) -> int:
        return 2 * self.channels if self.config.pooling == "token_and_mean" else super().dim

    def stages(self) -> Sequence[BackboneStage]:
        return [self.embedding, *self.blocks]

    def finish(self, x: Tokens, train: TrainContext | None) -> Tokens:
        return x if self.config.pooling in _UNNORMALIZED_POOLINGS else self.norm(x.astype(jnp.float32))

    def pool(self, x: Map) -> FeatureBatch:
        return self.norm(x.mean((1, 2))) if self.config.pooling == "mean_then_norm" else super().pool(x)

    def token(self, x: Tokens) -> FeatureBatch:
        """Returns the feature of a pooling that reads the class token, given the normalised tokens."""
        if self.config.pooling == "token_and_mean":
            return jnp.concatenate([x[:, 0, 0], x[:, 0, self.leading :].mean(1)], 1)
        return x[:, 0, :2].mean(1) if self.config.pooling == "two_tokens" else x[:, 0, 0]

    def feature_map(self, pixels: Pixels, train: TrainContext | None = None) -> Map:
        """Returns the patch tokens as a grid. To get the class token, call the model itself."""
        return self._grid(super().feature_map(pixels, train), pixels)

    def __call__(self, pixels: Pixels, train: TrainContext | None = None) -> FeatureBatch:
        if not self.pools_by_attention:
            return super().__call__(pixels, train)
        return self.token(self.through(self._needed(), pixels, train)[-1])

    def maps_and_feature(self, pixels: Pixels) -> tuple[list[Map], FeatureBatch]:
        """Returns the patch tokens at up to four depths, and the output feature.

        The depths are chosen among all blocks but the last. Their tokens pass through the final norm first.
        """
        _embedded, *earlier_blocks, _last_block, last = self.through(self._needed(), pixels)
        finished = [
            self._grid(self.norm(x.astype(jnp.float32)), pixels) for x in evenly_spaced(earlier_blocks)
        ]
        feature = self.token(last) if self.pools_by_attention else self.pool(self._grid(last, pixels))
        # A subclass that overrides `__call__` may compute its feature in another way.
        usual = type(self).__call__ is VisionTransformer.__call__
        return finished, feature if usual else self(pixels)

    def _needed(self) -> Sequence[BackboneStage]:
        """Returns the stages. The last block computes only the tokens that the feature reads."""
        *stages, last = self.stages()
        if self.pools_by_attention and self.class_token and isinstance(last, TransformerBlock):
            last = functools.partial(last, keep=self._kept())
        return [*stages, last]

    def _kept(self) -> int | None:
        """Returns how many of the first tokens `token` reads, or None if it reads all."""
        return _TOKEN_POOLINGS.get(self.config.pooling, 1)

    def token_and_attention(self, pixels: Pixels) -> tuple[FeatureBatch, Float[Array, "batch patch"]]:
        """Returns the token, and its attention to each patch in the last layer, averaged over the heads."""
        x, last = self.through(self.stages()[:-1], pixels)[-2], self.blocks[-1]
        y = last.norm1(x)
        attention = last.attention(y[:, :, :1], y)[:, :, 0, self.leading :].mean(1)
        return self.token(self.finish(last(x, None, keep=self._kept()), None)), attention

    def last_attended(self, pixels: Pixels) -> tuple[Map, Callable[[Map], FeatureBatch]]:
        """Returns the patches that the token last attends to, and a function from them to the final token.

        Grad-CAM differentiates that function.
        """
        x, last = self.through(self.stages()[:-1], pixels)[-2], self.blocks[-1]
        y = last.norm1(x)

        def token(patches: Map) -> FeatureBatch:
            context = y.at[:, 0, self.leading :].set(patches.reshape(len(x), -1, self.channels))
            attended = last.attend(y[:, :, : self._kept()], context)
            return self.token(self.finish(last.update(x[:, :, : self._kept()], attended), None))

        return self._grid(y, pixels), token

    def _grid(self, x: Tokens, pixels: Pixels) -> Map:
        """Drops any class token and registers, and arranges the patch tokens in rows and columns."""
        rows, columns = (side // self.config.patch for side in pixels.shape[1:3])
        return x[:, 0, self.leading :].reshape(len(pixels), rows, columns, -1)

"""The vision transformer (Dosovitskiy et al. 2021). DINOv2 and SigLIP are small changes to it."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fsljax.core.errors import UserError
from fsljax.core.registry import register
from fsljax.models.attention import Embedding, LayerNorm, Tokens, TransformerBlock, gelu, swiglu
from fsljax.models.backbone import Backbone, BackboneConfig, BackboneStage, FeatureBatch, Pixels
from fsljax.models.layers import Map, TrainContext
from fsljax.models.readouts import evenly_spaced


@register("vit")
class VisionTransformer(Backbone):
    """A vision transformer. `config.widths` has one entry for each block, and all must be equal."""

    poolings = (*Backbone.poolings, "token")
    default_widths = (768,) * 12
    epsilon = 1e-12  # The epsilon of every LayerNorm.
    gains = False  # Whether the blocks scale their residual branches. See `TransformerBlock`.
    class_token = True
    activation = staticmethod(gelu)

    def __init__(self, config: BackboneConfig, *, rngs: nnx.Rngs):
        super().__init__(config)
        widths = config.widths or self.default_widths
        width, heads = widths[0], config.heads or max(widths[0] // 64, 1)
        if set(widths) != {width} or width % heads:
            raise UserError(f"{config.name} needs equal widths that its {heads} heads divide, not {widths}.")
        self.hidden = config.hidden or (8 * math.ceil(8 * width // 3 / 8) if config.swiglu else 4 * width)
        activation = swiglu if config.swiglu else self.activation
        self.embedding = Embedding(width, config.patch, config.grid, self.class_token, rngs=rngs)
        self.blocks = nnx.List(
            TransformerBlock(width, self.hidden, heads, activation, self.epsilon, self.gains, rngs=rngs)
            for _ in widths
        )
        self.norm = LayerNorm(width, self.epsilon)
        self.channels, self.min_size, self.heads = width, config.patch, heads

    def stages(self) -> Sequence[BackboneStage]:
        return [self.embedding, *self.blocks]

    def finish(self, x: Tokens, train: TrainContext | None) -> Tokens:
        return self.norm(x.astype(jnp.float32))

    def token(self, x: Tokens) -> FeatureBatch:
        """Returns the class token, given the tokens after the final norm."""
        return x[:, 0, 0]

    def feature_map(self, pixels: Pixels, train: TrainContext | None = None) -> Map:
        """Returns the patch tokens as a grid. To get the class token, call the model itself."""
        return self._grid(super().feature_map(pixels, train), pixels)

    def __call__(self, pixels: Pixels, train: TrainContext | None = None) -> FeatureBatch:
        if self.config.pooling != "token":
            return super().__call__(pixels, train)
        return self.token(self.through(self._needed(), pixels, train)[-1])

    def maps_and_feature(self, pixels: Pixels) -> tuple[list[Map], FeatureBatch]:
        """Returns the patch tokens at up to four depths, and the output feature.

        The depths are chosen among all blocks but the last. Their tokens pass through the final norm first.
        """
        _embedded, *earlier_blocks, _last_block, last = self.through(self._needed(), pixels)
        finished = [self._grid(self.finish(x, None), pixels) for x in evenly_spaced(earlier_blocks)]
        feature = self.token(last) if self.config.pooling == "token" else self.pool(self._grid(last, pixels))
        # A subclass that overrides `__call__` may compute its feature in another way.
        usual = type(self).__call__ is VisionTransformer.__call__
        return finished, feature if usual else self(pixels)

    def _needed(self) -> Sequence[BackboneStage]:
        """Returns the stages. If the feature is the class token, the last block computes only that token."""
        *stages, last = self.stages()
        if self.config.pooling == "token" and self.class_token and isinstance(last, TransformerBlock):
            last = functools.partial(last, keep=1)
        return [*stages, last]

    def token_and_attention(self, pixels: Pixels) -> tuple[FeatureBatch, Float[Array, "batch patch"]]:
        """Returns the token, and its attention to each patch in the last layer, averaged over the heads."""
        x, last = self.through(self.stages()[:-1], pixels)[-2], self.blocks[-1]
        y = last.norm1(x)
        attention = last.attention(y[:, :, :1], y)[:, :, 0, 1:].mean(1)
        return self.token(self.finish(last(x, None, keep=1), None)), attention

    def last_attended(self, pixels: Pixels) -> tuple[Map, Callable[[Map], FeatureBatch]]:
        """Returns the patches that the token last attends to, and a function from them to the final token.

        Grad-CAM differentiates that function.
        """
        x, last = self.through(self.stages()[:-1], pixels)[-2], self.blocks[-1]
        y = last.norm1(x)

        def token(patches: Map) -> FeatureBatch:
            context = y.at[:, 0, 1:].set(patches.reshape(len(x), -1, self.channels))
            return self.token(self.finish(last.update(x[:, :, :1], last.attend(y[:, :, :1], context)), None))

        return self._grid(y, pixels), token

    def _grid(self, x: Tokens, pixels: Pixels) -> Map:
        """Drops any class token, and arranges the patch tokens in rows and columns."""
        rows, columns = (side // self.config.patch for side in pixels.shape[1:3])
        return x[:, 0, int(self.class_token) :].reshape(len(pixels), rows, columns, -1)

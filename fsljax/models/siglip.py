"""SigLIP's image encoder (Zhai et al. 2023)."""

from collections.abc import Callable

from flax import nnx
from jaxtyping import Array, Float

from fsljax.core.registry import register
from fsljax.models.attention import AttentionPool, Tokens
from fsljax.models.backbone import Backbone, BackboneConfig, FeatureBatch, Pixels
from fsljax.models.layers import Map
from fsljax.models.vit import VisionTransformer


@register("siglip")
class SigLip(VisionTransformer):
    """A vision transformer with no class token. Attention pooling over the patches replaces it."""

    poolings = (*Backbone.poolings, "token")
    default_epsilon = 1e-6
    class_token = False
    default_activation = "gelu_tanh"

    def __init__(self, config: BackboneConfig, *, rngs: nnx.Rngs):
        super().__init__(config, rngs=rngs)
        self.head = AttentionPool(
            self.channels, self.hidden, self.heads, self.activation, self.epsilon, rngs=rngs
        )

    def token(self, x: Tokens) -> FeatureBatch:
        return self.head(x)

    def token_and_attention(self, pixels: Pixels) -> tuple[FeatureBatch, Float[Array, "batch patch"]]:
        x = self.through(self.stages(), pixels)[-1]
        return self.token(x), self.head.attention(self.head.probes(x), x)[:, :, 0].mean(1)

    def last_attended(self, pixels: Pixels) -> tuple[Map, Callable[[Map], FeatureBatch]]:
        return self.feature_map(pixels), lambda x: self.token(x.reshape(len(x), 1, -1, self.channels))

"""CLIP's image encoder (Radford et al. 2021)."""

from flax import nnx

from fsljax.core.registry import register
from fsljax.models.attention import Tokens
from fsljax.models.backbone import BackboneConfig, FeatureBatch
from fsljax.models.layers import Linear
from fsljax.models.vit import VisionTransformer


@register("clip")
class Clip(VisionTransformer):
    """A vision transformer that normalises its embeddings, and projects its class token to the text's space.

    If `config.projection` is 0, the class token itself is the feature.
    """

    default_epsilon = 1e-5
    default_activation = "quick_gelu"
    normalizes_embeddings = True

    def __init__(self, config: BackboneConfig, *, rngs: nnx.Rngs):
        super().__init__(config, rngs=rngs)
        self.projection = Linear(self.channels, config.projection, rngs=rngs) if config.projection else None

    def token(self, x: Tokens) -> FeatureBatch:
        token = super().token(x)
        return self.projection(token) if self.projection and self.config.pooling == "token" else token

    @property
    def dim(self) -> int:
        return self.config.projection if self.projection and self.config.pooling == "token" else super().dim

"""DINOv2's vision transformer (Oquab et al. 2023)."""

from fsljax.core.registry import register
from fsljax.models.vit import VisionTransformer


@register("dinov2")
class DinoV2(VisionTransformer):
    """A vision transformer whose residual branches have a learnt gain for each channel (LayerScale)."""

    default_widths = (384,) * 12
    default_epsilon = 1e-6
    gains = True

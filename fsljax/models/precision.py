"""Which floating-point type a backbone computes in. Its weights and features are float32 in either."""

from typing import Literal

from flax import nnx

from fsljax.core import resources, sharding
from fsljax.models.backbone import Backbone

Precision = Literal["auto", "float32", "bfloat16"]
Dtype = Literal["float32", "bfloat16"]


def extraction_dtype(precision: Precision) -> Dtype:
    """Resolves "auto" to bfloat16 on an accelerator, and to float32 on any CPU."""
    if precision != "auto":
        return precision
    return "bfloat16" if sharding.on_accelerator() else "float32"


def training_dtype(precision: Precision, backbone: Backbone) -> Dtype:
    """Resolves "auto" for training and COS, which also take bfloat16 on a CPU where it is quicker."""
    if precision == "auto" and sharding.on_lone_cpu() and backbone.quick_in_bfloat16:
        return "bfloat16" if resources.multiplies_bfloat16() else "float32"
    return extraction_dtype(precision)


def computing_in(dtype: str, backbone: Backbone) -> Backbone:
    """Returns a backbone with the same weights that computes in `dtype`."""
    if backbone.dtype == dtype:
        return backbone
    copy = nnx.clone(backbone)
    copy.dtype = dtype
    return copy

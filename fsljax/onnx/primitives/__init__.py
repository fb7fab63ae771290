"""The rules that translate JAX's primitives into ONNX operations.

A rule sees the shapes for a single image, and drops their axes of size 1 wherever it can. The graph adds a
leading batch axis instead. So [1, height, width, channel] becomes the usual batch of feature maps, and no
rule mixes images. Importing a file of rules registers them.
"""

from fsljax.onnx.primitives import arithmetic, products, reductions, windows  # noqa: F401
from fsljax.onnx.primitives.movement import joined, pieces
from fsljax.onnx.primitives.operands import RULES, Operand, Unsupported, widened

__all__ = ["RULES", "Operand", "Unsupported", "joined", "pieces", "widened"]

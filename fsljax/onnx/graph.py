"""Builds a graph of ONNX operations, and serialises it. Shapes are those of one image, without the batch."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import fsljax
from fsljax.core.errors import UserError

Shape = tuple[int, ...]

_OPSET, _IR_VERSION = 20, 9  # Opset 20 is the first that has Gelu.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operation whose result depends on the image.

    `layout` is its shape without the leading batch axis.
    """

    op: str
    inputs: tuple["Node | np.ndarray", ...]
    attributes: Mapping[str, Any]
    layout: Shape
    dtype: np.dtype


Value = Node | np.ndarray


def integers(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


def node(
    op: str, inputs: Sequence[Value], layout: Sequence[int], dtype: Any = None, **attributes: Any
) -> Node:
    """Creates a node. Its dtype defaults to that of the first input."""
    kind = np.dtype(inputs[0].dtype if dtype is None else dtype)
    return Node(op, tuple(inputs), attributes, tuple(layout), kind)


def reshaped(x: Node, layout: Sequence[int]) -> Node:
    """Reshapes `x`, merging consecutive reshapes into one."""
    if x.op == "Reshape" and isinstance(source := x.inputs[0], Node):
        x = source
    return x if x.layout == tuple(layout) else node("Reshape", [x, integers([0, *layout])], layout)


def transposed(x: Node, order: Sequence[int]) -> Node:
    """Transposes `x`, merging consecutive transposes. Moving only axes of size 1 needs just a reshape."""
    if x.op == "Transpose" and isinstance(source := x.inputs[0], Node):
        x, order = source, [x.attributes["perm"][axis + 1] - 1 for axis in order]
    layout = [x.layout[axis] for axis in order]
    moved = [axis for axis in order if x.layout[axis] != 1]
    if moved == sorted(moved):
        return reshaped(x, layout)
    return node("Transpose", [x], layout, perm=[0, *(axis + 1 for axis in order)])


def serialized(
    source: Node, result: Node | Sequence[Node], names: Sequence[str], metadata: Mapping[str, str]
) -> bytes:
    """Returns the ONNX file of the graph from `source` to one result or several, which get `names` in turn.

    Equal constants and equal operations are written once, so a tuned backbone shares its unchanged matrices
    with the original.
    """
    results = [result] if isinstance(result, Node) else list(result)
    output_names = dict(zip(results, names[1:], strict=True))
    named: dict[int, str] = {id(source): names[0]}
    constants: dict[Any, onnx.TensorProto] = {}
    operations: dict[str, onnx.NodeProto] = {}

    def name(x: Value) -> str:
        if isinstance(x, Node):
            return named[id(x)]
        key = x.shape, x.dtype, hashlib.sha256(x.tobytes()).digest()
        if key not in constants:
            constants[key] = numpy_helper.from_array(x, f"constant{len(constants)}")
        return constants[key].name

    waiting = results[::-1]  # An explicit stack, since a deep network would exceed Python's recursion limit.
    while waiting:
        x = waiting[-1]
        if missing := [y for y in x.inputs if isinstance(y, Node) and id(y) not in named]:
            waiting += missing
        elif id(waiting.pop()) not in named:
            inputs = [name(y) for y in x.inputs]
            output = output_names.get(x, f"{x.op}{len(operations)}")
            made = helper.make_node(x.op, inputs, [output], output, **x.attributes)
            named[id(x)] = operations.setdefault(repr((x.op, inputs, x.attributes)), made).output[0]

    size = sum(len(tensor.raw_data) for tensor in constants.values())
    if size > onnx.checker.MAXIMUM_PROTOBUF:
        raise UserError(
            f"The weights take {size / 1e9:.1f} GB, and ONNX allows 2 GB. Use a smaller backbone."
        )
    # Only the first result is sure to have a row for each image: see tiles.py.
    batches = ["batch", "batch", *[None] * (len(results) - 1)]
    first, *last = (
        helper.make_tensor_value_info(end, helper.np_dtype_to_tensor_dtype(x.dtype), [batch, *x.layout])
        for end, x, batch in zip(names, (source, *results), batches, strict=True)
    )
    model = helper.make_model(
        helper.make_graph(list(operations.values()), "classifier", [first], last, list(constants.values())),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="fsljax",
        producer_version=fsljax.__version__,
    )
    helper.set_model_props(model, dict(metadata))
    return model.SerializeToString()

"""Lets a user's network contain Flax's own Dropout, BatchNorm and attention layers.

Those layers keep their mode (training or inference) and their random keys inside the module. fsljax's layers
get both from a `TrainContext` argument, so that weights are the only state, and a step's randomness comes
from the seed and the step's number. The functions here make Flax's layers behave in the same way.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

from flax import nnx

from fsljax.models.layers import TrainContext

M = TypeVar("M", bound=nnx.Module)

_INFERENCE_FLAGS = ("deterministic", "use_running_average")


class _Unseeded(nnx.Module):
    """A placeholder for a layer's random keys outside training."""

    def __init__(self, one_stream: bool):
        self.one_stream = one_stream


def in_eval_mode(network: M) -> M:
    """Puts `network` into inference mode and removes its random keys, in place. Returns the same network."""
    for module, name, value in _attributes(network):
        if isinstance(value, nnx.Rngs | nnx.RngStream):
            setattr(module, name, _Unseeded(isinstance(value, nnx.RngStream)))
        elif name in _INFERENCE_FLAGS:
            setattr(module, name, True)
    return network


@contextlib.contextmanager
def in_mode(network: nnx.Module, train: TrainContext | None) -> Iterator[None]:
    """Puts `network` into training mode with keys from `train`, or into inference mode if `train` is None.

    The earlier mode is restored when the block ends.
    """
    before = []
    for module, name, value in _attributes(network):
        if isinstance(value, _Unseeded) and train:
            rngs = nnx.Rngs(train.next_key())
            setattr(module, name, rngs.default if value.one_stream else rngs)
        elif name in _INFERENCE_FLAGS and value != (train is None):
            setattr(module, name, train is None)
        else:
            continue
        before.append((module, name, value))
    try:
        yield
    finally:
        for module, name, value in before:
            setattr(module, name, value)


def _attributes(network: nnx.Module) -> list[tuple[nnx.Module, str, Any]]:
    """Lists (module, name, value) for every attribute of every module in `network`."""
    modules = [node for _, node in nnx.iter_graph(network) if isinstance(node, nnx.Module)]
    return [(module, name, value) for module in modules for name, value in vars(module).items()]

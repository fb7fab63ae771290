"""Lets Flax's own Dropout, BatchNorm and attention serve in a user's network.

They keep their mode and their random keys inside the module. Ours are told both by `Train`, so that weights
are the only state and a step's randomness comes from the seed and its number.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

from flax import nnx

from fsljax.models.layers import Train

M = TypeVar("M", bound=nnx.Module)

_INFERENCE_FLAGS = ("deterministic", "use_running_average")


class _Unseeded(nnx.Module):
    """Holds the place of random keys outside training."""

    def __init__(self, one_stream: bool):
        self.one_stream = one_stream


def at_rest(network: M) -> M:
    """Sets `network` to inference, and takes its random keys out."""
    for module, name, value in _attributes(network):
        if isinstance(value, nnx.Rngs | nnx.RngStream):
            setattr(module, name, _Unseeded(isinstance(value, nnx.RngStream)))
        elif name in _INFERENCE_FLAGS:
            setattr(module, name, True)
    return network


@contextlib.contextmanager
def in_mode(network: nnx.Module, train: Train | None) -> Iterator[None]:
    """Training with keys from `train`, or inference, for one pass."""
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
    modules = [node for _, node in nnx.iter_graph(network) if isinstance(node, nnx.Module)]
    return [(module, name, value) for module in modules for name, value in vars(module).items()]

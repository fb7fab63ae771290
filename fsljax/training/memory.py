"""Work that does not fit in memory is refused with the setting to change."""

import contextlib
import math
from collections.abc import Iterator

import jax

from fsljax.config import TrainConfig
from fsljax.core import sharding
from fsljax.core.errors import UserError


@contextlib.contextmanager
def fitting(work: str, remedy: str) -> Iterator[None]:
    """Turns a failed allocation into a message."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, UserError) or not is_exhausted(error):
            raise
        raise UserError(f"{work} does not fit in the memory of {sharding.describe()}. {remedy}") from error


def is_exhausted(error: Exception) -> bool:
    return (
        isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
    )


def needed_by(program: jax.stages.Compiled) -> int:
    """Returns the bytes that a compiled program needs on each device, with its arguments and results."""
    if not (plan := program.memory_analysis()):
        return 0
    kept = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return kept + plan.temp_size_in_bytes


def too_large(name: str, config: TrainConfig, needed: float, limit: float) -> UserError:
    """A CPU's allocation would not fail: the kernel grants it, and kills the process when it is used."""
    return UserError(
        f"{name}: a batch of {config.batch_size} needs {needed / 1e9:.3g} GB of memory on each device, and "
        f"{limit / 1e9:.3g} GB can be used here. {smaller_batch(name, config, needed / limit)}"
    )


def smaller_batch(name: str, config: TrainConfig, excess: float = 2) -> str:
    """Advice for a step that needs `excess` times the memory that there is."""
    unit = math.lcm(len(sharding.devices()), math.prod(config.objective.episode() or (2,)))
    size = config.batch_size >> math.ceil(math.log2(excess))
    if (size := max(size - size % unit, unit)) >= config.batch_size:
        return "The batch cannot be smaller. Lower --config.backbone.image_size, or take a smaller backbone."
    return f"Try --config.{name}.batch_size={size}, or a lower --config.backbone.image_size."

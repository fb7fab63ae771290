"""Detects work that does not fit in memory, and tells the user which setting to change."""

import contextlib
import math
from collections.abc import Iterator

import jax

from fsljax.config import RuntimeConfig, TrainConfig
from fsljax.core import sharding
from fsljax.core.errors import UserError, is_out_of_memory


@contextlib.contextmanager
def fitting(work: str, remedy: str) -> Iterator[None]:
    """Turns a failed allocation in the block into a `UserError` that names `work` and suggests `remedy`."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, UserError) or not is_out_of_memory(error):
            raise
        raise UserError(f"{work} does not fit in the memory of {sharding.describe()}. {remedy}") from error


def needed_by(program: jax.stages.Compiled) -> int:
    """Returns the bytes that a compiled program needs on each device, with its arguments and results."""
    plan = program.memory_analysis()
    if not plan:
        return 0
    # A donated argument shares its memory with a result, so those aliased bytes are counted only once.
    kept = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return kept + plan.temp_size_in_bytes


def too_large(
    name: str, config: TrainConfig, runtime: RuntimeConfig, needed: float, limit: float
) -> UserError:
    """Returns the error for a step that needs more than `limit` bytes.

    The step is refused before it runs, because on a CPU it would get the process killed.
    """
    return UserError(
        f"{name}: a batch of {config.batch_size} needs {needed / 1e9:.3g} GB of memory on each device, and "
        f"{limit / 1e9:.3g} GB can be used here. {advice(name, config, runtime, needed / limit)}"
    )


def advice(name: str, config: TrainConfig, runtime: RuntimeConfig, excess: float = 2) -> str:
    """Returns what to try when a step needs `excess` times the available memory.

    Moving the images off the device comes first, because that lets the run keep its checkpoints.
    """
    smaller = smaller_batch(name, config, excess)
    if runtime.images == "resident" or (runtime.images == "auto" and sharding.on_accelerator()):
        return f"If the images are resident, --config.runtime.images=streamed frees their room. {smaller}"
    return smaller


def smaller_batch(name: str, config: TrainConfig, excess: float = 2) -> str:
    """Returns advice on the batch size for a step that needs `excess` times the available memory."""
    # The size must divide evenly among the devices, and hold whole episodes or else an even number of images.
    unit = math.lcm(len(sharding.devices()), math.prod(config.objective.episode() or (2,)))
    halvings = math.ceil(math.log2(excess))
    size = config.batch_size >> halvings
    size = max(size - size % unit, unit)
    if size >= config.batch_size:
        return "The batch cannot be smaller. Lower --config.backbone.image_size, or take a smaller backbone."
    return f"Try --config.{name}.batch_size={size}, or a lower --config.backbone.image_size."

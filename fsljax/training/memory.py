"""Work that does not fit in memory is refused with the setting to change."""

import contextlib
import math
from collections.abc import Iterator

import jax

from fsljax.config import TrainConfig
from fsljax.core import resources, sharding
from fsljax.core.errors import UserError

# What a step may take of the machine's memory. Python, the images and the system need the rest.
_STEP_SHARE = 0.85


@contextlib.contextmanager
def fitting(work: str, remedy: str) -> Iterator[None]:
    """Turns a failed allocation into a message."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        exhausted = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
        if isinstance(error, UserError) or not (exhausted or isinstance(error, MemoryError)):
            raise
        raise UserError(f"{work} does not fit in the memory of {sharding.describe()}. {remedy}") from error


def check_step(step: jax.stages.Compiled, name: str, config: TrainConfig) -> None:
    """A CPU's allocation does not fail: the kernel grants it, and kills the process when it is used."""
    if sharding.on_accelerator() or not (plan := step.memory_analysis()):
        return
    kept = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    need, have = (kept + plan.temp_size_in_bytes) * jax.local_device_count(), resources.memory()
    if need > _STEP_SHARE * have:
        raise UserError(
            f"{name}: a batch of {config.batch_size} needs {need / 1e9:.3g} GB of memory, too much of the "
            f"{have / 1e9:.3g} GB here. {smaller_batch(name, config, need / (_STEP_SHARE * have))}"
        )


def smaller_batch(name: str, config: TrainConfig, excess: float = 2) -> str:
    """Advice for a step that needs `excess` times the memory that there is."""
    unit = math.lcm(len(sharding.devices()), math.prod(config.objective.episode() or (2,)))
    size = config.batch_size >> math.ceil(math.log2(excess))
    if (size := max(size - size % unit, unit)) >= config.batch_size:
        return "The batch cannot be smaller. Lower --config.backbone.image_size, or take a smaller backbone."
    return f"Try --config.{name}.batch_size={size}, or a lower --config.backbone.image_size."

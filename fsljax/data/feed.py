"""Brings each training step its input, with as little work on the host as the memory allows.

| Placement | The decoded images are | The host sends |
|---|---|---|
| resident | on every device | indices and boxes, for many steps at once |
| cached | in the host's memory | those and the canvases, for each step |
| streamed | decoded again for each step, by workers | the same |

The device crops the same canvases in all three, so the placement changes no result.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int, UInt8

from fsljax.config import RuntimeConfig
from fsljax.core import resources, sharding
from fsljax.data.batches import Batch, Plan, Planner
from fsljax.data.canvases import Canvases, Rows, unfolded
from fsljax.data.resize import crop_views
from fsljax.data.workers import affordable_workers, prefetched

_MOST_STEPS, _MOST_ROWS = 32, 8192  # In one plan for a resident set.
_COPYING_THREADS = 4  # An H100 should take 4 GB of canvases a second, which is too much for one.


class Inputs(NamedTuple):
    """What a step gets on the devices. The canvases are those of a resident set, or else of the batch."""

    plan: Plan
    canvases: UInt8[Array, "image byte"]
    extents: Int[Array, "image 2"]


def placements(canvases: Canvases, visits: int, asked: str) -> list[str]:
    """Returns the placements to try, best first, for a stage that will look at `visits` images."""
    if asked != "auto":
        return [asked]
    accelerator = sharding.on_accelerator()
    # A CPU's step and its copies of the canvases need the same memory.
    room = resources.memory() / (2 if accelerator else 4 * jax.local_device_count())
    if visits < len(canvases.images) or not sharding.agree(canvases.nbytes <= room):
        return ["streamed"]
    if not accelerator:
        return ["resident", "streamed"]
    return ["resident", "cached"] if canvases.nbytes <= sharding.device_memory() / 2 else ["cached"]


@dataclasses.dataclass(frozen=True, eq=False)
class Feed:
    """The input of one stage, with its images in one placement."""

    planner: Planner
    canvases: Canvases
    placement: str

    @property
    def _resident(self) -> bool:
        return self.placement == "resident"

    @property
    def _steps(self) -> int:
        """How many steps one plan covers."""
        batch_size = self.planner.stage.batch_size
        return min(max(_MOST_ROWS // batch_size, 1), _MOST_STEPS) if self._resident else 1

    def shapes(self) -> Inputs:
        """Describes the inputs, so that a step can be compiled, or refused, before any image is decoded."""
        batch_size = self.planner.stage.batch_size
        plan = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(
                (self._steps, batch_size, *x.shape[2:]), x.dtype, sharding=sharding.by_rows(axis=1)
            ),
            self.planner.plans(steps=1, rows=slice(1))[0],
        )
        images = len(self.canvases.images) if self._resident else batch_size
        where = sharding.replicated() if self._resident else sharding.by_rows()
        canvases = jax.ShapeDtypeStruct((images, self.canvases.row_bytes), np.uint8, sharding=where)
        return Inputs(plan, canvases, jax.ShapeDtypeStruct((images, 2), np.int32, sharding=where))  # type: ignore[arg-type]

    def batch(self, inputs: Inputs, n: Int[Array, ""]) -> Batch:
        """Crops the batch of step `n`. This is traced as the first part of the step."""
        plan = jax.tree.map(lambda x: x[n % self._steps], inputs.plan)
        rows, extents, config = inputs.canvases, inputs.extents, self.planner.backbone
        if self._resident:
            rows, extents = (x.at[plan.indices].get(mode="promise_in_bounds") for x in (rows, extents))
        canvases = unfolded(rows, self.canvases.shape)
        pixels = crop_views(canvases, extents, plan.boxes, config.image_size, config.interpolation)
        return Batch(pixels=pixels, zoom=plan.zoom, labels=plan.labels, indices=plan.indices)

    @contextlib.contextmanager
    def inputs(self, steps: range, runtime: RuntimeConfig) -> Iterator[Iterator[Inputs]]:
        """Decodes the set unless it is streamed, and then yields an iterator over these steps' inputs."""
        plans = self.planner.plans(self._steps, sharding.host_rows(self.planner.stage.batch_size))
        plans = plans[steps.start // self._steps : -(-steps.stop // self._steps)]
        if self._resident:
            extents = self.canvases.extents(np.arange(len(self.canvases.images)))
            resident = sharding.replicate((self.canvases.decode_all("Decoding"), extents))
            with prefetched(plans) as stream:
                yield self._repeated(stream, resident, steps)
            return
        source: Rows | Canvases = self.canvases
        if self.placement == "cached":
            source, workers, threads = self.canvases.decode_all("Decoding"), 0, _COPYING_THREADS
        else:
            batch_bytes = self.planner.stage.batch_size // jax.process_count() * self.canvases.row_bytes
            workers, threads = affordable_workers(self.canvases.images, runtime.workers, batch_bytes), 1
        with prefetched(
            plans.map(functools.partial(self._with_canvases, source)), workers, threads
        ) as stream:
            yield (Inputs(sharding.shard(plan, axis=1), *sharding.shard(rest)) for plan, *rest in stream)

    def _repeated(
        self, plans: Iterator[Plan], resident: tuple[Array, Array], steps: range
    ) -> Iterator[Inputs]:
        for n in steps:
            if n == steps.start or n % self._steps == 0:
                inputs = Inputs(sharding.shard(next(plans), axis=1), *resident)
            yield inputs

    def _with_canvases(self, source: Rows | Canvases, plan: Plan) -> tuple[Plan, Rows, np.ndarray]:
        return plan, source[plan.indices[0]], self.canvases.extents(plan.indices[0])

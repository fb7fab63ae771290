"""Supplies each training step with its images, with as little work on the host as the memory allows.

The host decodes each image onto a canvas, which is an array of a fixed shape (`canvases.py`), and the device
crops the canvases. The placement says where the canvases are kept between steps:

| Placement | The canvases are | The host sends |
|---|---|---|
| resident | on every device | indices and boxes, for many steps at once |
| cached | in the host's memory | indices, boxes and canvases, for each step |
| streamed | decoded again for each step, by workers | indices, boxes and canvases, for each step |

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
from fsljax.data.batches import Batch, BatchPlan, Planner
from fsljax.data.canvases import Canvases, CanvasRows, unfolded
from fsljax.data.resize import crop_views
from fsljax.data.workers import affordable_workers, prefetched

_MOST_STEPS, _MOST_ROWS = 32, 8192  # The limits on the steps and images in one plan for resident canvases.
_COPYING_THREADS = 4  # An H100 should consume 4 GB of canvases a second, which one thread cannot copy.


class Inputs(NamedTuple):
    """The input of a step, on the devices.

    It has the canvases of the whole training set if they are resident, and otherwise only those of the batch.
    """

    plan: BatchPlan
    canvases: UInt8[Array, "image byte"]
    extents: Int[Array, "image 2"]  # The width and height that each image has on its canvas.


def placements(canvases: Canvases, visits: int, asked: str) -> list[str]:
    """Returns the placements to try, fastest first.

    `visits` is the sum of the batch sizes of the steps that are left, and `asked` is `runtime.images`.
    """
    if asked != "auto":
        return [asked]
    accelerator = sharding.on_accelerator()
    # On a CPU, the host's memory must also hold the step itself, and a copy of the canvases for each device.
    room = resources.memory() / (2 if accelerator else 4 * jax.local_device_count())
    # Decoding the whole set in advance would waste time on a stage that ends before it has seen every image.
    if visits < len(canvases.images) or not sharding.broadcast_from_leader(canvases.nbytes <= room):
        return ["streamed"]
    if not accelerator:
        return ["resident", "streamed"]
    return ["resident", "cached"] if canvases.nbytes <= sharding.device_memory() / 2 else ["cached"]


@dataclasses.dataclass(frozen=True, eq=False)
class Feed:
    """Supplies the input of one training stage, with the canvases in one placement."""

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
        """Returns the shapes of `Inputs`, so that a step can be compiled before any image is decoded.

        A step that does not fit in memory is then refused without that wait.
        """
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
        """Decodes all images, unless they are streamed, and yields an iterator of each step's `Inputs`."""
        plans = self.planner.plans(self._steps, sharding.host_rows(self.planner.stage.batch_size))
        # Keep the plans that cover `steps`. A resumed stage may start in the middle of one.
        plans = plans[steps.start // self._steps : -(-steps.stop // self._steps)]
        if self._resident:
            extents = self.canvases.extents(np.arange(len(self.canvases.images)))
            resident = sharding.replicate((self.canvases.decode_all("Decoding"), extents))
            with prefetched(plans) as stream:
                yield self._repeated(stream, resident, steps)
            return
        source: CanvasRows | Canvases = self.canvases
        if self.placement == "cached":
            source = self.canvases.decode_all("Decoding")
            workers, threads = 0, _COPYING_THREADS
        else:
            batch_bytes = self.planner.stage.batch_size // jax.process_count() * self.canvases.row_bytes
            workers = affordable_workers(self.canvases.images, runtime.workers, batch_bytes)
            threads = 1
        batches = plans.map(functools.partial(self._with_canvases, source))
        with prefetched(batches, workers, threads) as stream:
            yield (Inputs(sharding.shard(plan, axis=1), *sharding.shard(rest)) for plan, *rest in stream)

    def _repeated(
        self, plans: Iterator[BatchPlan], resident: tuple[Array, Array], steps: range
    ) -> Iterator[Inputs]:
        """Yields the inputs of each step. A plan is sent to the devices once, and serves all of its steps."""
        for n in steps:
            if n == steps.start or n % self._steps == 0:
                inputs = Inputs(sharding.shard(next(plans), axis=1), *resident)
            yield inputs

    def _with_canvases(
        self, source: CanvasRows | Canvases, plan: BatchPlan
    ) -> tuple[BatchPlan, CanvasRows, np.ndarray]:
        """Returns a one-step plan with its canvases and their extents. Indexing `Canvases` decodes them."""
        return plan, source[plan.indices[0]], self.canvases.extents(plan.indices[0])

"""Data parallelism: `jit` over a mesh of every device, with batches split and all else replicated."""

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fsljax.core import cluster, resources
from fsljax.core.errors import UserError

T = TypeVar("T")
_ANSWER_BYTES = 8192
PROGRAM_SHARE = 0.85  # Of a device's memory. Other arrays, fragmentation and a CPU's system need the rest.


@functools.cache
def _mesh(devices: tuple[Any, ...]) -> Mesh:
    return Mesh(np.array(devices), ("data",))


def devices() -> tuple[Any, ...]:
    """Each host's devices are neighbours, so a host holds consecutive rows of a batch."""
    return tuple(sorted(jax.devices(), key=lambda device: (device.process_index, device.id)))


def replicated() -> NamedSharding:
    return NamedSharding(_mesh(devices()), PartitionSpec())


def by_rows(axis: int = 0) -> NamedSharding:
    """Splits an array over the devices along the axis that holds a batch's rows."""
    return NamedSharding(_mesh(devices()), PartitionSpec(*[None] * axis, "data"))


def replicate(tree: Any) -> Any:
    """A copy on every device of arrays that every host holds alike."""

    def place(x: Any) -> jax.Array:
        if isinstance(x, jax.Array) and x.sharding == replicated():
            return x
        return jax.make_array_from_process_local_data(replicated(), np.asarray(x))

    return jax.tree.map(place, tree)


def host_rows(count: int) -> slice:
    """The rows of a batch that this host has to load."""
    share = count // jax.process_count()
    return slice(jax.process_index() * share, (jax.process_index() + 1) * share)


def shard(rows: Any, axis: int = 0) -> Any:
    """One batch over all devices, from each host's `host_rows`."""
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(by_rows(axis), x), rows)


def on_each_device(function: Callable[..., Any], shared: int, split: int) -> Callable[..., Any]:
    """For work with its own loops. A device gets the `shared` arguments, then its rows of the rest."""
    inputs = (PartitionSpec(),) * shared + (PartitionSpec("data"),) * split
    mesh = _mesh(devices())
    return jax.shard_map(
        function, mesh=mesh, in_specs=inputs, out_specs=PartitionSpec("data"), check_vma=False
    )


def on_accelerator() -> bool:
    return devices()[0].platform != "cpu"


def device_memory() -> float:
    """Returns the bytes that one program may plan to use on each device. All hosts get the same answer."""
    if on_accelerator():
        total = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    else:
        total = resources.memory() / jax.local_device_count()
    return agree(PROGRAM_SHARE * total)


def on_lone_cpu() -> bool:
    """Whether threads may run programs side by side. Several devices must be given theirs in one order."""
    return not on_accelerator() and len(devices()) == 1


def is_leader() -> bool:
    """Whether this is the one host that writes logs and results."""
    return jax.process_index() == 0


def barrier(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def agree(answer: T) -> T:
    """The leader's answer, which must suit JSON. Hosts that read files may see them differently."""
    if jax.process_count() == 1:
        return answer
    text = json.dumps(answer).encode().ljust(_ANSWER_BYTES)
    return json.loads(
        multihost_utils.broadcast_one_to_all(np.frombuffer(text, np.uint8)).astype(np.uint8).tobytes()
    )


@contextlib.contextmanager
def refusing_together() -> Iterator[None]:
    """If the leader refuses to go on, so do the others, who would otherwise wait for it."""
    try:
        yield
    except UserError as error:
        agree(str(error)[: _ANSWER_BYTES // 13])
        raise
    if message := agree(""):
        raise UserError(message)


def describe() -> str:
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{len(devices())} × {devices()[0].device_kind}{hosts}"


def join_hosts(coordinator: str | None = None, hosts: int | None = None, host: int | None = None) -> None:
    """Call before any computation. Without arguments JAX finds the cluster itself, as on a TPU pod."""
    try:
        if coordinator is None:
            jax.distributed.initialize(local_device_ids=cluster.gpus())
        else:
            jax.distributed.initialize(
                coordinator,
                hosts,
                host,
                cluster_detection_method="deactivate",
                coordinator_bind_address=coordinator,  # And not every interface.
            )
    except ValueError as error:
        raise UserError(
            "--distributed found no TPU pod, srun or mpirun. Leave it out on one machine, or name the hosts "
            "with --coordinator HOST:PORT --hosts N --host I."
        ) from error
    except RuntimeError as error:
        raise UserError(f"Cannot join the other hosts: {error}") from error

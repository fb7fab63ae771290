"""Spreads work over all devices and hosts, by data parallelism.

Programs are jitted over a mesh that has one axis and holds every device. Batches are split along that axis,
and everything else is replicated. With several hosts, each runs the same code, and host 0 is the leader.
"""

import contextlib
import functools
import ipaddress
import json
import math
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fsljax.core import cluster, resources
from fsljax.core.errors import UserError

T = TypeVar("T")
_ANSWER_BYTES = (
    8192  # `broadcast_from_leader` pads to this size, because all hosts must pass arrays of one shape.
)
# The share of a device's memory that one program may use. The rest is left for other arrays, fragmentation
# and, on a CPU, the operating system.
PROGRAM_SHARE = 0.85


@functools.cache
def _mesh(devices: tuple[Any, ...]) -> Mesh:
    return Mesh(np.array(devices), ("data",))


def devices() -> tuple[Any, ...]:
    """Returns all devices, sorted by host, so that each host holds consecutive rows of a batch."""
    return tuple(sorted(jax.devices(), key=lambda device: (device.process_index, device.id)))


def replicated() -> NamedSharding:
    """Returns the sharding that puts a whole copy of an array on every device."""
    return NamedSharding(_mesh(devices()), PartitionSpec())


def by_rows(axis: int = 0) -> NamedSharding:
    """Returns the sharding that splits an array over the devices along `axis`, which holds a batch's rows."""
    return NamedSharding(_mesh(devices()), PartitionSpec(*[None] * axis, "data"))


def replicate(tree: Any) -> Any:
    """Copies a pytree of arrays to every device. All hosts must pass the same values."""

    def place(x: Any) -> jax.Array:
        if isinstance(x, jax.Array) and x.sharding == replicated():
            return x
        return jax.make_array_from_process_local_data(replicated(), np.asarray(x))

    return jax.tree.map(place, tree)


def host_rows(count: int) -> slice:
    """Returns the rows that this host has to load, of a batch of `count` rows."""
    share = count // jax.process_count()
    return slice(jax.process_index() * share, (jax.process_index() + 1) * share)


def shard(rows: Any, axis: int = 0) -> Any:
    """Builds a batch that is split over all devices. Each host passes the rows that `host_rows` gave it."""
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(by_rows(axis), x), rows)


def on_each_device(function: Callable[..., Any], shared: int, split: int) -> Callable[..., Any]:
    """Returns a function that runs `function` on each device separately, and concatenates the results.

    Each device gets the first `shared` arguments whole, and its own rows of the next `split` arguments. This
    suits work that has its own loops, since the devices then need not keep in step.
    """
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
    return broadcast_from_leader(PROGRAM_SHARE * total)


def on_lone_cpu() -> bool:
    """Returns whether the only device is one CPU, in which case threads may run programs side by side.

    With several devices, all must be given their programs in the same order.
    """
    return not on_accelerator() and len(devices()) == 1


def is_leader() -> bool:
    """Returns whether this is host 0, which alone writes logs and results."""
    return jax.process_index() == 0


def barrier(name: str) -> None:
    """Waits until every host has reached the barrier with this name."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def broadcast_from_leader(answer: T) -> T:
    """Broadcasts the leader's `answer`, and returns it on every host. All hosts must make this call.

    Hosts may see files differently, yet must all take the same branch. The answer must be serialisable as
    JSON, in at most `_ANSWER_BYTES`.
    """
    if jax.process_count() == 1:
        return answer
    text = json.dumps(answer).encode().ljust(_ANSWER_BYTES)
    return json.loads(
        multihost_utils.broadcast_one_to_all(np.frombuffer(text, np.uint8)).astype(np.uint8).tobytes()
    )


@contextlib.contextmanager
def refusing_together() -> Iterator[None]:
    """Raises a `UserError` on every host if the leader raises one within the block.

    The other hosts would otherwise wait for ever for a leader that has stopped.
    """
    try:
        yield
    except UserError as error:
        broadcast_from_leader(
            str(error)[: _ANSWER_BYTES // 13]
        )  # JSON may take 12 bytes to escape one character.
        raise
    if message := broadcast_from_leader(""):
        raise UserError(message)


def describe() -> str:
    """Returns the number and kind of the devices, for messages."""
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{len(devices())} × {devices()[0].device_kind}{hosts}"


def join_hosts(coordinator: str | None = None, hosts: int | None = None, host: int | None = None) -> None:
    """Connects this process to the other hosts. Call it before any computation.

    Without arguments, JAX finds the cluster itself, as on a TPU pod.
    """
    try:
        if coordinator is None:
            jax.distributed.initialize(local_device_ids=cluster.gpus())
        else:
            jax.distributed.initialize(
                coordinator,
                hosts,
                host,
                local_device_ids=cluster.gpus() if cluster.tasks() > 1 else None,
                cluster_detection_method="deactivate",
                coordinator_bind_address=_address_to_listen_on(coordinator) if host == 0 else None,
            )
    except ValueError as error:
        raise UserError(
            "--distributed found no TPU pod, srun or mpirun. Leave it out on one machine, or name the hosts "
            "with --coordinator HOST:PORT --hosts N --host I."
        ) from error
    except RuntimeError as error:
        raise UserError(f"Cannot join the other hosts: {error}") from error


def _address_to_listen_on(coordinator: str) -> str | None:
    """Returns `coordinator` if the other hosts can reach a server that listens only there, or else None.

    With None, JAX listens on JAX_COORDINATOR_BIND_ADDRESS, or on every interface. That is needed for an
    address behind NAT, which cannot be bound, and for a host's own name on Debian and Ubuntu, which means a
    loopback address on that host alone.
    """
    if "JAX_COORDINATOR_BIND_ADDRESS" in os.environ:
        return None
    name = coordinator.rpartition(":")[0].strip("[]")
    try:
        family, *_, address = socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)[0]
    except OSError:
        return coordinator  # A mistyped name is no reason to open every interface.
    if ipaddress.ip_address(address[0]).is_loopback:
        return coordinator if name.lower() in ("localhost", address[0]) else None
    try:
        with socket.socket(family) as trial:
            trial.bind(address)
    except OSError:
        return None
    return coordinator

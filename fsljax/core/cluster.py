"""What the environment says of the other processes in a job. Nothing here asks a server or starts JAX."""

import math
import os
import re
import socket


def tpu_worker() -> int | None:
    """A TPU VM's number in its slice. The first host of a pod is named like a lone TPU VM."""
    name = re.match(r"t1v-n-\w+-w-(\d+)", socket.gethostname())
    return int(name[1]) if name else None


def on_pod() -> bool:
    """Whether this host's TPU is known to wait for other hosts when it starts."""
    if bounds := os.environ.get("TPU_PROCESS_BOUNDS") or os.environ.get("TPU_HOST_BOUNDS"):
        several = math.prod(map(int, re.findall(r"\d+", bounds))) > 1
    else:
        hosts = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES", "")
        several = "," in hosts or bool(tpu_worker())
    return several or _number("MEGASCALE_NUM_SLICES", 1) > 1


def tasks() -> int:
    """How many copies of this command `srun` or `mpirun` has started."""
    # A batch script has SLURM_NTASKS too, but is one process and no step.
    in_step = "SLURM_STEP_NODELIST" in os.environ
    slurm = _number("SLURM_STEP_NUM_TASKS", _number("SLURM_NTASKS", 1)) if in_step else 1
    return _number("OMPI_COMM_WORLD_SIZE", slurm)


def tasks_here() -> int:
    """How many of those are on this machine."""
    counts = []
    for count, repeats in re.findall(
        r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    ):
        counts += [int(count)] * int(repeats or 1)  # As in 2(x3),1.
    return _number("OMPI_COMM_WORLD_LOCAL_SIZE", counts[_number("SLURM_NODEID", 0)] if counts else 1)


def gpus() -> list[int] | None:
    """This task's share of the GPUs that it sees. JAX would take one, by its number on the machine."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not visible or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    seen = list(range(len(visible.split(","))))
    if len(seen) < tasks_here() or len(seen) == _number("SLURM_GPUS_PER_TASK", 0):
        return seen  # Slurm has shared them out already.
    share, task = (
        len(seen) // tasks_here(),
        _number("OMPI_COMM_WORLD_LOCAL_RANK", _number("SLURM_LOCALID", 0)),
    )
    return seen[task * share : (task + 1) * share]


def _number(name: str, default: int) -> int:
    """A count of GPUs may follow their type, as in a100:2."""
    text = os.environ.get(name, "").rpartition(":")[2]
    return int(text) if text.isdigit() else default

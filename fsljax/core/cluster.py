"""Reads the layout of a multi-process job from the environment, without asking a server or starting JAX."""

import glob
import math
import os
import re
import socket


def tpu_worker() -> int | None:
    """Returns this TPU VM's index in its slice, or None if the host name is not a TPU VM's.

    An index of 0 does not reveal a pod, because a pod's first host is named like a single TPU VM.
    """
    name = re.match(r"t1v-n-\w+-w-(\d+)", socket.gethostname())
    return int(name[1]) if name else None


def on_pod() -> bool:
    """Returns whether this host's TPU is known to wait for other hosts when it starts."""
    if bounds := os.environ.get("TPU_PROCESS_BOUNDS") or os.environ.get("TPU_HOST_BOUNDS"):
        several = math.prod(map(int, re.findall(r"\d+", bounds))) > 1
    else:
        hosts = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES", "")
        several = "," in hosts or bool(tpu_worker())
    return several or _number("MEGASCALE_NUM_SLICES", 1) > 1


def tasks() -> int:
    """Returns the number of copies of this command that `srun` or `mpirun` has started."""
    # A batch script also has SLURM_NTASKS, but it is a single process outside any job step.
    in_step = "SLURM_STEP_NODELIST" in os.environ
    slurm = _number("SLURM_STEP_NUM_TASKS", _number("SLURM_NTASKS", 1)) if in_step else 1
    return _number("OMPI_COMM_WORLD_SIZE", slurm)


def task() -> int:
    """Returns this task's rank in the job."""
    return _number("OMPI_COMM_WORLD_RANK", _number("SLURM_PROCID", 0))


def in_open_mpi_5() -> bool:
    """Returns whether Open MPI 5 or later started this task. Unlike 4, it gives no address to meet at."""
    return "OMPI_COMM_WORLD_SIZE" in os.environ and "OMPI_MCA_orte_hnp_uri" not in os.environ


def tasks_here() -> int:
    """Returns the number of the job's tasks that run on this machine."""
    counts = []
    for count, repeats in re.findall(
        r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    ):
        counts += [int(count)] * int(repeats or 1)  # Slurm writes the counts 2, 2, 2, 1 as "2(x3),1".
    return _number("OMPI_COMM_WORLD_LOCAL_SIZE", counts[_number("SLURM_NODEID", 0)] if counts else 1)


def gpus() -> list[int] | None:
    """Returns the indices of this task's share of the visible GPUs, or None to let JAX choose.

    By default JAX would take only one GPU, the one at the task's rank on the machine.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # Slurm lists the GPUs that a task may use. mpirun does not, and the task then sees all of the machine's.
    names = glob.glob("/dev/nvidia[0-9]*") if visible is None else re.findall("[^,]+", visible)
    if not names or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    seen = list(range(len(names)))
    if len(seen) < tasks_here() or _divided_by_slurm(len(seen)):
        return seen
    share = len(seen) // tasks_here()
    task = _number("OMPI_COMM_WORLD_LOCAL_RANK", _number("SLURM_LOCALID", 0))
    return seen[task * share : (task + 1) * share]


def _divided_by_slurm(visible: int) -> bool:
    """Returns whether Slurm has already given each task GPUs of its own, `visible` of them for this one."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:  # mpirun's tasks inherit one set of Slurm's variables.
        return False
    binding = os.environ.get("SLURM_TRES_BIND", "") + os.environ.get("SLURM_GPU_BIND", "")
    bound = re.search("per_task|map_gpu|mask_gpu", binding) is not None
    return bound or visible == _number("SLURM_GPUS_PER_TASK", 0)


def _number(name: str, default: int) -> int:
    """Reads an integer from an environment variable. It may follow a GPU type, as in a100:2."""
    text = os.environ.get(name, "").rpartition(":")[2]
    return int(text) if text.isdigit() else default

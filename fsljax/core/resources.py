"""Finds the cores and memory that this process may use, which a container or Slurm may limit."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from fsljax.core import cluster

_ROOT = Path("/")


def cores() -> int:
    import joblib

    return joblib.cpu_count()  # This respects both the affinity mask and a container's quota.


def memory() -> int:
    """Returns the bytes of memory that this process may use. A job's tasks on one machine share equally."""
    if hasattr(os, "sysconf"):
        physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        import psutil

        physical = psutil.virtual_memory().total
    return min([physical, *_memory_limits()]) // cluster.tasks_here()


def peak_memory() -> int:
    """Returns the most bytes of memory that this process has held so far."""
    try:
        import resource
    except ImportError:  # Windows lacks the module, and psutil reports the peak only there.
        import psutil

        usage = psutil.Process().memory_info()
        return getattr(usage, "peak_wset", usage.rss)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def free_shared_memory() -> int:
    """Returns this process's share of the free shared memory, in bytes.

    Only Linux keeps shared memory in a file system with its own size limit. Elsewhere this is `memory()`.
    """
    folder = _ROOT / "dev/shm"
    return shutil.disk_usage(folder).free // cluster.tasks_here() if folder.is_dir() else memory()


def multiplies_bfloat16() -> bool:
    """Returns whether the CPU has the bfloat16 instructions that XLA uses."""
    file = _ROOT / "proc/cpuinfo"
    if not file.exists():
        return False
    with file.open("rb") as cpuinfo:
        # The file lists every core, and the first core's flags are enough.
        return b"avx512_bf16" in cpuinfo.read(8192).split()


def _memory_limits() -> Iterator[int]:
    """Yields the memory limits of this process's control group and of the groups above it.

    Inside a container, the process's own group may be mounted as the root rather than under its listed name.
    """
    listing, top = _ROOT / "proc/self/cgroup", _ROOT / "sys/fs/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in group, *group.parents:
            version_1 = top / controllers / folder / "memory.limit_in_bytes"
            version_2 = top / folder / "memory.max"
            file = version_1 if controllers else version_2
            if os.access(file, os.R_OK) and (limit := file.read_text().strip()).isdigit():
                yield int(limit)

"""What this process may use of its machine, which in a container or under Slurm is less than there is."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from fsljax.core import cluster

_ROOT = Path("/")


def cores() -> int:
    import joblib

    return joblib.cpu_count()  # Heeds both the affinity mask and a container's quota.


def memory() -> int:
    """In bytes. The tasks that Slurm starts on one machine get equal shares."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *_memory_limits()]) // cluster.tasks_here()


def free_shared_memory() -> int:
    """In bytes. Only Linux keeps it in a file system with a size of its own."""
    folder = _ROOT / "dev/shm"
    return shutil.disk_usage(folder).free // cluster.tasks_here() if folder.is_dir() else memory()


def multiplies_bfloat16() -> bool:
    """Whether the CPU has instructions for it that XLA uses. Every core is listed, and the first will do."""
    if not (file := _ROOT / "proc/cpuinfo").exists():
        return False
    with file.open("rb") as cores:
        return b"avx512_bf16" in cores.read(8192).split()


def _memory_limits() -> Iterator[int]:
    """Of our control group and those above it. A container may see its own as the top, by another name."""
    listing, top = _ROOT / "proc/self/cgroup", _ROOT / "sys/fs/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in group, *group.parents:
            version_1, version_2 = (
                top / controllers / folder / "memory.limit_in_bytes",
                top / folder / "memory.max",
            )
            file = version_1 if controllers else version_2
            if os.access(file, os.R_OK) and (limit := file.read_text().strip()).isdigit():
                yield int(limit)

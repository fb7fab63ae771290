"""The threads and processes that prepare batches while the device trains."""

import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from multiprocessing import resource_tracker

import grain
import jax
import numpy as np

from fsljax.core import resources, sharding
from fsljax.data import survey
from fsljax.data.dataset import ImageSet

logger = logging.getLogger(__name__)

_WORKER_BYTES = 2**29  # Importing Grain imports JAX.
_QUEUED = 2  # Batches in each of a worker's two queues. One more waits to enter each.
# These reach every process of a job at once, but the loop needs a few more batches before it can save.
_LEFT_TO_PARENT = signal.SIGTERM, signal.SIGHUP, signal.SIGINT


def affordable_workers(images: ImageSet, wanted: int = -1, batch_bytes: int = 0) -> int:
    """As many of those `wanted` as fit. For -1, one for each spare core, in a quarter of the memory."""
    if wanted == 0 or (wanted < 0 and not sharding.on_accelerator()):  # A CPU's cores go to the step.
        return 0
    decoded = 3 * int(np.asarray(images.sizes, np.int64).prod(1).sum())
    each = _WORKER_BYTES + 2 * (_QUEUED + 1) * batch_bytes
    each += decoded if isinstance(images.records[0], np.ndarray) else min(decoded, survey.MEMORY)
    cores, memory = resources.cores(), resources.memory()
    if wanted < 0:
        return max(min(cores - 2, 32, memory // 4 // each), 0)
    workers = min(wanted, cores, memory * 2 // 3 // each)
    if workers < wanted:
        logger.warning(
            "Using %d input workers, not %d: each needs a core and %.1f GB, of %d cores and %.1f GB here.",
            *(workers, wanted, each / 1e9, cores, memory / 1e9),
        )
    return workers


@contextlib.contextmanager
def prefetched(dataset: grain.MapDataset, workers: int = 0, threads: int = 1) -> Iterator[Iterator]:
    """Iterates in order, while threads or worker processes prepare what comes next."""
    stream = dataset.to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads + 1))
    if workers and len(dataset):
        iterator = _in_workers(stream, workers, sum(x.nbytes for x in jax.tree.leaves(dataset[0])))
    else:
        iterator = iter(stream)
    try:
        yield iterator
    finally:
        iterator.close()


def _in_workers(stream: grain.IterDataset, workers: int, batch_bytes: int) -> grain.DatasetIterator:
    # Grain never checks for room, and a worker that overfills /dev/shm dies of SIGBUS. The loop holds some.
    needed, free = (workers + 1) * 2 * (_QUEUED + 1) * batch_bytes, resources.free_shared_memory()
    if needed > free:
        logger.info(
            "Batches go through pipes, which is slower: /dev/shm has %.0f MB free, and they need %.0f MB. "
            "Docker's --shm-size raises it.",
            *(free / 1e6, needed / 1e6),
        )
        pipes = grain.experimental.DatasetOptions(min_shm_size=sys.maxsize)
        stream = grain.experimental.WithOptionsIterDataset(stream, pipes)
    options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=_QUEUED)
    _start_tracker()
    with _signals_held():
        iterator = iter(stream.mp_prefetch(options, worker_init_fn=_follow_parent))
        iterator.start_prefetch()
    return iterator


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """A thread or process that starts within never gets them, not even during the seconds of its imports."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _LEFT_TO_PARENT)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _start_tracker() -> None:
    """Python's process that frees shared memory after a kill or Ctrl-C. It would call that a leak."""
    sys.warnoptions.append("ignore:resource_tracker")
    try:
        with _signals_held():
            resource_tracker.ensure_running()
    finally:
        sys.warnoptions.pop()


def _follow_parent(*_: int) -> None:
    """A worker ends when its parent does, by whatever cause. Grain's would wait for ever."""

    def end_with(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with, args=(multiprocessing.parent_process(),), daemon=True).start()

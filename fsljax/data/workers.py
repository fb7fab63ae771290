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

from fsljax.core import resources, sharding, system
from fsljax.data import survey
from fsljax.data.dataset import ImageSet, Records

logger = logging.getLogger(__name__)

_WORKER_BYTES = 2**29  # The memory of an idle worker. It is this large because importing Grain imports JAX.
_QUEUED = 2  # Each of a worker's two queues holds this many batches, and one more waits to enter it.
# Workers block these signals. They reach every process of a job at once, but the training loop needs a few
# more batches before it can save.
_LEFT_TO_PARENT = signal.SIGTERM, signal.SIGINT, *system.HANGUP_SIGNALS


def affordable_workers(images: ImageSet, wanted: int = -1, batch_bytes: int = 0) -> int:
    """Returns how many worker processes to start: `wanted`, or fewer if the cores or the memory run short.

    If `wanted` is -1, an accelerator's host gets one worker for each spare core, up to 32 workers and a
    quarter of its memory. Training on a CPU then gets none, because the step needs the cores.
    """
    if wanted == 0 or (wanted < 0 and not sharding.on_accelerator()):
        return 0
    if not hasattr(signal, "pthread_sigmask"):
        if wanted > 0:
            system.refuse_on_windows("Input workers", "--config.runtime.workers=0")
        return 0
    decoded = 3 * int(np.asarray(images.sizes, np.int64).prod(1).sum())
    # The bytes that each worker needs: its imports, its queued batches, and its copy of images in memory.
    each = _WORKER_BYTES + 2 * (_QUEUED + 1) * batch_bytes
    each += decoded if isinstance(images.records[0], np.ndarray) else min(decoded, survey.MEMORY)
    each += _loaded_bytes(images.records)
    cores, memory = resources.cores(), resources.memory()
    if wanted < 0:
        return max(min(cores - 2, 32, memory // 4 // each), 0)
    workers = min(wanted, cores, memory * 2 // 3 // each)
    if workers < wanted:
        logger.warning(
            "Using %d input workers, not %d: each needs a core and %.1f GB, of %d cores and %.1f GB here.",
            workers,
            wanted,
            each / 1e9,
            cores,
            memory / 1e9,
        )
    return workers


def _loaded_bytes(records: Records) -> int:
    """Returns the memory that a reader which loads whole files, as Parquet's does, takes in each process.

    Such a reader has the attribute `loaded_bytes`. It may lie inside a selection or a chain of readers.
    """
    if hasattr(records, "records"):
        return _loaded_bytes(records.records)
    if hasattr(records, "parts"):
        return sum(map(_loaded_bytes, records.parts))
    return getattr(records, "loaded_bytes", 0)


@contextlib.contextmanager
def prefetched(dataset: grain.MapDataset, workers: int = 0, threads: int = 1) -> Iterator[Iterator]:
    """Yields an iterator over `dataset`, in order, whose next items are prepared by threads or processes."""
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
    """Starts the worker processes, and returns an iterator over the batches that they prepare."""
    # Grain never checks for room, and a worker that overfills /dev/shm dies of SIGBUS. The training loop also
    # holds some batches, so it counts as one more worker.
    needed = (workers + 1) * 2 * (_QUEUED + 1) * batch_bytes
    free = resources.free_shared_memory()
    if needed > free:
        logger.info(
            "Batches go through pipes, which is slower: /dev/shm has %.0f MB free, and they need %.0f MB. "
            "Docker's --shm-size raises it.",
            free / 1e6,
            needed / 1e6,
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
    """Blocks the signals in `_LEFT_TO_PARENT` within the block.

    A thread or process that is started there inherits the mask, so it never gets those signals, not even
    during the seconds that its imports take.
    """
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _LEFT_TO_PARENT)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _start_tracker() -> None:
    """Starts Python's resource tracker, the process that frees shared memory after a kill or Ctrl-C.

    Its warnings are turned off, because it would report that memory as a leak.
    """
    sys.warnoptions.append("ignore:resource_tracker")
    try:
        with _signals_held():
            resource_tracker.ensure_running()
    finally:
        sys.warnoptions.pop()


def _follow_parent(*_: int) -> None:
    """Makes this worker exit when its parent does, for any reason. A Grain worker would wait for ever."""

    def end_with(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with, args=(multiprocessing.parent_process(),), daemon=True).start()

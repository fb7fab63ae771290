"""Runs a function over many images in threads, where that is quicker than a loop."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fsljax.core import resources

THREADS = min(resources.cores(), 16)


def visit_all(visit: Callable[[int], None], indices: range) -> None:
    """Calls `visit` on each index, in threads if the first few calls of a block are slow.

    Threads pay for large images, and for images of any size on a network drive or in a bucket. They only slow
    down thumbnails on a local disk. An image's size cannot tell these cases apart, but the time does.
    """

    def timed(index: int) -> float:
        start = time.perf_counter()
        visit(index)
        return time.perf_counter() - start

    for start in range(0, len(indices), 4096):
        probe, block = indices[start : start + 5], indices[start + 5 : start + 4096]
        if statistics.median(timed(index) for index in probe) < 5e-4:
            for index in block:
                visit(index)
        else:
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(visit, block))

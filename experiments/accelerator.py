"""Checks a machine with an accelerator, with no network: the tests on its device, then the benchmarks.

    pip install -e '.[test,cuda13]' torch torchvision     # or cuda12, or tpu
    python -m experiments.accelerator

Run it in a checkout. It writes the table for docs/speed.md, and exits with 1 if a test or a benchmark failed.
"""

import argparse
import datetime
import importlib.metadata
import json
import os
import platform
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from experiments import benchmark

TESTS = ("tests/methods", "tests/training/test_step.py", "tests/data/test_resize.py")
_PACKAGES = ("jax", "flax", "optax", "torch", "torchvision", "scikit-learn")
# A TPU admits one process at a time, so this one asks another and never starts JAX's backend itself.
_PROBE = """
import json, jax
from experiments.speed.networks import workloads
from fsljax.core import sharding
print(json.dumps([jax.default_backend(), sharding.describe(), len(workloads())]))
"""


def report(args: argparse.Namespace) -> Iterator[str]:
    start = time.monotonic()
    deadline = start + 60 * args.minutes
    probe = benchmark.Child([sys.executable, "-c", _PROBE], deadline)
    answer = list(probe.lines())
    if probe.fault:
        sys.exit(f"Starting JAX {probe.fault}.")
    backend, devices, workloads = json.loads(answer[-1])
    versions = {each.name.lower(): each.version for each in list(importlib.metadata.distributions())[::-1]}
    yield (
        f"{devices} and {os.cpu_count()} cores, {datetime.date.today()}. Python {platform.python_version()}, "
        + ", ".join(f"{name} {versions[name]}" for name in _PACKAGES if name in versions)
        + "."
        + " **Tiny sizes: the figures mean nothing.**" * args.tiny
        + "\n"
    )
    with ThreadPoolExecutor() as pool:
        if backend == "gpu" and "torch" in versions and not args.tiny:
            for index in range(workloads):  # Minutes of compiling, done while nothing is being timed.
                code = f"from experiments.speed.networks import compile_rival; compile_rival({index})"
                pool.submit(list, benchmark.Child([sys.executable, "-c", code], deadline).lines())
        yield _test(backend, args.tiny, deadline) + "\n"
    yield from benchmark.table(benchmark.GROUPS, args.rounds, args.tiny, deadline)
    yield f"\nIt took {(time.monotonic() - start) / 60:.1f} minutes."


def _test(backend: str, tiny: bool, deadline: float) -> str:
    workers = 0 if tiny or backend == "tpu" else min(os.cpu_count() or 1, 10)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"-n{workers}", *TESTS]
    tests, summary = (
        benchmark.Child(command + ["-k", "prototypes"] * tiny, deadline, FSLJAX_TEST_DEVICE="1"),
        "",
    )
    for summary in tests.lines():
        print(summary, file=sys.stderr, flush=True)
    if tests.fault:
        return f"{benchmark.FAILED} the tests {tests.fault}: {summary}"
    return f"Tests on the device: {summary}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("speed-table.md"))
    parser.add_argument("--minutes", type=float, default=10, help="the limit; a CPU needs more")
    benchmark.add_flags(parser)
    args = parser.parse_args()
    with args.output.open("w", encoding="utf-8") as file:
        for line in report(args):
            print(line, flush=True)
            print(line, file=file, flush=True)
    sys.exit(benchmark.FAILED in args.output.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()

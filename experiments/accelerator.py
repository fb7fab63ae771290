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

TESTS = ("tests/methods", "tests/training/test_step.py")
_PACKAGES = ("jax", "flax", "optax", "torch", "torchvision", "scikit-learn")
# A TPU admits one process at a time, so this one asks another and never starts JAX's backend itself.
_PROBE = """
import json, jax
from experiments.speed.networks import INFERENCE, TRAINING
from fsljax.core import sharding
print(json.dumps([jax.default_backend(), sharding.describe(), [*TRAINING, *INFERENCE]]))
"""


def report(args: argparse.Namespace) -> Iterator[str]:
    start = time.monotonic()
    deadline = start + 60 * args.minutes
    answer, fault = benchmark.run_until([sys.executable, "-c", _PROBE], deadline)
    if fault:
        sys.exit(f"Starting JAX {fault}.")
    backend, devices, workloads = json.loads(answer.splitlines()[-1])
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
            for name in workloads:  # Minutes of compiling, done while nothing is being timed.
                code = f"from experiments.speed.networks import compile_rival; compile_rival({name!r})"
                pool.submit(benchmark.run_until, [sys.executable, "-c", code], deadline)
        yield _test(backend, args.tiny, deadline) + "\n"
    yield from benchmark.table(benchmark.GROUPS, args.rounds, args.tiny, deadline)
    yield f"\nIt took {(time.monotonic() - start) / 60:.1f} minutes."


def _test(backend: str, tiny: bool, deadline: float) -> str:
    workers = 0 if tiny or backend == "tpu" else min(os.cpu_count() or 1, 10)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"-n{workers}", *TESTS]
    output, fault = benchmark.run_until(
        command + ["-k", "prototypes"] * tiny, deadline, FSLJAX_TEST_DEVICE="1"
    )
    print(output, file=sys.stderr, flush=True)
    summary = output.strip().rpartition("\n")[2]
    return f"{benchmark.FAILED} the tests {fault}: {summary}" if fault else f"Tests on the device: {summary}."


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

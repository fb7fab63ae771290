"""Compiles fsljax's programs for an H100 with XLA's real GPU compiler, and prints the memory that they need.

    pip install -e '.[cuda13]'
    python -m experiments.compile_h100 [recipes extraction learners] [--devices 1 8] [--gigabytes 16]

It needs no GPU. Nothing runs and nothing is autotuned, so it shows what compiles and fits, and gives no time.
The sizes are those of miniImageNet's originals. It exits with 1 if a program fails to compile or to fit.
"""

import argparse
import functools
import importlib.util
import mmap
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

GROUPS = ("recipes", "extraction", "learners")
_USABLE = 0.75  # The share of a GPU's memory that JAX takes by default.
_HOST_MEMORY = 256e9  # Where the images wait must not depend on the machine that compiles.
_CARD = b'device_description_str: "NVIDIA H100 80GB HBM3"'


@functools.cache
def _card() -> str:
    """Returns XLA's description of the card, which JAX's CUDA plugin holds as a C string."""
    if not (
        importlib.util.find_spec("jax_plugins")
        and (plugin := importlib.util.find_spec("jax_plugins.xla_cuda13"))
    ):
        sys.exit("This needs JAX's CUDA 13 plugin, though no GPU: pip install -e '.[cuda13]'")
    with Path(plugin.origin).with_name("xla_cuda_plugin.so").open("rb") as file:
        library = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    before, after = library.rfind(b"\0", 0, found := library.find(_CARD)), library.find(b"\0", found)
    return library[before + 1 : after].decode()


def h100s(count: int) -> tuple[Any, ...]:
    """Returns devices that can be compiled for, but not run on."""
    import jax
    from jax.experimental import topologies

    card = _card()
    jax.devices()  # This loads the plugin.
    return tuple(
        topologies.get_topology_desc("", "cuda", target_config=card, topology=f"1x1x{count}").devices
    )


def report(args: argparse.Namespace, devices: Callable[[int], tuple[Any, ...]] = h100s) -> Iterator[str]:
    """Yields the lines of a Markdown table as the programs are compiled."""
    from experiments.common import programs
    from fsljax.core import resources, sharding
    from fsljax.training.memory import needed_by

    limit = sharding.PROGRAM_SHARE * _USABLE * args.gigabytes * 1e9
    yield "| Program | Devices | GB on each | Arrangement |\n|---|---|---|---|"
    for count in args.devices:
        with (
            mock.patch.object(sharding, "devices", return_value=devices(count)),
            mock.patch.object(sharding, "device_memory", return_value=limit),
            mock.patch.object(resources, "memory", return_value=_HOST_MEMORY),
        ):
            for group in args.groups:
                for name, compile_it in getattr(programs, group)(args.preset):
                    if not re.search(args.only, name):
                        continue
                    try:
                        compiled, note = compile_it()
                    except Exception as error:  # The other programs are still worth knowing about.
                        yield f"| {name} | {count} | | **Failed:** {' '.join(str(error).split())[:300]} |"
                        continue
                    needed = max(map(needed_by, compiled))
                    verdict = note if needed <= limit else "**Failed:** it does not fit"
                    yield f"| {name} | {count} | {needed / 1e9:.2f} | {verdict} |"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"default: {' '.join(GROUPS)}")
    parser.add_argument("--devices", nargs="+", type=int, default=[1, 8], help="default: 1 8")
    parser.add_argument("--gigabytes", type=float, default=16, help="each card's memory (default: 16)")
    parser.add_argument("--preset", default="paper", help="of the recipes (default: paper)")
    parser.add_argument("--only", default="", metavar="REGEX", help="compile only the programs so named")
    args = parser.parse_args(argv)
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"There is no group {unknown.pop()}. Choose from {', '.join(GROUPS)}.")
    args.groups = args.groups or GROUPS
    return args


def main() -> None:
    args, failed = parse(None), False
    os.environ["JAX_PLATFORMS"] = "cpu"  # A real GPU, if there is one, is left alone.
    # With nothing to time its candidates on, the autotuner would only double the time that compiling takes.
    flags = "--xla_gpu_autotune_level=0 --xla_gpu_experimental_enable_fusion_autotuner=false"
    os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"
    _card()
    for line in report(args):
        print(line, flush=True)
        failed |= "**Failed:**" in line
    sys.exit(failed)


if __name__ == "__main__":
    main()

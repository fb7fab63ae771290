"""Times fsljax beside PyTorch, torchvision and scikit-learn, on whatever device JAX finds.

    python -m experiments.benchmark [inference training input clustering evaluations]

It needs torch, torchvision and scikit-learn. Use a quiet machine, and trust the ratios rather than the rates.
Each group runs in a process of its own, whose peak memory includes the rival's.
"""

import argparse
import os
import resource
import subprocess
import sys

GROUPS = ("inference", "training", "input", "clustering", "evaluations")


def measure(group: str, rounds: int) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the GPU too.
    from fsljax.cli.process import keep_freed_memory

    keep_freed_memory()  # Before any thread starts, as the command line does. Both sides gain from it.
    from experiments.speed import networks, stages
    from fsljax.core import sharding

    rows = networks.inference, networks.training, stages.input_pipeline, stages.clustering, stages.evaluations
    for row in rows[GROUPS.index(group)](rounds):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        cells = [f"{row.work}; {row.note}" if row.note else row.work, sharding.describe()]
        cells += [
            f"{row.ours:.4g} {row.unit}/s",
            f"{row.theirs:.4g}, {row.rival}",
            f"{row.ours / row.theirs:.2f}",
        ]
        print("|", " | ".join([*cells, f"{row.compile_seconds:.1f}", f"{peak / 1e9:.1f}"]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", default=GROUPS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--child", choices=GROUPS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return measure(args.child, args.rounds)
    print(
        "| Work | Device | fsljax | Rival | Ratio | Compiling, s | Peak host memory, GB |\n"
        + "|---" * 7
        + "|",
        flush=True,
    )
    command = [sys.executable, "-m", "experiments.benchmark", f"--rounds={args.rounds}", "--child"]
    sys.exit(max(abs(subprocess.run([*command, group]).returncode) for group in args.groups))


if __name__ == "__main__":
    main()

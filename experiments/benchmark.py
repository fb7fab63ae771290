"""Times fsljax beside PyTorch, torchvision and scikit-learn, on whatever device JAX finds.

    python -m experiments.benchmark [training inference evaluations clustering input predicting]

Use a quiet machine, and trust the ratios rather than the rates. A row whose rival is not installed says so.
Each group runs in a process of its own, whose peak memory includes the rival's.
"""

import argparse
import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

GROUPS = ("training", "inference", "evaluations", "clustering", "input")
_ALL = (*GROUPS, "predicting")  # The last downloads a model, so it runs only when it is named.
_COLUMNS = ("Work", "fsljax", "Rivals", "Ratio", "Compiling, s", "Host's peak, GB")
FAILED = "**No result:**"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=7, help="timings behind each median")
    parser.add_argument(
        "--tiny", action="store_true", help="only show that it runs: the figures mean nothing"
    )


def table(groups: Sequence[str], rounds: int, tiny: bool, deadline: float | None = None) -> Iterator[str]:
    """Lines of Markdown. A group that fails, or runs past `deadline`, keeps the rows that it finished."""
    yield _line(_COLUMNS)
    yield "|---" * len(_COLUMNS) + "|"
    command = [sys.executable, "-m", "experiments.benchmark", f"--rounds={rounds}", *["--tiny"] * tiny]
    for group in groups:
        output, fault = run_until([*command, "--child", group], deadline)
        yield from (line for line in output.splitlines() if line.startswith("|"))
        if fault:
            yield _line([f"{FAILED} {group} {fault}", *[""] * (len(_COLUMNS) - 1)])


def run_until(command: Sequence[str], deadline: float | None, **variables: str) -> tuple[str, str]:
    """What the command printed, and what went wrong, if anything. `deadline` is a `time.monotonic()`."""
    # JAX would take most of the GPU's memory, which PyTorch and the other processes need too.
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ, **variables}
    limit = None if deadline is None else max(deadline - time.monotonic(), 0)
    try:
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, timeout=limit)
    except subprocess.TimeoutExpired as late:
        return (late.stdout or b"").decode(), "ran out of time"
    return done.stdout.decode(), f"failed with status {done.returncode}" if done.returncode else ""


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _measure(group: str, rounds: int, tiny: bool) -> None:
    from fsljax.cli.process import keep_freed_memory

    keep_freed_memory()  # Before any thread starts, as the command line does. Both sides gain from it.
    from experiments.speed import networks, predicting, stages
    from experiments.speed.timing import Effort

    rows = networks.training, networks.inference, stages.evaluations, stages.clustering, stages.input_pipeline
    for row in (*rows, predicting.predicting)[_ALL.index(group)](Effort(rounds, tiny)):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(_line([*row.cells(), f"{peak / 1e9:.1f}"]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", default=GROUPS)
    parser.add_argument("--child", choices=_ALL, help=argparse.SUPPRESS)
    add_flags(parser)
    args = parser.parse_args()
    if args.child:
        return _measure(args.child, args.rounds, args.tiny)
    failed = False
    for line in table(args.groups, args.rounds, args.tiny):
        print(line, flush=True)
        failed |= FAILED in line
    sys.exit(failed)


if __name__ == "__main__":
    main()

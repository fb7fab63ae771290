"""Times fsljax beside PyTorch, torchvision and scikit-learn, on whatever device JAX finds.

    python -m experiments.benchmark [training loops inference evaluations clustering input predicting]

Use a quiet machine, and trust the ratios rather than the rates. A row whose rival is not installed says so.
Each group runs in a process of its own, whose peak memory includes the rival's.
"""

import argparse
import os
import queue
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence

GROUPS = ("training", "loops", "inference", "evaluations", "clustering", "input")
_ALL = (*GROUPS, "predicting")  # The last downloads a model, so it runs only when it is named.
_COLUMNS = ("Work", "fsljax", "Rivals", "Ratios", "Compiling, s", "Host's peak, GB")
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
        child = Child([*command, "--child", group], deadline)
        yield from (line for line in child.lines() if line.startswith("|"))
        if child.fault:
            yield _line([f"{FAILED} {group} {child.fault}", *[""] * (len(_COLUMNS) - 1)])


class Child:
    """A command that is killed at `deadline`, which is a `time.monotonic()`."""

    def __init__(self, command: Sequence[str], deadline: float | None, **variables: str):
        self.command, self.deadline = command, deadline
        # JAX would take most of the GPU's memory, which PyTorch and the other processes need too.
        self.env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ, **variables}
        self.fault = ""  # What went wrong, once `lines` has ended.

    def lines(self) -> Iterator[str]:
        """Runs the command, and yields each line as soon as it is printed."""
        printed = queue.Queue[str | None]()
        process = subprocess.Popen(self.command, env=self.env, stdout=subprocess.PIPE, encoding="utf-8")

        def forward() -> None:
            for line in process.stdout:
                printed.put(line.rstrip("\n"))
            printed.put(None)

        threading.Thread(target=forward, daemon=True).start()
        try:
            while (line := printed.get(timeout=self._seconds_left())) is not None:
                yield line
            if status := process.wait(self._seconds_left()):
                self.fault = f"failed with status {status}"
        except (queue.Empty, subprocess.TimeoutExpired):
            self.fault = "ran out of time"
        finally:
            process.kill()
            process.wait()

    def _seconds_left(self) -> float | None:
        return None if self.deadline is None else max(self.deadline - time.monotonic(), 0)


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _measure(group: str, rounds: int, tiny: bool) -> None:
    from fsljax.cli.process import keep_freed_memory

    keep_freed_memory()  # Before any thread starts, as the command line does. Both sides gain from it.
    if group == "input" and hasattr(os, "sched_setaffinity"):  # Its rows are for one core.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    from experiments.speed import loops, networks, predicting, stages
    from experiments.speed.timing import Effort

    rows = {
        "training": networks.training,
        "loops": loops.loops,
        "inference": networks.inference,
        "evaluations": stages.evaluations,
        "clustering": stages.clustering,
        "input": loops.input_pipeline,
        "predicting": predicting.predicting,
    }
    for row in rows[group](Effort(rounds, tiny)):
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

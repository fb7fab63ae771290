"""Kills a run at random moments, starts it again each time, and compares it with one left alone.

    python -m experiments.kill_and_resume FOLDER --kills 20 -- --config cosoc --config.pretrain.steps=200

Everything after `--` goes to `fsljax run`.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from pathlib import Path

from fsljax import weights
from fsljax.runs import load_backbone
from fsljax.training.logs import read_metrics


def outcome(run: Path) -> tuple[object, ...]:
    curves = [
        [line.get(key) for key in ("stage", "step", "loss", "validation_accuracy")]
        for line in read_metrics(run)
    ]
    rows = json.loads((run / "results.json").read_text())["results"]
    return curves, [(row["accuracy"], row["ci95"]) for row in rows], weights.fingerprint(load_backbone(run))


def position(run: Path) -> tuple[str, int]:
    """The stage, and a count that grows as it goes on."""
    for stage in "train", "pretrain":
        steps = [line["step"] for line in read_metrics(run) if line["stage"] == stage]
        cached = len(list(run.glob("cache/*")))
        if steps:
            total = json.loads((run / "config.json").read_text())[stage]["steps"]
            if (run / stage / str(total)).exists():
                return ("eval" if stage == "train" else "cos"), cached
            return stage, steps[-1]
    return "pretrain", 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--within", type=float, default=1.0, help="seconds after a start's first progress")
    split = sys.argv.index("--")
    args, rng = parser.parse_args(sys.argv[1:split]), random.Random(0)
    command = [sys.executable, "-m", "fsljax.main", *sys.argv[split + 1 :], "--workdir"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    alone, killed = args.folder / "alone", args.folder / "killed"
    subprocess.run([*command, str(alone)], check=True, **quiet)

    stages = ["pretrain", "cos", "train", "eval"]
    for kill in range(args.kills):
        wanted, before = kill * len(stages) // args.kills, position(killed)
        with subprocess.Popen([*command, str(killed)], **quiet) as process:
            while process.poll() is None and (
                (now := position(killed)) == before or stages.index(now[0]) < wanted
            ):
                time.sleep(0.02)
            time.sleep(rng.uniform(0, args.within))
            process.kill()
        if (killed / "results.json").exists():
            raise SystemExit(f"The run ended after {kill} kills. Make it longer, or lower --within.")
        print(f"Kill {kill + 1}: {position(killed)}", flush=True)
    subprocess.run([*command, str(killed)], check=True, **quiet)
    if outcome(killed) != outcome(alone):
        raise SystemExit("The runs differ.")
    print("The logged losses, the weights and the results are identical.")


if __name__ == "__main__":
    main()

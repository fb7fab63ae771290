"""Joins what one study found under several seeds, or in several commands.

    python -m experiments.seeds runs/studies/cosoc_photos-finetune-birds-seed*.json

A cell is the mean over seeds ± its 95% interval over episodes, and in brackets the standard deviation over
seeds and their number. A difference is taken on the same episodes, over the seeds that both rows have."""

import argparse
from collections import defaultdict
from typing import Any

import numpy as np

from experiments.common.figures import figure_table, interval
from experiments.common.study import Argv, launch
from experiments.common.variants import UNTRAINED
from fsljax.core import storage
from fsljax.core.errors import UserError

BySeed = dict[int, Any]
Rows = dict[str, dict[str, BySeed]]  # By row and column.


def gathered(records: list[dict[str, Any]], part: str) -> Rows:
    rows: Rows = defaultdict(lambda: defaultdict(dict))
    for record in records:
        for row, cells in record[part].items():
            for column, values in cells.items():
                rows[row][column][record["seed"]] = np.array(values)
    return dict(rows)


def spread(values: BySeed, digits: int) -> str:
    means = [np.mean(x) for x in values.values()]
    return f"({np.std(means, ddof=1):.{digits}f}, {len(means)})" if len(means) > 1 else "(1 seed)"


def cell(values: BySeed, form: str = ".2f") -> str:
    return f"{interval(np.mean(list(values.values()), 0), form)} {spread(values, 2)}" if values else ""


def difference(ours: BySeed, theirs: BySeed, seedless: bool) -> BySeed:
    if seedless and theirs:
        theirs = dict.fromkeys(ours, next(iter(theirs.values())))
    return {seed: ours[seed] - theirs[seed] for seed in ours if seed in theirs}


def main(argv: Argv = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", metavar="JSON")
    files = parser.parse_args(argv).files
    records = [storage.read_json(file) for file in files]
    for file, record in zip(files, records, strict=True):
        if "about" not in record or record["about"] != records[0]["about"]:
            raise UserError(f"{file} is not a record of the study, data and episodes of {files[0]}.")
    scores, figures = gathered(records, "scores"), gathered(records, "figures")
    pairs = dict.fromkeys((a, b) for r in records for a, b in r["pairs"] if a in scores and b in scores)
    tables = {
        "Accuracy in %": {row: {f"{s}-shot": cell(x) for s, x in c.items()} for row, c in scores.items()},
        "Paired differences": {
            f"{a} vs {b}": {
                f"{shot}-shot": cell(difference(x, scores[b][shot], b.startswith(UNTRAINED)), "+.2f")
                for shot, x in scores[a].items()
            }
            for a, b in pairs
        },
        "Other figures": {
            row: {name: f"{np.mean(list(x.values())):.3f} {spread(x, 3)}" for name, x in cells.items()}
            for row, cells in figures.items()
        },
    }
    about, devices = records[0]["about"], ", ".join(dict.fromkeys(r["devices"] for r in records))
    episodes = "{repeats} × {episodes:,} episodes".format(**about["protocol"])
    print(f"# {about['study']}\n\nData: {', '.join(about['data'])}. {episodes}, on {devices}.")
    print("Mean ± 95% interval over episodes (standard deviation over seeds, and their number).")
    print(*(f"\n{figure_table(title, rows)}" for title, rows in tables.items() if rows), sep="\n")


if __name__ == "__main__":
    launch(main)

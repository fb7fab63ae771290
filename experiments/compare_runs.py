"""Paired differences between finished runs, which share their episodes and crops.

    python -m experiments.compare_runs BASELINE_RUN=multicrop COSOC_RUN=soc

Each RUN=METHOD after the first is compared with the first.
"""

import argparse
from collections.abc import Sequence

import numpy as np

from fsljax.core import storage
from fsljax.evaluation import mean_and_interval
from fsljax.evaluation.results import markdown


def read(spec: str) -> tuple[str, dict[int, tuple[np.ndarray, np.ndarray]]]:
    """The data's fingerprint, and for each shot the episodes and their accuracies."""
    run, _, method = spec.partition("=")
    header, arrays = storage.read_arrays(f"{run}/results-episodes.npz", "episodes")
    rows = {row["shot"]: index for index, row in enumerate(header["rows"]) if row["method"] == method}
    if not rows:
        raise SystemExit(f"{run} has no results for the method {method!r}.")
    data = storage.read_json(f"{run}/results.json")["protocol"]["data_fingerprint"]
    return data, {
        shot: (arrays[f"episodes_{shot}"], arrays[f"accuracies_{row}"]) for shot, row in rows.items()
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar="RUN=METHOD")
    specs = parser.parse_args(argv).runs
    (data, first), lines = read(specs[0]), []
    for spec in specs:
        own_data, own = read(spec)
        lines.append([spec])
        for shot, (episodes, baseline) in first.items():
            if own_data != data or shot not in own or not np.array_equal(own[shot][0], episodes):
                raise SystemExit(f"{spec} was not evaluated on the same {shot}-shot episodes as {specs[0]}.")
            lines[-1].append("{:.2f} ± {:.2f}".format(*mean_and_interval(own[shot][1])))
            lines[-1].append("{:+z.2f} ± {:.2f}".format(*mean_and_interval(own[shot][1] - baseline)))
    print(markdown(["run", *(name for shot in first for name in (f"{shot}-shot", "vs first"))], lines))


if __name__ == "__main__":
    main()

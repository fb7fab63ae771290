"""Paired differences between chosen methods of finished runs, which share their episodes and crops.

    python -m experiments.compare_runs BASELINE_RUN=multicrop COSOC_RUN=soc

Each RUN=METHOD after the first is compared with the first. `fsljax table` pools seeds.
"""

import argparse
from collections.abc import Sequence

from fsljax.core.columns import markdown_table
from fsljax.core.errors import UserError
from fsljax.core.statistics import mean_and_interval
from fsljax.core.text import shot_name
from fsljax.report.table.entries import Scored, read_entries


def read(spec: str) -> tuple[str, dict[int | None, Scored]]:
    """The data's fingerprint, and for each shot the episodes and their accuracies."""
    run, _, method = spec.partition("=")
    try:
        entries = read_entries([f"{run}/results.json"])
    except UserError as error:
        raise SystemExit(str(error)) from None
    if not (shots := {e.row["shot"]: e.scored for e in entries if e.row["method"] == method and e.scored}):
        raise SystemExit(f"{run} has no stored episodes for the method {method!r}.")
    return entries[0].protocol["data_fingerprint"], shots


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar="RUN=METHOD")
    specs = parser.parse_args(argv).runs
    (data, first), lines = read(specs[0]), []
    for spec in specs:
        own_data, own = read(spec)
        lines.append([spec])
        for shot, (episodes, baseline) in first.items():
            if own_data != data or shot not in own or own[shot].episodes != episodes:
                raise SystemExit(
                    f"{spec} was not evaluated on the same {shot_name(shot)} episodes as {specs[0]}."
                )
            lines[-1].append("{:.2f} ± {:.2f}".format(*mean_and_interval(own[shot].accuracies)))
            lines[-1].append("{:+z.2f} ± {:.2f}".format(*mean_and_interval(own[shot].accuracies - baseline)))
    print(markdown_table(["run", *(name for shot in first for name in (shot_name(shot), "vs first"))], lines))


if __name__ == "__main__":
    main()

"""TCPR, Figure 7: the gain from TCPR against k, the number of base neighbours, on several domains.

Taken at the smallest shot. To choose a k, add --config.eval.split=val."""

import numpy as np

from experiments.common.figures import interval, panels, table
from experiments.common.study import Argv, Study, flags, launch
from fsljax.evaluation import mean_and_interval

SHARES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.26, 0.5, 1.0)  # Of the bank. The paper's k is 0.26 of its own.


def main(argv: Argv = None) -> None:
    parser = flags(__doc__, backbone=True)
    parser.add_argument("--targets", nargs="+", default=[], metavar="DATA", help="data sets beside --data")
    study = Study("k_sweep", parser, argv)
    (sets, bank), shot = study.features(*study.args.targets), min(study.protocol.shots)
    ks = np.unique(np.ceil(np.multiply(SHARES, len(bank.labels))).astype(int))
    (figure, (axes,)), columns = panels(1, size=(7, 4.5)), []
    for novel in sets:
        plain, *swept = study.outcomes(novel, ["head", *(f"tcpr:k={k}" for k in ks)], bank, shots=(shot,))
        gains = [outcome.accuracies - plain.accuracies for outcome in swept]
        means, halves = zip(*map(mean_and_interval, gains), strict=True)
        axes.errorbar(ks, means, halves, marker="o", label=novel.name)
        cells = [interval(gain, "+.2f") for gain in gains]
        columns.append([interval(plain.accuracies), *cells, str(ks[np.argmax(means)])])
    axes.set(xscale="log", xlabel="k", ylabel="points gained by TCPR")
    axes.axhline(0, color="grey", linewidth=0.8)
    axes.legend()
    lines = zip(["without TCPR", *(f"k={k}" for k in ks), "best k"], *columns, strict=True)
    title = f"Accuracy in % at {shot}-shot without TCPR, and the points that each k gains"
    study.write([table(title, ["", *(novel.name for novel in sets)], lines)], figure)


if __name__ == "__main__":
    launch(main)

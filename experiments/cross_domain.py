"""TCPR, Table 3: three estimates of the centroid, SimpleShot and z-normalisation, on other domains.

Taken at the smallest shot. Every transform feeds the trained cosine head. `tcpr-transductive` also looks
at the queries, and `@reference` rows follow the authors' code. `k_sweep` shows which `--k` suits a domain."""

from experiments.common.figures import dots, interval, panels, table
from experiments.common.study import Argv, Study, flags, launch

RIVALS = ("tcpr-support", "simpleshot+head", "zn+head")


def main(argv: Argv = None) -> None:
    parser = flags(__doc__, backbone=True, k=True)
    parser.add_argument("--targets", nargs="+", default=[], metavar="DATA", help="data sets beside --data")
    study = Study("cross_domain", parser, argv)
    (sets, bank), shot = study.features(*study.args.targets), min(study.protocol.shots)
    names, columns = [novel.name for novel in sets], []
    methods = [study.tcpr, "tcpr-transductive", "tcpr-adaptive", *RIVALS]
    reference = [f"{name}@reference" for name in (study.tcpr, "tcpr-transductive", "tcpr-support")]
    for novel in sets:
        outcomes = study.outcomes(
            novel, ["head", *methods, "head@reference", *reference], bank, shots=(shot,)
        )
        columns.append({outcome.method.text: outcome.accuracies for outcome in outcomes})
    lines = [[method, *(interval(column[method]) for column in columns)] for method in columns[0]]
    pairs = [*((method, "head") for method in methods), *((study.tcpr, rival) for rival in RIVALS)]
    pairs += [(method, "head@reference") for method in reference]
    study.record(
        {f"{name}: {m}": {shot: x} for name, c in zip(names, columns, strict=True) for m, x in c.items()},
        [(f"{name}: {a}", f"{name}: {b}") for name in names for a, b in pairs],
    )
    gains = {f"{a} vs {b}": [column[a] - column[b] for column in columns] for a, b in pairs}
    differences = [[name, *(interval(gain, "+.2f") for gain in row)] for name, row in gains.items()]
    figure, (axes,) = panels(1, size=(9, 4.5))
    dots(axes, gains, names, "points gained")
    tables = [table(f"Accuracy in % at {shot}-shot", ["", *names], lines)]
    study.write([*tables, table("Paired differences", ["", *names], differences)], figure)


if __name__ == "__main__":
    launch(main)

"""TCPR, Table 4: the trained cosine head before and after TCPR, over ways and shots."""

from experiments.common.figures import compared, panels
from experiments.common.study import Argv, Scores, Study, count, flags, launch
from fsljax.evaluation import mean_and_interval
from fsljax.evaluation.sets import EvalSet


def main(argv: Argv = None) -> None:
    parser = flags(__doc__, backbone=True, k=True)
    parser.add_argument("--ways", nargs="+", type=count, default=[2, 5, 10], help="default: 2 5 10")
    parser.add_argument("--shots", nargs="+", type=count, default=[1, 5, 10], help="default: 1 5 10")
    parser.add_argument("--reference", action="store_true", help="follow the authors' code, not their paper")
    study = Study("ways_shots", parser, argv)
    (novel,), bank = study.features()
    figure, (axes,) = panels(1)
    scores: Scores = {}
    pairs = [(f"{way}-way + TCPR", f"{way}-way") for way in study.args.ways]
    variant = "@reference" * study.args.reference
    for way, (after, before) in zip(study.args.ways, pairs, strict=True):
        methods = {before: "head" + variant, after: study.tcpr + variant}
        scores |= study.score(EvalSet(novel, base=bank), methods, way=way, shots=tuple(study.args.shots))
        gains = [mean_and_interval(scores[after][shot] - scores[before][shot]) for shot in scores[after]]
        axes.errorbar(list(scores[after]), *zip(*gains, strict=True), marker="o", label=before)
    axes.set(xlabel="shot", ylabel="points gained by TCPR")
    axes.legend()
    p = study.protocol
    title = f"Accuracy in %, over {p.repeats} × {p.episodes:,} episodes with {p.queries} queries a class"
    study.record(scores, pairs)
    study.write(compared(scores, pairs, title), figure, episodes=False)


if __name__ == "__main__":
    launch(main)

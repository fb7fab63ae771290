"""COSOC, Table 7: the centre view against the mean of seven crops, for each training recipe.

The recipe `cosoc` gives the paper's row COS, and also gets a row for SOC."""

from experiments.figures import accuracy_plot, compared
from experiments.study import Argv, Scores, Study, flags, launch
from experiments.variants import finetuned


def main(argv: Argv = None) -> None:
    study = Study("multicrop", flags(__doc__, recipes="protonet baseline_pp cosine s2m2 inv_equ cosoc"), argv)
    scores: Scores = {}
    pairs: list[tuple[str, str]] = []
    for recipe in study.args.recipes:
        methods = {recipe: "proto", f"{recipe}, multicrop": "multicrop"}
        methods |= {f"{recipe}, SOC": "soc"} if recipe == "cosoc" else {}
        run = finetuned(study, cos=True) if recipe == "cosoc" else study.run(recipe)
        scores |= study.score(run, methods)
        pairs += zip(list(methods)[1:], methods, strict=False)
    study.write(compared(scores, pairs), accuracy_plot(scores))


if __name__ == "__main__":
    launch(main)

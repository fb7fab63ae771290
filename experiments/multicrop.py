"""COSOC, Tables 3 and 7: the centre view against the mean of seven crops, for each training recipe.

Each recipe has its own classifier. The recipe `cosoc` gives the paper's row COS, and also gets a row for SOC.
DeepEMD's two rows are its two recipes: the grid, and nine sampled crops."""

from experiments.common.figures import accuracy_plot, compared
from experiments.common.study import Argv, Scores, Study, flags, launch
from experiments.common.variants import finetuned, own_method

RECIPES = "protonet baseline cosine meta_baseline rfs feat deepemd_grid deepemd s2m2 inv_equ cosoc"


def main(argv: Argv = None) -> None:
    study = Study("multicrop", flags(__doc__, recipes=RECIPES), argv)
    scores: Scores = {}
    pairs = [("deepemd", "deepemd_grid")]
    for recipe in study.args.recipes:
        methods = {recipe: (own := own_method(study, recipe)).text}
        methods |= {} if own.needs.views else {f"{recipe}, multicrop": f"crops+{own.text}"}
        methods |= {f"{recipe}, SOC": "soc"} if recipe == "cosoc" else {}
        run = finetuned(study, cos=True) if recipe == "cosoc" else study.run(recipe)
        scores |= study.score(run, methods)
        pairs += zip(list(methods)[1:], methods, strict=False)
        pairs += [("cosoc, SOC", list(methods)[-1])] * (recipe != "cosoc")
    study.record(scores, pairs)
    study.write(compared(scores, pairs), accuracy_plot(scores))


if __name__ == "__main__":
    launch(main)

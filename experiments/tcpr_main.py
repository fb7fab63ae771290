"""TCPR, Tables 1 and 2: the trained cosine head with and without TCPR, for each training recipe.

`reference` rows follow the authors' code, which adds a power transform. The last recipe is also evaluated
on nine crops, as in the paper's starred rows."""

from experiments.figures import accuracy_plot, compared
from experiments.study import Argv, Scores, Study, flags, launch


def main(argv: Argv = None) -> None:
    study = Study("tcpr_main", flags(__doc__, recipes="baseline_pp inv_equ s2m2"), argv)
    scores: Scores = {}
    for recipe in study.args.recipes:
        forms = {recipe: "{}", f"{recipe}, reference": "{}@reference"}
        if recipe == study.args.recipes[-1]:
            forms[f"{recipe}, nine crops"] = "crops:9:flip=true+{}"
        parts = {"": "head", " + TCPR": "tcpr"}
        methods = {row + end: form.format(part) for row, form in forms.items() for end, part in parts.items()}
        scores |= study.score(study.run(recipe), methods)
    pairs = list(zip(list(scores)[1::2], list(scores)[::2], strict=True))
    study.write(compared(scores, pairs), accuracy_plot(scores))


if __name__ == "__main__":
    launch(main)

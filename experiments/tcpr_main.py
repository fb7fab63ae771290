"""TCPR, Tables 1 and 2: the trained cosine head with and without TCPR for each recipe, and the rivals.

`reference` rows follow the authors' code, which adds a power transform. The last recipe is also evaluated
on nine crops, as in the paper's starred rows, and by Distribution Calibration and Matching Networks.
`baseline_pp_resnet12` is a guess, since its recipe is unpublished: Baseline++'s, on ResNet-12 at 84 px."""

from pathlib import Path

from experiments.common.figures import accuracy_plot, compared
from experiments.common.study import Argv, Scores, Study, flags, launch
from experiments.common.variants import own_method

RESNET12, RIVALS = "baseline_pp_resnet12", ["protonet", "deepemd_grid", "deepemd"]
_PAPER_BACKBONE = {"name": "resnet12", "image_size": "84", "crop_fraction": str(84 / 92)}


def trained(study: Study, recipe: str) -> Path:
    if recipe != RESNET12:
        return study.run(recipe)
    return study.run("baseline_pp", {f"backbone.{name}": text for name, text in _PAPER_BACKBONE.items()})


def main(argv: Argv = None) -> None:
    parser = flags(__doc__, recipes=f"baseline_pp {RESNET12} inv_equ s2m2")
    about = f"recipes that only their own classifier is tried on (default: {' '.join(RIVALS)})"
    parser.add_argument("--rivals", nargs="*", default=RIVALS, help=about)
    study = Study("tcpr_main", parser, argv)
    full_size = study.preset in ("paper", "tiered")  # The other presets have one backbone for every recipe.
    recipes = [recipe for recipe in study.args.recipes if full_size or recipe != RESNET12]
    scores: Scores = {}
    pairs = []
    for recipe in recipes:
        forms, others = {recipe: "{}", f"{recipe}, reference": "{}@reference"}, {}
        if recipe == recipes[-1]:
            crops = "crops:9:flip=true" + ":size=84" * full_size
            forms[f"{recipe}, nine crops"] = crops + "+{}"
            forms[f"{recipe}, nine crops, reference"] = crops + "+{}@reference"
            others = {f"{recipe}, {name}": name for name in ("calibration", "matching") if study.args.rivals}
        parts = {"": "head", " + TCPR": "tcpr"}
        methods = {row + end: form.format(part) for row, form in forms.items() for end, part in parts.items()}
        scores |= study.score(trained(study, recipe), methods | others)
        pairs += [(f"{row} + TCPR", row) for row in forms] + [(f"{recipe} + TCPR", row) for row in others]
    for recipe in study.args.rivals:
        scores |= study.score(study.run(recipe), {recipe: own_method(study, recipe).text})
    study.record(scores, pairs)
    study.write(compared(scores, pairs), accuracy_plot(scores))


if __name__ == "__main__":
    launch(main)

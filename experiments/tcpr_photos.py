"""TCPR, Table 1, from a pretrained backbone: its gain and the features' skew, before and after training.

`cross_domain` and `ways_shots` give Tables 3 and 4 of the same runs, with --preset finetune.
Run each seed, and join them with `experiments.seeds`."""

import dataclasses

import numpy as np

from experiments.common.figures import accuracy_plot, compared, figure_table
from experiments.common.study import Argv, Scores, Study, count, flags, launch
from experiments.common.variants import UNTRAINED, untrained
from fsljax.features import Features
from fsljax.methods.sphere import unit

PAIRS = ("tcpr", "head"), ("tcpr@reference", "head@reference"), ("tcpr+proto", "proto")


def skew(novel: Features, base: Features) -> dict[str, float]:
    """Of unit features. The last is the share of the variance within classes that lies along their mean."""
    x = unit(np.asarray(novel.rows.features))
    centres = np.stack([x[novel.labels == label].mean(0) for label in np.unique(novel.labels)])
    within, cosines = x - centres[novel.labels], unit(centres) @ unit(centres).T
    return {
        "length of the base mean": float(np.linalg.norm(unit(np.asarray(base.rows.features)).mean(0))),
        "length of the novel mean": float(np.linalg.norm(x.mean(0))),
        "cosine of novel centres": float(cosines[np.triu_indices(len(centres), 1)].mean()),
        "noise along the mean": float(np.square(within @ unit(x.mean(0))).sum() / np.square(within).sum()),
    }


def main(argv: Argv = None) -> None:
    parser = flags(__doc__)
    recipes = [UNTRAINED, "tcpr", "baseline_pp", "inv_equ", "s2m2"]
    parser.add_argument("--recipes", nargs="*", default=recipes, help=f"default: {' '.join(recipes)}")
    about = "other lengths of the recipe tcpr (default: 400)"
    parser.add_argument("--steps", nargs="*", type=count, default=[400], help=about)
    parser.set_defaults(preset="finetune")
    study = Study("tcpr_photos", parser, argv)
    runs = {name: untrained(study) if name == UNTRAINED else study.run(name) for name in study.args.recipes}
    for steps in study.args.steps:
        length = {"steps": steps, "optimizer.warmup_steps": steps // 10, "validation.every": steps}
        runs[f"tcpr, {steps} steps"] = study.run("tcpr", {f"train.{k}": str(v) for k, v in length.items()})

    scores: Scores = {}
    pairs, skews = [], {}
    for row, run in runs.items():
        target = study.target(run, ["tcpr"])
        assert target.base
        novel, base = target.source.as_bank(), target.base.as_bank()
        methods = {f"{row}: {method}": method for pair in PAIRS for method in reversed(pair)}
        scores |= study.score(dataclasses.replace(target, source=novel, base=base), methods)
        pairs += [(f"{row}: {a}", f"{row}: {b}") for a, b in PAIRS]
        pairs += [(f"{row}: head", f"{UNTRAINED}: head")] * (row != UNTRAINED)
        skews[row] = skew(novel, base)
    study.record(scores, pairs, skews)
    study.write([*compared(scores, pairs), figure_table("Skew", skews)], accuracy_plot(scores))


if __name__ == "__main__":
    launch(main)

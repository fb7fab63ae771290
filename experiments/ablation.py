"""COSOC, Table 1 and Figure 5: the cosine classifier (CC) with and without fine-tuning from Exemplar (FT),
COS and SOC, and its curves with and without COS. The foreground rows are left out if there are no boxes."""

from experiments.common.figures import accuracy_plot, compared, final_errors
from experiments.common.study import Argv, Scores, Study, flags, launch
from experiments.common.variants import cos_from_scratch, finetuned


def main(argv: Argv = None) -> None:
    study = Study("ablation", flags(__doc__), argv)
    tuned = {"CC+FT": finetuned(study, cos=False), "CC+FT+COS": finetuned(study, cos=True)}
    scratch = {"CC": study.run("cosine"), "CC+COS": cos_from_scratch(study)}
    runs = scratch | tuned
    on_boxes = {" → foreground": "box"} if study.has_boxes else {}
    methods = {"": "proto", "+multicrop": "multicrop", "+SOC": "soc"} | on_boxes
    scores: Scores = {}
    for name, run in runs.items():
        scores |= study.score(run, {name + suffix: method for suffix, method in methods.items()})
    trainings = ("CC+COS", "CC"), ("CC+FT+COS", "CC+FT"), ("CC+FT+COS", "CC+COS")
    pairs = [(a + suffix, b + suffix) for a, b in trainings for suffix in ("", "+SOC", *on_boxes)]
    pairs += [(f"{name}+SOC", name + suffix) for name in runs for suffix in methods if suffix != "+SOC"]
    key = "CC: the cosine classifier. FT: fine-tuned from Exemplar. → foreground: evaluated on true boxes."
    study.record(scores, pairs)
    study.write([key, *compared(scores, pairs), final_errors(scratch)], accuracy_plot(scores, [scratch]))


if __name__ == "__main__":
    launch(main)

"""COSOC, Table 3: the whole method against the cosine classifier, with and without multi-cropping.

`multicrop` has the table's re-implemented rivals."""

from experiments.common.figures import accuracy_plot, compared
from experiments.common.study import Argv, Study, flags, launch
from experiments.common.variants import after_exemplar, finetuned


def main(argv: Argv = None) -> None:
    study = Study("cosoc_main", flags(__doc__), argv)
    scores = study.score(study.run("cosine"), {"cosine": "proto", "cosine, multicrop": "multicrop"})
    pairs = [("COSOC", baseline) for baseline in scores] + [("COSOC, the authors' SOC", "COSOC")]
    run = finetuned(study, cos=True)
    scores |= study.score(run, {"COSOC": "soc", "COSOC, the authors' SOC": "soc@reference"})
    authors = study.run("cosoc", {"cos.reference": "true"} | after_exemplar(study))
    scores |= study.score(authors, {"COSOC, the authors' COS and SOC": "soc@reference"})
    study.record(scores, pairs := [*pairs, ("COSOC, the authors' COS and SOC", "COSOC")])
    study.write(compared(scores, pairs), accuracy_plot(scores))


if __name__ == "__main__":
    launch(main)

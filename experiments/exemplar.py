"""COSOC, Figure 2b and Table 6: Exemplar against the cosine classifier, on original and foreground images.
The data needs true boxes."""

from experiments.common.figures import accuracy_plot, compared
from experiments.common.study import Argv, Scores, Study, flags, launch
from experiments.common.variants import VIEWS, exemplar


def main(argv: Argv = None) -> None:
    study = Study("exemplar", flags(__doc__), argv)
    scores: Scores = {}
    for name, backbone in {"cosine": study.run("cosine"), "Exemplar": exemplar(study)}.items():
        scores |= study.score(backbone, {f"{name} → {images}": view for images, view in VIEWS.items()})
    pairs = [(f"Exemplar → {images}", f"cosine → {images}") for images in VIEWS]
    pairs += [(f"{name} → foreground", f"{name} → original") for name in ("cosine", "Exemplar")]
    study.write(compared(scores, pairs), accuracy_plot(scores))


if __name__ == "__main__":
    launch(main)

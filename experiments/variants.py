"""The trainings that COSOC's studies compare, as changes to the shipped recipes."""

from pathlib import Path

from experiments.study import Study
from fsljax.core import settings

VIEWS = {"original": "center", "foreground": "box"}  # The paper's two versions of the evaluation set.
TRAINING_SETS = {
    "original": {},
    "foreground": {"train.foreground": "boxes", "train.foreground_share": "1"},
    "fused": {"train.foreground": "boxes"},
}


def trained_on(study: Study, recipe: str, images: str) -> Path:
    # Without random crops, a model of original images would never meet an object that fills the view.
    return study.run(recipe, TRAINING_SETS[images] | {"train.augment.crop": "resized"})


def exemplar(study: Study) -> Path:
    """COSOC's first stage. A finished run serves whatever the settings of the later stages."""
    config = study.config("cosoc", ignore=["train.", "cos."])
    folder = study.folder("cosoc", config)
    return (folder if study.finished(folder, config) else study.run("cosoc")) / "pretrain"


def finetuned(study: Study, cos: bool) -> Path:
    start = exemplar(study)
    if cos and start.parent == study.folder("cosoc", study.config("cosoc")):
        return start.parent
    foreground = "cos" if cos else "none"
    return study.run(
        "cosoc", {"init": str(start), "pretrain.objective": "none", "train.foreground": foreground}
    )


def cos_from_scratch(study: Study) -> Path:
    """The cosine recipe, with its first weights and its batches, but on the crops that COS finds."""
    cos = {f"cos.{name}": str(value) for name, value in settings.to_dict(study.config("cosoc").cos).items()}
    fresh = {"train.from_scratch": "true"}
    return study.run("cosine", cos | fresh | {"init": str(exemplar(study)), "train.foreground": "cos"})

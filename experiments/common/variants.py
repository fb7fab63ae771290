"""The trainings that COSOC's studies compare, as changes to the shipped recipes."""

from pathlib import Path

from experiments.common.study import Study
from fsljax.config_files import load_config
from fsljax.core import settings
from fsljax.core.errors import UserError
from fsljax.features.method import Method, parse_method

VIEWS = {"original": "center", "foreground": "box"}  # The paper's two versions of the evaluation set.
UNTRAINED = "untrained"  # Rows that begin so do not depend on the seed.
TRAINING_SETS = {
    "original": {},
    "foreground": {"train.foreground": "boxes", "train.foreground_share": "1"},
    "fused": {"train.foreground": "boxes"},
}


def trained_on(study: Study, recipe: str, images: str) -> Path:
    # Without random crops, a model of original images would never meet an object that fills the view.
    return study.run(recipe, TRAINING_SETS[images] | {"train.augment.crop": "resized"})


def own_method(study: Study, recipe: str) -> Method:
    """The first that the recipe evaluates, which is its authors'."""
    return parse_method(load_config(f"{recipe}:{study.preset}").eval.methods[0])


def untrained(study: Study) -> Path:
    """The weights that the preset starts from."""
    return study.run("cosine", {"train.objective": "none"})


def _pretrained(study: Study) -> bool:
    """Published weights take Exemplar's place, and the recipes `cosoc` and `cosine` differ by COS alone."""
    return not study.config("cosoc").pretrain.enabled


def exemplar(study: Study) -> Path:
    """COSOC's first stage. A finished run serves whatever the settings of the later stages."""
    config = study.config("cosoc", ignore=["train.", "cos."])
    if not config.pretrain.enabled:
        raise UserError(f"The preset {study.preset} trains no Exemplar. See experiments.cosoc_photos.")
    folder = study.folder("cosoc", config)
    return (folder if study.finished(folder, config) else study.run("cosoc")) / "pretrain"


def after_exemplar(study: Study) -> dict[str, str]:
    """The changes that spare a variant of `cosoc` its first stage."""
    return {} if _pretrained(study) else {"init": str(exemplar(study)), "pretrain.objective": "none"}


def finetuned(study: Study, cos: bool) -> Path:
    if cos and _pretrained(study):
        return study.run("cosoc")
    start = exemplar(study)
    if cos and start.parent == study.folder("cosoc", study.config("cosoc")):
        return start.parent
    foreground = "cos" if cos else "none"
    return study.run("cosoc", after_exemplar(study) | {"train.foreground": foreground})


def cos_from_scratch(study: Study) -> Path:
    """The cosine recipe, with its first weights and its batches, but on the crops that COS finds."""
    if _pretrained(study):
        return study.run("cosoc")
    cos = {f"cos.{name}": str(value) for name, value in settings.to_dict(study.config("cosoc").cos).items()}
    fresh = {"train.from_scratch": "true"}
    return study.run("cosine", cos | fresh | {"init": str(exemplar(study)), "train.foreground": "cos"})

"""Chooses the contents of `format1.tar.xz`, which release 108dbda writes."""

from pathlib import Path

import numpy as np
import probes
import recipes
import synthetic
from probes import command

import fsljax

RELEASE = Path(fsljax.__file__).resolve().parents[1]

CLASSIFIERS = {
    "proto": "--method proto --threshold 0.6",
    "multicrop": "--method crops:3 --threshold auto",
    "simpleshot": "--method simpleshot --base features/base.npz",
    "head": "--method head --threshold 0.6",
    "tcpr": "--method tcpr --base data",
    "tcpr-support": "--method tcpr-support",
    "logistic": "--method logistic:c=10",
    "soc": "--method crops:3+soc --threshold 0.6",
    "guided": "--method guided",
}
METHODS = """proto euclidean head head@reference logistic soc soc@reference tcpr tcpr@reference tcpr-support
    tcpr-transductive tcpr-adaptive tcpr:k=5+proto simpleshot zn+head power+head tcpr+soc auto auto+soc"""
WEIGHTS = {
    "resnet12": {"widths": (4, 4, 4, 4), "pooling": "unit", "dropout": 0.1},
    "resnet18": {"widths": (4, 4, 4, 4)},
    "wrn28_10": {"widths": (4, 4, 4)},
    "dinov2": {"widths": (8,), "pooling": "token", "heads": 2, "patch": 4, "grid": 3},
}
COMMANDS = "run,evaluate,features,predict,report,import,export,data check,data pack"
CALLS = {
    "fsljax": """load_backbone Classifier Classifier.fit Classifier.add Classifier.remove Classifier.predict
        Classifier.stream Classifier.review Classifier.report Classifier.save Classifier.load""",
    "fsljax.methods": """soc_scores prototype_scores euclidean_scores cosine_head_scores logistic_scores
        task_centroid mean_centroid remove_projection simpleshot z_normalize power_transform shared_features
        foreground_scores fusion_probabilities cos.foreground_distances""",
    "fsljax.config_files": "load_config",
    "fsljax.pipeline": "run",
    "fsljax.presets": "base_config shorten",
    "fsljax.weights": "fingerprint load_weights save_weights",
    "fsljax.evaluation": "mean_and_interval",
    "fsljax.data.sources": "open_dataset",
    "fsljax.data.dataset": "Dataset",
}
CONFIGS = {
    "fsljax.config": """Config EvalConfig TrainConfig AugmentConfig OptimizerConfig ValidationConfig
        ObjectiveConfig""",
    "fsljax.models": "BackboneConfig",
    "fsljax.training.objectives": "Cosine Exemplar ProtoNet BaselinePlusPlus S2M2 InvEqu",
}


def interface():
    def names(modules):
        return [f"{module}:{name}" for module, listed in modules.items() for name in listed.split()]

    scripts = sorted(
        path.stem for path in (RELEASE / "experiments").glob("*.py") if "__main__" in path.read_text()
    )
    return {
        "flags": {name: probes.flags(command(f"{name} --help")) for name in COMMANDS.split(",")},
        "studies": {name: probes.study_flags(name) for name in scripts if "benchmark" not in name},
        "parameters": {name: probes.parameters(name) for name in names(CALLS)},
        "defaults": {name: probes.defaults(probes.find(name)()) for name in names(CONFIGS)},
    }


def make():
    """Writes the files into the current folder, and returns the release's numbers for them."""
    synthetic.make_images(rng := np.random.default_rng(0))
    synthetic.make_plain_features(rng)
    return {
        "interface": interface(),
        "run": recipes.make_runs({"pretrain": recipes.stop_in_training, "train": recipes.stop_in_training}),
        "weights": recipes.make_weights(WEIGHTS),
        "evaluations": recipes.make_features(),
        "classifiers": recipes.make_classifiers("finished", CLASSIFIERS),
        "edited": probes.edited(fsljax.Classifier.load("classifiers/proto.npz")),
        "review": fsljax.Classifier.load("classifiers/proto.npz").review().accuracy,
        "methods": {f"{m} {s}": probes.method_row(m, s) for m in METHODS.split() for s in (1, 3)},
    }

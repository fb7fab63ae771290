"""Every name, flag, setting and method string in the docs of release 108dbda still works."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fsljax
from tests.release import probes
from tests.release.probes import command
from tests.release.stored import EXPECTED, assert_same, with_blank_unknown

INTERFACE = EXPECTED["interface"]
# The release recorded every flag of its studies, but no manual has shown these.
UNDOCUMENTED_FLAGS = {
    "choose_default": "--episodes --scores",
    "guided_crops": "--cache --episodes --output --shots --way",
    "kill_and_resume": "--within",
    "scaling": "--classes",
}
METHODS = """center center:size=224 crops crops:9 guided guided:1 guided:3.5 guided:budget=2:size=112
    guided+soc box ft rbd mbd mbd:threshold=0.4 l2 tcpr tcpr-support tcpr-transductive tcpr-adaptive
    simpleshot zn power auto proto euclidean head logistic soc multicrop crops+l2+proto proto+l2+crops
    crops:9+tcpr tcpr+soc auto+soc tcpr:k=5000+proto tcpr-support+proto zn+head power+head soc@reference
    tcpr@reference head@reference tcpr:k=10000@reference soc:search=exact soc:search=iterative
    soc:alpha=1:beta=0.5 tcpr:p=1 logistic:c=10 power:exponent=0.5 head:epochs=5:scale=2:learning_rate=0.1
    crops:count=3:flip=true:min_area=0.2:size=32"""
SETTINGS = {
    "train.objective": "cosine exemplar protonet baseline++ s2m2 inv-equ none",
    "train.foreground": "cos boxes ft rbd mbd none",
    "train.validation.keep": "last best",
    "backbone.name": "conv4 resnet12 resnet18 resnet50 wrn28_10 dinov2",
    "backbone.pooling": "mean unit flatten token",
    "precision": "float32 bfloat16 auto",
    "init": "timm/resnet18.a1_in1k",
    "train.objective.fixed": "true",
    "pretrain.objective.mask_same_class": "false",
    "train.from_scratch": "true",
    "train.epochs": "3",
    "train.optimizer.learning_rate": "0.01",
    "cos.reference": "true",
    "runtime.compilation_cache": "compiled",
}


def test_commands_keep_their_flags():
    for name, flags in INTERFACE["flags"].items():
        assert set(flags) <= set(probes.flags(command(f"{name} --help"))), name


def test_studies_keep_their_documented_flags():
    for name, flags in INTERFACE["studies"].items():
        documented = set(flags) - set(UNDOCUMENTED_FLAGS.get(name, "").split())
        assert documented <= set(probes.study_flags(name)), name


def test_method_strings_are_understood():
    """Methods are read before the data is, so each of these gets as far as the missing file."""
    for method in METHODS.split():
        assert "absent.npz" in command(f"evaluate absent.npz --method {method}", status=1), method
    for method in "nonsense", "soc:nonsense=1":
        assert "absent.npz" not in command(f"evaluate absent.npz --method {method}", status=1)


def test_functions_keep_their_parameters():
    for name, then in INTERFACE["parameters"].items():
        now = probes.parameters(name)
        assert now["positional"][: len(then["positional"])] == then["positional"], name
        assert set(then["keywords"]) <= {*now["keywords"], *now["positional"]}, name
        assert set(now["required"]) <= set(then["required"]), name


@pytest.mark.parametrize("name", INTERFACE["defaults"])
def test_config_fields_keep_their_defaults_and_are_mutable(name):
    config = probes.find(name)()
    assert_same(probes.defaults(config), INTERFACE["defaults"][name])
    for field in INTERFACE["defaults"][name]:
        setattr(config, field, None)  # A frozen dataclass would raise.


@pytest.mark.parametrize("name", ["cosoc", "cosine", "protonet", "baseline_pp", "s2m2", "inv_equ", "tcpr"])
def test_every_config_has_every_preset(name):
    for preset in "demo", "small", "paper", "tiered", "cifar":
        assert f"--config.preset={preset!r}" in command(f"run --config {name}:{preset} --print-config")
    assert "--config.preset='demo'" in command(f"run --config configs/{name}.py --print-config")
    assert "--config.preset='paper'" in command(f"run --config {name} --data data --print-config")


def test_settings_can_be_overridden():
    for name, values in SETTINGS.items():
        for value in values.split():
            lines = command(f"run --config cosoc --config.{name}={value} --print-config").lower().splitlines()
            assert any(line.startswith(f"--config.{name}") and value in line for line in lines), (name, value)


def test_a_config_file_written_for_the_release():
    Path("mine.py").write_text(
        "from fsljax.config import TrainConfig\n"
        "from fsljax.presets import LAPTOP, base_config, shorten\n"
        "from fsljax.training.objectives import Cosine\n"
        "def get_config(preset):\n"
        "    config = base_config('mine', preset)\n"
        "    config.train = TrainConfig(Cosine(12.0))\n"
        "    if preset in LAPTOP:\n"
        "        shorten(config.train, 70, 16, 0.05)\n"
        "    return config\n"
    )
    lines = command("run --config mine.py:small --print-config").splitlines()
    assert {"--config.train.steps=70", "--config.train.objective.scale=12.0"} <= set(lines)


def test_a_reader_backbone_and_objective_added_as_documented_make_a_run(tmp_path):
    from flax import nnx

    from fsljax.config import ObjectiveConfig
    from fsljax.data.sources import READERS, open_dataset
    from fsljax.models import BACKBONES, Backbone
    from fsljax.training.objective import Objective

    class Pixelwise(Backbone):
        def __init__(self, config, *, rngs):
            super().__init__(config)
            self.channels, self.layer = 5, nnx.Linear(3, 5, rngs=rngs)

        def stages(self):
            return [lambda x, train: self.layer(x)]

    class Shrinking(Objective):
        def __call__(self, batch, train):
            return {"loss": (self.backbone(self.views(batch, train)[:, 0], train) ** 2).mean()}

    @fsljax.register("shrink")
    class Shrink(ObjectiveConfig):
        def build(self, setup):
            return Shrinking(setup)

    own_format = tmp_path / "own-format"
    own_format.mkdir()
    settings = "backbone.name=pixelwise backbone.image_size=4 train.objective=shrink train.steps=2"
    settings += " train.batch_size=8 train.validation.every=0 train.optimizer.learning_rate=0.01"
    settings += " eval.methods=proto eval.way=3 eval.shots=2 eval.queries=3 eval.episodes=12"
    flags = " ".join(f"--config.{setting}" for setting in settings.split())
    dataset = open_dataset("data")
    BACKBONES["pixelwise"] = Pixelwise
    READERS.append(lambda root: dataset if root.name == own_format.name else None)
    try:
        command(f"run --config cosine:small --data {own_format} --workdir {tmp_path}/run {flags}")
        assert fsljax.load_backbone(tmp_path / "run")(np.zeros((2, 4, 4, 3), np.float32)).shape == (2, 5)
    finally:
        del READERS[-1], BACKBONES["pixelwise"], ObjectiveConfig.kinds["shrink"]
    assert [step for step, _ in probes.curves(tmp_path / "run")["train loss"]] == [2]


def test_the_python_example_of_evaluation():
    from fsljax.config import EvalConfig
    from fsljax.data.sources import open_dataset
    from fsljax.evaluation import compare, mean_and_interval
    from fsljax.features.extract import Extractor

    test = Extractor(fsljax.load_backbone("finished"), open_dataset("data").splits["test"])
    proto, soc = compare(test, EvalConfig(("proto", "soc"), way=3, shots=(2,), queries=3, episodes=12))
    paired = EXPECTED["run"]["rows"][1]["paired"]
    assert_same(mean_and_interval(soc.accuracies - proto.accuracies), [paired["difference"], paired["ci95"]])


def test_the_python_example_of_training():
    from fsljax.config_files import load_config
    from fsljax.pipeline import run

    settings = {
        "data.path": "data",
        "init": "finished",
        "backbone.image_size": "16",
        "train.objective": "none",
    }
    settings |= {"eval.methods": "proto", "eval.way": "3", "eval.shots": "2"}
    results = run(load_config("cosine:small", settings | {"eval.queries": "3", "eval.episodes": "12"}), "new")
    assert_same(results["results"][0]["accuracy"], EXPECTED["run"]["rows"][0]["accuracy"])


def test_the_python_example_of_weights():
    from fsljax.weights import fingerprint, load_weights, save_weights

    backbone = load_weights("weights/exported.safetensors", image_size=24)
    pixels = np.zeros((2, 24, 24, 3), np.float32)
    assert backbone(pixels).shape == (2, 16)
    assert backbone.feature_map(pixels).shape == (2, 6, 6, 16)
    save_weights(backbone, "resized.safetensors")
    assert fingerprint(load_weights("resized.safetensors")) == EXPECTED["weights"]["finished"]["fingerprint"]


def test_a_classifier_takes_images_in_memory():
    files = sorted(Path("support").glob("*/*.png"))
    classifier = fsljax.Classifier(fsljax.load_backbone("finished"), "proto", image_size=16, threshold=0.6)
    classifier.fit([np.asarray(Image.open(file)) for file in files], [file.parent.name for file in files])
    rows = with_blank_unknown(EXPECTED["classifiers"]["proto"]["predictions"])
    theirs = [row for row in rows if row["status"] != "unreadable"]
    ours = classifier.stream(Image.open(row["path"]) for row in theirs)
    assert [answer.label for answer in ours] == [row["label"] for row in theirs]

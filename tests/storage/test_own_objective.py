"""A run outlives the code of its objective."""

import shutil

import fsljax
from fsljax import cli, weights
from fsljax.config import ObjectiveConfig
from fsljax.core import storage

CONFIG = """
import fsljax
from fsljax.config import Config, EvalConfig
from fsljax.training.objectives.cosine import Cosine


@fsljax.register("homemade")
class Homemade(Cosine):
    margins: tuple[float, ...] = (0.25, 0.5)


def get_config():
    config = Config(name="own", precision="float32")
    config.backbone.name, config.backbone.widths, config.backbone.image_size = "conv4", (4,), 8
    config.train.objective, config.train.steps, config.train.batch_size = Homemade(), 2, 8
    config.train.validation.every = 0
    config.eval = EvalConfig(("proto",), way=3, shots=(2,), queries=3, episodes=10)
    return config
"""


def test_it_is_evaluated_reported_and_exported_and_only_training_needs_the_code(tiny_data, tmp_path, capsys):
    def command(*words):
        return cli.main([str(word) for word in words])

    config, run, exported = (
        tmp_path / "homemade_config.py",
        tmp_path / "run",
        tmp_path / "weights.safetensors",
    )
    config.write_text(CONFIG)
    try:
        assert command("run", "--config", config, "--data", tiny_data, "--workdir", run) == 0
    finally:
        ObjectiveConfig.kinds.pop("homemade", None)
    trained = storage.read_json(run / "results.json")["results"]
    (run / "results.json").unlink()

    assert command("run", "--workdir", run, "--mode", "eval") == 0
    assert storage.read_json(run / "results.json")["results"] == trained
    assert command("report", run) == 0 and "homemade" in (run / "report.html").read_text()
    assert command("export", run, exported) == 0
    assert len({weights.fingerprint(fsljax.load_backbone(source)) for source in (run, exported)}) == 1

    shutil.rmtree(run / "train")
    capsys.readouterr()
    assert command("run", "--workdir", run) == 1
    message = capsys.readouterr().err
    assert "'homemade'" in message and "--plugin" in message
    assert "homemade" not in ObjectiveConfig.kinds

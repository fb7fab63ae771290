"""What all the studies share."""

import pytest

from experiments.common import study
from fsljax.core.errors import UserError


@pytest.mark.parametrize("preset", ["paper", "tiered", "cifar"])
def test_a_benchmarks_preset_trains_on_scenes_only_if_asked(tmp_path, monkeypatch, preset):
    trained = []
    monkeypatch.setattr(study, "run", lambda config, folder: trained.append(config.data.path))

    def train(*flags):
        study.Study("any", study.flags(None), ["--preset", preset, "--runs", str(tmp_path), *flags]).run(
            "cosine"
        )

    with pytest.raises(UserError, match="add --data DIR"):
        train()
    train("--data", "scenes")
    assert trained == ["scenes"]

import os

import numpy as np
import pytest

from experiments import rivals
from fsljax.config import EvalConfig
from fsljax.features import Features, save_features

RNG, LABELS = np.random.default_rng(0), np.arange(400) // 80
VECTORS = (RNG.normal(size=(5, 1, 8))[LABELS] + RNG.normal(size=(400, 2, 8))).astype(np.float32)
CENTRES = Features.of(VECTORS[:, :1], LABELS, list("abcde"))


def test_each_method_finds_its_views_or_is_named_as_left_out(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_features(CENTRES, "test.npz")
    save_features(Features.of(VECTORS, LABELS, CENTRES.classes), "crops.npz")
    flags = "--methods proto multicrop calibration --shots 1 --episodes 12 --easyfsl-episodes 0"
    rivals.main(f"test.npz --views crops.npz {flags}".split())
    out = capsys.readouterr().out
    cells = next(line for line in out.splitlines() if line.startswith("| multicrop")).split("|")
    assert "(+" in cells[3] and "(+" in cells[4]  # A second view halves the noise.
    assert "calibration is left out" in out


@pytest.mark.skipif(
    not os.environ.get("FSLJAX_TEST_EASYFSL"), reason="set FSLJAX_TEST_EASYFSL=1 if it is installed"
)
def test_easyfsls_prototypes_meet_the_same_episodes():
    protocol = EvalConfig(shots=(1,), episodes=12)
    theirs = rivals.run_easyfsl(rivals.EASYFSL["proto"], CENTRES, *rivals.drawn(CENTRES, protocol))
    np.testing.assert_allclose(theirs.accuracies, rivals.run("proto", [CENTRES], None, protocol).accuracies)

import json

import numpy as np
import pytest

from experiments import halves, seeds
from experiments.tcpr_photos import skew
from fsljax import weights
from fsljax.config import DataConfig
from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.data.benchmark import Benchmark
from fsljax.features import Features
from fsljax.foreground.boxes import ForegroundBoxes
from fsljax.models import BackboneConfig, build_backbone


def test_cosoc_from_pretrained_weights_on_a_halved_folder(study, make_folders, tmp_path, capsys):
    make_folders(tmp_path / "all", dict.fromkeys("fedcba", 4))
    names = sorted(file.relative_to(tmp_path / "all") for file in (tmp_path / "all").glob("*/*"))
    (tmp_path / "all" / "boxes.csv").write_text(
        "path,x0,y0,x1,y1\n" + "".join(f"{n},1,1,6,6\n" for n in names)
    )
    halves.main([str(tmp_path / "all"), data := str(tmp_path / "halves")])
    opened = Benchmark(DataConfig(data))
    assert [list(opened[split].classes) for split in ("train", "test")] == [list("abc"), list("def")]
    assert np.isfinite(opened.with_boxes("test").boxes).all()

    start, scorer = (build_backbone(BackboneConfig("conv4", (4, 8), image_size=8), seed) for seed in (0, 1))
    weights.save_weights(start, init := tmp_path / "start.safetensors")
    weights.save_weights(scorer, other := tmp_path / "scorer.safetensors")
    flags = ["--data", data, "--preset", "finetune", "--runs", str(tmp_path), f"--config.init={init}"]
    flags += [f"--config.cos.backbone={other}", "--config.train.optimizer.frozen_stages=1"]
    scores, gains, _ = study("cosoc_photos", *flags, "--rows", "CC+COS", "--within", "true")
    a, b = "CC+COS, crops in the true box", "CC+COS, multicrop"
    assert gains[f"{a} vs {b}"][0] == pytest.approx(scores[a][0] - scores[b][0], abs=0.02)
    (file,) = tmp_path.glob("cosoc-finetune-*/cos/boxes.npz")
    assert ForegroundBoxes.load(file).made_from["weights"] == weights.fingerprint(scorer)

    capsys.readouterr()
    seeds.main([str(tmp_path / "cosoc_photos.json")])
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith(f"| {b} "))
    assert float(line.split("|")[2].split()[0]) == pytest.approx(scores[b][0], abs=0.011)


def test_seeds_pairs_rows_across_commands(tmp_path, capsys):
    about = {"study": "s", "data": ["d"], "protocol": {"repeats": 1, "episodes": 2}}
    found = [(0, "untrained", [10, 20]), (0, "a", [20, 30]), (1, "a", [24, 34]), (1, "b", [25, 37])]
    files = [str(tmp_path / f"{n}.json") for n in range(len(found))]
    for file, (seed, row, values) in zip(files, found, strict=True):
        own = {
            "seed": seed,
            "scores": {row: {1: values}},
            "pairs": [("a", "untrained"), ("b", "a"), ("c", "a")],
        }
        storage.write_json(file, {"about": about, "devices": "cpu", "figures": {}, **own})
    seeds.main(files)
    lines = [line.split("|") for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    cells = {row.strip(): cell.strip() for _, row, cell, _ in lines}
    assert cells["a"].startswith("27.00 ") and cells["a"].endswith("(2.83, 2)")
    assert cells["a vs untrained"] == "+12.00 ± 0.00 (2.83, 2)"
    assert cells["b vs a"].startswith("+2.00 ") and cells["b vs a"].endswith("(1 seed)")

    storage.write_json(files[1], {"about": json.loads(json.dumps(about).replace('"d"', '"other"'))})
    with pytest.raises(UserError, match="not a record"):
        seeds.main(files)


def test_skew_of_features_whose_geometry_is_known():
    # Each class lies at 45° from a shared axis, and varies only across it.
    vectors = np.float32([[5, 3, 0, 4], [5, 3, 0, -4], [5, -3, 4, 0], [5, -3, -4, 0]])[:, None]
    features = Features.of(vectors, np.array([0, 0, 1, 1]), ["a", "b"])
    assert list(skew(features, features).values()) == pytest.approx(
        [0.5**0.5, 0.5**0.5, 16 / 34, 0], abs=1e-6
    )


def test_tcpr_photos(study):
    scores, gains, skews = study("tcpr_photos", "--recipes", "cosine", "--steps")
    gain = scores["cosine: tcpr"][0] - scores["cosine: head"][0]
    assert gains["cosine: tcpr vs cosine: head"][0] == pytest.approx(gain, abs=0.02)
    assert 0 < skews["cosine"][1] <= 1

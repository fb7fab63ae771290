import argparse
import re
import sys

import pytest

from experiments import domains
from fsljax.models import BackboneConfig, build_backbone
from fsljax.weights import save_weights


@pytest.mark.parametrize(("flags", "cell"), [("--precision bfloat16", " to "), ("--trust", ", ")])
def test_the_table_has_each_domain_and_their_mean(flags, cell, tiny_data, tmp_path, monkeypatch, capsys):
    backbone = build_backbone(BackboneConfig("vit", (8, 8), "token", image_size=16, patch=8, grid=2))
    save_weights(backbone, file := tmp_path / "vit.safetensors")
    words = f"--methods adapt --classes 3 --shots 2 --queries 2 --episodes 2 {flags}".split()
    places = [
        str(tiny_data / "test"),
        str(tiny_data / "train"),
        "--backbones",
        str(file),
        "--cache",
        str(tmp_path),
    ]
    monkeypatch.setattr(sys, "argv", ["domains", *places, *words])
    monkeypatch.setattr(domains, "keep_freed_memory", lambda: None)
    domains.main()
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [row[1] for row in rows] == ["test", "train", "Mean"] and cell in rows[0][3]
    first, second, mean = (float(re.match(r"[\d.]+", row[3])[0]) for row in rows)
    assert first != second and mean == pytest.approx((first + second) / 2, rel=0.01, abs=0.001)


def test_other_photos_under_the_same_name_and_count_are_not_taken_from_the_cache(tiny_data, tmp_path):
    backbone = build_backbone(BackboneConfig("vit", (8, 8), "token", image_size=16, patch=8, grid=2))
    for classes, images in (2, 3), (3, 2):
        args = argparse.Namespace(classes=classes, images=images, precision="float32", cache=tmp_path)
        assert len(domains.embedded(tiny_data / "test", backbone, "adapt", args).classes) == classes


def test_each_method_gets_its_own_views_or_is_refused(tiny_data, tmp_path):
    backbone = build_backbone(BackboneConfig("vit", (8, 8), "token", image_size=16, patch=8, grid=2))
    args = argparse.Namespace(classes=2, images=2, precision="float32", cache=tmp_path)
    for method, views in ("proto", "whole"), ("zooms+adapt", "zooms"), ("tune", "zooms"):
        assert domains.embedded(tiny_data / "test", backbone, method, args).origin["views"]["name"] == views
    for method in "soc", "zooms:size=8+adapt":
        with pytest.raises(SystemExit, match="Cannot measure"):
            domains.embedded(tiny_data / "test", backbone, method, args)

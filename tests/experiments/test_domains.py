import argparse
import re
import sys

import numpy as np
import pytest
from PIL import Image

from experiments import domains, edges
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
    rows = [[x.strip() for x in line.split(" | ")] for line in capsys.readouterr().out.splitlines()[-3:]]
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
    for method, views in ("proto", "whole"), ("zooms+adapt", "zooms"), ("adapt", "focus"):
        assert domains.embedded(tiny_data / "test", backbone, method, args).origin["views"]["name"] == views
    for method in "soc", "zooms:size=8+adapt":
        with pytest.raises(SystemExit, match="Cannot measure"):
            domains.embedded(tiny_data / "test", backbone, method, args)


def test_edge_pictures_keep_their_support_and_queries_apart(tmp_path):
    for name, colour in ("blue", (0, 0, 255)), ("red", (255, 0, 0)):
        (tmp_path / "objects" / name).mkdir(parents=True)
        for n in range(edges.SUPPORT + 2):
            Image.new("RGB", (200, 150 + n), colour).save(tmp_path / "objects" / name / f"{n}.png")
    Image.new("RGB", (8, 8), "gray").save(tmp_path / "ground.png")
    edges.write(tmp_path / "objects", [tmp_path / "ground.png"], tmp_path / "edges")
    for side, central in ("support", True), ("queries", False):
        with Image.open(next((tmp_path / "edges/side-3x2" / side / "red").iterdir())) as picture:
            assert (picture.getpixel((360, 240))[0] > 200) == central

    backbone = build_backbone(BackboneConfig("vit", (8, 8), "token", image_size=16, patch=8, grid=2))
    args = argparse.Namespace(classes=None, images=None, precision="float32", cache=tmp_path)
    features = domains.embedded(tmp_path / "edges/side-3x2", backbone, "proto", args)
    episodes = domains.draw_episodes(features, 3, argparse.Namespace(episodes=20, queries=15))
    assert set(episodes.support.ravel()) == set(range(2 * edges.SUPPORT))
    assert set(episodes.query.ravel()) == set(range(2 * edges.SUPPORT, 2 * edges.SUPPORT + 4))
    np.testing.assert_array_equal(features.labels[episodes.support], episodes.support_labels)
    np.testing.assert_array_equal(features.labels[episodes.query], episodes.query_labels)

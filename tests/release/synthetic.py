"""Draws the synthetic images and features from which the archives are made."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw


def draw(folder, count, rng, colour):
    """Draws one class as ellipses of roughly one colour on random backgrounds. Returns each image's box."""
    folder.mkdir(parents=True)
    boxes = {}
    for index in range(count):
        size = rng.integers(24, 36, 2)
        ground = rng.integers(70, 180, (2, 2, 3), np.uint8)
        image = Image.fromarray(ground).resize(tuple(size), Image.Resampling.NEAREST)
        corner = (size * rng.uniform(0, 0.35, 2)).astype(int)
        box = [*corner.tolist(), *(corner + size * 0.6).astype(int).tolist()]
        ImageDraw.Draw(image).ellipse(box, tuple(rng.normal(colour, 25).clip(0, 255).astype(int).tolist()))
        image.save(folder / f"{index}.png")
        boxes[folder / f"{index}.png"] = box
    return boxes


def make_images(rng):
    """Writes a data set with true boxes, and the support and query images of a classifier."""
    lines = ["path,x0,y0,x1,y1"]
    for split, counts in {"train": (6, 7, 8, 9), "val": (6, 6, 6), "test": (6, 7, 8)}.items():
        for label, count in enumerate(counts):
            boxes = draw(Path("data", split, f"{split}{label}"), count, rng, rng.uniform(20, 235, 3))
            lines += [",".join(map(str, [path.relative_to("data"), *box])) for path, box in boxes.items()]
    Path("data/boxes.csv").write_text("\n".join(lines) + "\n")
    for name, count in {"ant": 1, "bee": 4, "crab": 7, "émeu": 10}.items():
        draw(Path("support", name), count, rng, colour := rng.uniform(20, 235, 3))
        draw(Path("queries", name), 2, rng, colour)
    draw(Path("queries/other"), 2, rng, (255, 0, 255))
    Image.new("RGB", (30, 30)).save("queries/other/black.png")
    Path("queries/broken.png").write_bytes(b"no image")


def make_long_images():
    """Adds a wide support image and a tall query, which the views `whole` and `zooms` cut into tiles."""
    for folder, size in {"support/bee": (70, 24), "queries/crab": (24, 90)}.items():
        with Image.open(f"{folder}/0.png") as image:
            image.resize(size, Image.Resampling.NEAREST).save(f"{folder}/long.png")


def make_plain_features(rng):
    """Writes features that are skewed, overlapping and of uneven length, so that no two methods agree."""
    Path("plain").mkdir()
    shared = rng.normal(0, 0.6, 12)
    for name, classes, views in ("test", 6, 3), ("val", 6, 3), ("base", 8, 1):
        x = shared + rng.normal(0, 0.4, (classes, 1, 1, 12)) + rng.normal(0, 0.45, (classes, 12, 1, 12))
        x = np.exp(
            x + rng.normal(0, 0.5, (classes, 12, views, 12)) + rng.normal(0, 0.3, (classes, 12, views, 1))
        )
        vectors = x.reshape(-1, views, 12).astype(np.float32)
        np.savez(f"plain/{name}.npz", vectors=vectors, labels=np.arange(classes).repeat(12))

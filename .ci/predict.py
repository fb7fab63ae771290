"""Runs `fsljax predict` with its defaults, in the working directory, on photos that scikit-image ships."""

import csv
import subprocess
from pathlib import Path

from PIL import Image
from skimage import data

CLASSES = ("astronaut", "chelsea", "coffee")

Path("queries").mkdir()
for name in CLASSES:
    photo = Image.fromarray(getattr(data, name)())
    Path("classes", name).mkdir(parents=True)
    for n in range(3):
        photo.crop((30 * n, 20 * n, photo.width - 60, photo.height - 40)).save(f"classes/{name}/{n}.jpg")
    photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(f"queries/{name}.jpg")

subprocess.run(
    ["fsljax", "predict", "queries", "--support", "classes", "--output", "answers.csv"], check=True
)
with open("answers.csv", encoding="utf-8-sig", newline="") as file:
    answers = {Path(row["path"]).stem: row["label"] for row in csv.DictReader(file)}
assert answers == {name: name for name in CLASSES}, answers

"""Writes synthetic pictures with a small object at an edge, as domains for `experiments.domains`.

    python -m experiments.edges caltech99 domains/textures edges

Photos of eight classes are shrunk and pasted on photos of a ground. The object is central in the support,
except in `anywhere-4x3`, and it touches one end of the longer side in the queries.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

SUPPORT, _QUERIES, _CLASSES = 6, 10, 8
_OBJECT = 160  # The longer side of a pasted photo, in pixels.


class Kind(NamedTuple):
    size: tuple[int, int]
    corner: bool = False  # Whether a query's object lies in a corner.
    central_support: bool = True
    one_ground: bool = True


KINDS = {
    "side-3x2": Kind((720, 480)),
    "corner-9x16": Kind((450, 800), corner=True),
    "anywhere-4x3": Kind((640, 480), central_support=False),
    "side-5x1": Kind((1000, 200)),
    "new-grounds-4x3": Kind((640, 480), one_ground=False),
}


def write(objects: Path, grounds: Sequence[Path], target: Path) -> None:
    """Writes a folder for each kind of picture. Each kind draws its own classes and ground."""
    rng, folders = np.random.default_rng(100), sorted(objects.iterdir())
    for name, kind in KINDS.items():
        shared = rng.integers(len(grounds))
        for label in rng.permutation(len(folders))[:_CLASSES]:
            for n, file in enumerate(sorted(folders[label].iterdir())[: SUPPORT + _QUERIES]):
                ground = grounds[shared if kind.one_ground else rng.integers(len(grounds))]
                picture = _pasted(file, ground, kind, central=kind.central_support and n < SUPPORT, rng=rng)
                folder = target / name / ("support" if n < SUPPORT else "queries") / folders[label].name
                folder.mkdir(parents=True, exist_ok=True)
                picture.save(folder / f"{n:02}.jpg")


def _pasted(file: Path, ground: Path, kind: Kind, central: bool, rng: np.random.Generator) -> Image.Image:
    picture, thing = Image.open(ground).convert("RGB").resize(kind.size), Image.open(file).convert("RGB")
    thing.thumbnail((_OBJECT, _OBJECT))
    room = np.subtract(kind.size, thing.size)
    at_an_end = kind.corner | (np.array(kind.size) == max(kind.size))  # For x and y.
    place = 0.5 if central else np.where(at_an_end, rng.integers(2, size=2), rng.random(2))
    picture.paste(thing, tuple((place * room).astype(int).tolist()))
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("objects", type=Path, help="class folders of photos to paste")
    parser.add_argument("grounds", type=Path, help="class folders of photos to paste them on")
    parser.add_argument("target", type=Path)
    args = parser.parse_args()
    write(args.objects, sorted(args.grounds.glob("*/*")), args.target)


if __name__ == "__main__":
    main()

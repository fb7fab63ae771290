"""Generates `scenes`, a seeded synthetic data set in which the background is a shortcut.

A class is an outline, a pattern and two colours. Each image shows one such object, at a random angle and
size, among small pieces of clutter on a textured background. Every base class has three backgrounds of its
own, so the background alone tells base classes apart. Novel classes appear on random backgrounds, so for them
the background carries no information.
"""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, UInt8

from fsljax.core.errors import UserError
from fsljax.data.dataset import Dataset, ImageSet

SIZE = 64
SHAPES = {"train": (32, 75), "val": (12, 40), "test": (20, 40)}  # Classes, and images per class.
GROUNDS_PER_CLASS = 3
CLUTTER = 4  # The number of small distracting objects in each image.

_Y, _X = (np.mgrid[:SIZE, :SIZE].astype(np.float32) + 0.5) / SIZE
_PALETTE = np.array(
    [[9, 2, 2], [9, 8, 1], [2, 7, 2], [2, 3, 9], [9, 9, 9], [1, 1, 1], [8, 3, 8], [2, 8, 9]], np.float32
) / np.float32(10)
_PATTERNS = (
    lambda u, v: np.sin(u),  # Stripes.
    lambda u, v: np.sin(u * 0.8) * np.sin(v * 0.8) * 2,  # Checks.
    lambda u, v: np.cos(u) + np.cos(v) - 0.6,  # Dots.
    lambda u, v: np.sin(np.hypot(u, v)),  # Rings.
)


@dataclasses.dataclass(frozen=True)
class _Object:
    """The appearance of an object. `draw` samples one at random, and `paint` renders it."""

    lobes: int
    depth: float  # How deep the notches between the lobes are.
    stretch: float
    pattern: int
    frequency: float
    colours: Float[np.ndarray, "2 3"]

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "_Object":
        lobes = int(rng.integers(2, 7))
        depth = rng.uniform(0.05, 0.22)
        stretch = rng.uniform(1, 1.35)
        colours = _PALETTE[rng.choice(len(_PALETTE), 2, replace=False)]
        pattern = int(rng.integers(len(_PATTERNS)))
        frequency = rng.uniform(6, 10)
        return cls(lobes, depth, stretch, pattern, frequency, colours)

    def paint(
        self, canvas: Float[np.ndarray, "size size 3"], radius: float, rng: np.random.Generator
    ) -> Bool[np.ndarray, "size size"]:
        """Paints the object somewhere in full view, and returns its silhouette."""
        x, y = rng.uniform(radius, 1 - radius, 2).tolist()
        angle = rng.uniform(0, 2 * np.pi)
        window = tuple(slice(int((c - radius) * SIZE), int((c + radius) * SIZE) + 1) for c in (y, x))
        point = (_X[window] - x + 1j * (_Y[window] - y)) * complex(np.exp(1j * angle) / radius)
        u, v = point.real, point.imag * self.stretch
        edge = 1 - self.depth * (1 - np.cos(self.lobes * np.arctan2(v, u)))
        cover = np.clip((edge - np.hypot(u, v)) * radius * SIZE, 0, 1)[..., None]
        share = np.clip(0.5 + 1.5 * _PATTERNS[self.pattern](u * self.frequency, v * self.frequency), 0, 1)
        first, second = self.colours + rng.normal(0, 0.08, (2, 3)).astype(np.float32)
        canvas[window] += cover * (first + share[..., None] * (second - first) - canvas[window])
        silhouette = np.zeros((SIZE, SIZE), bool)
        silhouette[window] = cover[..., 0] > 0.5
        return silhouette


@dataclasses.dataclass(frozen=True)
class _Background:
    """A base colour overlaid with three tinted sine waves."""

    colour: Float[np.ndarray, "3"]
    tints: Float[np.ndarray, "wave 3"]
    waves: Float[np.ndarray, "wave 2"]

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "_Background":
        return cls(rng.uniform(0.3, 0.7, 3), rng.normal(0, 0.05, (3, 3)), rng.normal(0, 22, (3, 2)))

    def paint(self, rng: np.random.Generator) -> Float[np.ndarray, "size size 3"]:
        across, down = self.waves.T.astype(np.float32)
        phases = _X[..., None] * across + _Y[..., None] * down + 2 * np.pi * rng.random(3, np.float32)
        return (self.colour + rng.normal(0, 0.02, 3) + np.sin(phases) @ self.tints).astype(np.float32)


def draw_split(
    split: str, seed: int = 0
) -> tuple[UInt8[np.ndarray, "image size size 3"], Bool[np.ndarray, "image size size"]]:
    """Returns the images of a split, class by class, and the silhouettes of their objects."""
    classes, count = SHAPES[split]
    rng = np.random.default_rng([seed, list(SHAPES).index(split)])
    images, silhouettes = [], []
    for _ in range(classes):
        kind = _Object.draw(rng)
        backgrounds = [_Background.draw(rng) for _ in range(GROUNDS_PER_CLASS)]
        for index in range(count):
            background = backgrounds[index % len(backgrounds)] if split == "train" else _Background.draw(rng)
            canvas = background.paint(rng)
            for _ in range(CLUTTER):
                _Object.draw(rng).paint(canvas, rng.uniform(0.04, 0.1), rng)
            silhouettes.append(kind.paint(canvas, rng.uniform(0.18, 0.36), rng))
            images.append((canvas.clip(0, 1) * 255).round().astype(np.uint8))
    return np.stack(images), np.stack(silhouettes)


def read(data: str) -> Dataset:
    """Generates the data set that `data` names: `scenes` for seed 0, or `scenes:SEED`."""
    seed = data.partition(":")[2] or "0"
    if not seed.isdecimal():
        raise UserError(f"Cannot read {data!r}: write scenes, or scenes:SEED with a whole number.")
    splits = {name: _split(name, int(seed)) for name in SHAPES}
    return Dataset(data, "synthetic scenes", splits, synthetic=True)


def _split(split: str, seed: int) -> ImageSet:
    pixels, silhouettes = draw_split(split, seed)
    classes, count = SHAPES[split]
    class_names = [f"{split}{label:02d}" for label in range(classes) for _ in range(count)]
    names = [f"{split}/{name}/{index % count:03d}" for index, name in enumerate(class_names)]
    spans = silhouettes.max(1), silhouettes.max(2)
    edges = [span.argmax(1) for span in spans] + [SIZE - span[:, ::-1].argmax(1) for span in spans]
    boxes = (np.stack(edges, 1) / SIZE).astype(np.float32)
    return dataclasses.replace(ImageSet.build(names, class_names, pixels), boxes=boxes)

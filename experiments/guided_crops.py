"""Guided crops against SOC, multi-crop and one larger view, at equal FLOPs and on the same episodes.

    python -m experiments.guided_crops --data birds20 --classes 10:

The budget is seven passes at each backbone's given size. Features are kept, so a second run only scores.
Each rival is also given guided's heat-weighted pooling, to tell that gain from the gain of where it looks.
"""

import argparse
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from experiments.common.figures import interval, panels, table
from experiments.common.study import Argv, count, launch
from experiments.common.view_flops import view_flops
from fsljax import load_backbone
from fsljax.core import storage
from fsljax.core.errors import UserError, check_choice
from fsljax.data.dataset import WHOLE, ImageSet
from fsljax.data.episodes import Episodes, sample_episodes
from fsljax.data.sources import open_dataset
from fsljax.evaluation import evaluate, parse_method
from fsljax.evaluation.runner import accuracies
from fsljax.features import Features
from fsljax.features.embed import Embedder
from fsljax.features.extract import Extractor
from fsljax.features.flops import largest_size, pass_flops
from fsljax.features.guided import look_feature
from fsljax.features.views import FEATURES_ONLY, Seeds, Views
from fsljax.learners import Needs, Rows

BACKBONES = ["timm/resnet18.a1_in1k@128", "facebook/dinov2-small@112"]
BUDGET, FEW = 7, 3
GUIDED, HALF, SOC = "guided", "guided, half budget", f"SOC, {BUDGET} crops"
RIVALS = [
    "one larger view",
    f"multi-crop, {BUDGET} crops",
    f"multi-crop, {FEW} larger crops",
    SOC,
    f"SOC, {FEW} larger crops",
]
WEIGHTED = [f"{name}, weighted" for name in RIVALS]


class Row(NamedTuple):
    curve: str
    method: str
    passes: float
    accuracies: Float[np.ndarray, "shot episode"]


class Weighted(Views):
    """The same boxes, pooled as guided pools its looks."""

    views: Views
    name = "weighted"

    def embedder(self, embed: Embedder, images: ImageSet, dtype: str) -> Embedder:
        return self.views.embedder(embed, images, dtype)

    def __call__(self, embed: Embedder, images: ImageSet, seeds: Seeds, needs: Needs = FEATURES_ONLY) -> Rows:
        boxes = self.views.boxes(embed, images, seeds)
        return Rows.of(embed(images, boxes, self.views.size, look_feature), boxes)

    def describe(self) -> dict[str, Any]:
        return self.views.describe() | {"name": f"weighted {self.views.name}"}


def measure(source: Extractor, episodes: Sequence[Episodes]) -> Iterator[tuple[str, Row]]:
    backbone = source.backbone
    one_pass = pass_flops(backbone, backbone.config.image_size)
    large, medium = (largest_size(backbone, BUDGET * one_pass / views) for views in (1, FEW))
    methods = [("centre view", "centre", "center"), (RIVALS[0], "centre", f"center:size={large}")]
    for name, classifier in ("multi-crop", "proto"), ("SOC", "soc"):
        methods += [
            (f"{name}, {crops} crops", name, f"crops:{crops}+{classifier}") for crops in (FEW, BUDGET)
        ]
        methods += [
            (f"{name}, {FEW} larger crops", f"{name}, larger", f"crops:{FEW}:size={medium}+{classifier}")
        ]
    methods += [(HALF, GUIDED, f"guided:{BUDGET / 2}"), (GUIDED, GUIDED, f"guided:{BUDGET}")]
    methods += [(f"{name}, weighted", "", text) for name, _, text in methods if name in RIVALS]
    for name, curve, text in methods:
        method = parse_method(text)
        views = method.views
        # Fewer crops are the first of the same draw.
        drawn = views.replace(count=BUDGET) if views.count > 1 and not views.size else views
        # Other poolings are the same in guided, so their weighted rows repeat the plain ones.
        features = source.extract(
            Weighted(drawn) if name in WEIGHTED and backbone.config.pooling == "mean" else drawn
        )
        if drawn != views:
            features = Features.of(features.vectors[:, : views.count], features.labels, features.classes)
        scores = np.stack([accuracies(evaluate(method, features, each), each) for each in episodes])
        passes = view_flops(backbone, views, source.images) / one_pass
        yield name, Row(curve, "" if name in WEIGHTED else text, passes, scores)


def mean_over(backbones: Sequence[dict[str, Row]]) -> dict[str, Row]:
    return {
        name: Row(
            row.curve,
            "",
            float(np.mean([rows[name].passes for rows in backbones])),
            np.mean([rows[name].accuracies for rows in backbones], axis=0),
        )
        for name, row in backbones[0].items()
    }


def best_rival(rows: dict[str, Row], names: Sequence[str] = RIVALS) -> Float[np.ndarray, "shot episode"]:
    """Chosen afresh at each shot, on the very episodes that are scored, which favours the rivals."""
    rivals = np.stack([rows[name].accuracies for name in names], axis=1)
    return rivals[np.arange(len(rivals)), rivals.mean(-1).argmax(1)]


def tables(results: dict[str, dict[str, Row]], shots: Sequence[int]) -> Iterator[str]:
    columns, gains = [f"{shot}-shot" for shot in shots], []
    for title, rows in results.items():
        lines = [
            [
                name,
                row.method and f"`{row.method}`",
                f"{row.passes:.1f}",
                *(interval(a, ".1f") for a in row.accuracies),
            ]
            for name, row in rows.items()
        ]
        yield table(title, ["", "Method", "Passes", *columns], lines)
        gains += [
            (f"{title}: guided vs the best rival", rows[GUIDED].accuracies - best_rival(rows)),
            (
                f"{title}: guided vs the best weighted rival",
                rows[GUIDED].accuracies - best_rival(rows, WEIGHTED),
            ),
            (f"{title}: half budget vs SOC", rows[HALF].accuracies - rows[SOC].accuracies),
        ]
    if len(results) > 1:
        *backbones, mean = results.values()
        own = np.mean([best_rival(rows) for rows in backbones], axis=0)
        gains.append(("Mean: guided vs each backbone's own best rival", mean[GUIDED].accuracies - own))
    lines = [[name, *(interval(each, "+.1f") for each in gain)] for name, gain in gains]
    yield table("Paired differences", ["", *columns], lines)


def plot(results: dict[str, dict[str, Row]], gflops: dict[str, float], shots: Sequence[int]) -> Figure:
    figure, axes = panels(len(gflops), len(shots))
    for panel, (shot, title) in zip(axes, ((s, t) for s in range(len(shots)) for t in gflops), strict=True):
        rows = results[title].values()
        for curve in dict.fromkeys(row.curve for row in rows if row.curve):
            points = [(r.passes * gflops[title], r.accuracies[shot].mean()) for r in rows if r.curve == curve]
            panel.plot(*zip(*points, strict=True), "o-", label=curve)
        panel.set(xlabel="GFLOPs an image", ylabel=f"{shots[shot]}-shot accuracy (%)")
        panel.set_title(title, parse_math=False)
        panel.grid(alpha=0.3)
    axes[0].legend(fontsize="small")
    return figure


def chosen_images(args: argparse.Namespace) -> ImageSet:
    splits = open_dataset(args.data).splits
    check_choice("split", split := WHOLE if WHOLE in splits else args.split, splits)
    images = splits[split]
    if not (labels := range(len(images.classes))[args.classes]):
        raise UserError(f"--classes picks none of the {len(images.classes)} classes of {args.data}.")
    return images.take(np.concatenate([np.flatnonzero(images.labels == k)[: args.images] for k in labels]))


def span(text: str) -> slice:
    start, stop = (int(end) if end else None for end in text.split(":"))
    return slice(start, stop)


def main(argv: Argv = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", default="scenes", help="a data set (default: the synthetic scenes)")
    parser.add_argument("--split", default="test", help="if the data has splits (default: test)")
    parser.add_argument(
        "--classes", type=span, default=":", metavar="A:B", help="a slice of the sorted classes"
    )
    parser.add_argument("--images", type=count, metavar="N", help="only each class's first N images")
    parser.add_argument(
        "--backbones", nargs="+", default=BACKBONES, metavar="NAME[@PX]", help=" ".join(BACKBONES)
    )
    parser.add_argument("--way", type=count, default=5)
    parser.add_argument("--shots", type=count, nargs="+", default=[1, 5])
    parser.add_argument("--queries", type=count, default=15)
    parser.add_argument("--episodes", type=count, default=2000)
    parser.add_argument(
        "--output", default="runs/studies/guided_crops", metavar="STEM", help="of the .md and .png"
    )
    parser.add_argument(
        "--cache", metavar="DIR", help="for the features (default: `features` beside the output)"
    )
    argv = sys.argv[1:] if argv is None else argv
    args = parser.parse_args(argv)

    images, stem = chosen_images(args), Path(args.output).expanduser()
    protocol = {"way": args.way, "queries": args.queries, "count": args.episodes, "seed": 0}
    episodes = [sample_episodes(images.labels, images.classes, shot=shot, **protocol) for shot in args.shots]
    cache = storage.locate(args.cache or stem.parent / "features")
    results, gflops = {}, {}
    for text in args.backbones:
        name, at, size = text.rpartition("@")
        backbone = load_backbone(name, int(size)) if at and size.isdecimal() else load_backbone(name := text)
        title = f"{Path(name).name} at {backbone.config.image_size} px"
        results[title] = dict(measure(Extractor(backbone, images, args.data, cache), episodes))
        gflops[title] = pass_flops(backbone, backbone.config.image_size) / 1e9
    if len(results) > 1:
        results["Mean"] = mean_over(list(results.values()))

    caption = (
        f"{len(images):,} images of {len(images.classes)} classes. Accuracy in % over {args.episodes:,} "
        f"episodes, {args.way}-way, with {args.queries} queries a class. Intervals are 95%. GFLOPs a pass: "
        + ", ".join(f"{cost:.3g} for {title}" for title, cost in gflops.items())
    )
    command = shlex.join(["python", "-m", "experiments.guided_crops", *argv])
    text = "\n\n".join([f"# guided_crops\n\n    {command}\n\n{caption}.", *tables(results, args.shots)])
    storage.write_bytes(f"{stem}.md", f"{text}\n\n![The plot](<{stem.name}.png>)\n".encode())
    plot(results, gflops, args.shots).savefig(f"{stem}.png", dpi=110)
    print(text)


if __name__ == "__main__":
    launch(main)

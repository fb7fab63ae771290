"""What the studies share: their flags, and runs that are trained once and found again."""

import argparse
import dataclasses
import functools
import hashlib
import json
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from fsljax import load_backbone
from fsljax.cli import process
from fsljax.config import Config, DataConfig
from fsljax.config_files import load_config
from fsljax.core import compiled, settings, sharding, storage
from fsljax.core.errors import UserError
from fsljax.data.benchmark import Benchmark
from fsljax.data.boxes import BOXES_FILE
from fsljax.evaluation import compare, parse_method
from fsljax.evaluation.compare import Outcome
from fsljax.evaluation.sets import EvalSet, set_of_features, set_of_images
from fsljax.features import Features
from fsljax.features.extract import Extractor
from fsljax.features.files import is_feature_file
from fsljax.features.opening import TrainingSplits, open_benchmark, open_source, required
from fsljax.features.source import FeatureSource
from fsljax.pipeline import run
from fsljax.presets import PUBLISHED, data_is_missing
from fsljax.runs import Run, training_splits

Argv = Sequence[str] | None
Scores = dict[str, dict[int, Float[np.ndarray, " episode"]]]  # Accuracies, by row and shot.


def flags(
    about: str | None, backbone: bool = False, recipes: str = "", k: bool = False
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=about,
        epilog="Settings such as --config.seed=1 or --config.eval.episodes=500 apply to every run.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--data", help="a data set (default: the synthetic scenes)")
    parser.add_argument("--preset", help="of the recipes (default: demo on scenes, and paper on other data)")
    parser.add_argument("--runs", default="runs", metavar="RUNS", help="where runs are found and trained")
    parser.add_argument("--output", metavar="STEM", help="of the .md and .png (default: in RUNS/studies)")
    parser.add_argument("--images", type=count, metavar="N", help="evaluate on each class's first N images")
    parser.set_defaults(backbone=None, base=None)
    if backbone:
        parser.add_argument("--backbone", help="a run, weights or a Hugging Face name (default: train one)")
        parser.add_argument("--base", help="TCPR's bank (default: the run's own, or the data's train split)")
    if k:
        parser.add_argument(
            "--k", type=count, help="base neighbours (default: 10,000, or 26%% of a smaller bank)"
        )
    if recipes:
        parser.add_argument("--recipes", nargs="+", default=recipes.split(), help=f"default: {recipes}")
    return parser


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


class Study:
    def __init__(self, name: str, parser: argparse.ArgumentParser, argv: Argv):
        argv = sys.argv[1:] if argv is None else argv
        self.name, self.command = name, shlex.join(["python", "-m", f"experiments.{name}", *argv])
        self.args, extra = parser.parse_known_args(argv)
        if unknown := [word for word in extra if not (word.startswith("--config.") and "=" in word)]:
            raise UserError(f"Unknown argument {unknown[0]}. See --help; a setting is --config.NAME=VALUE.")
        self.overrides = dict(word.removeprefix("--config.").split("=", 1) for word in extra)
        self._data_is_given = self.args.data is not None or "data.path" in self.overrides
        self.data = self.overrides.setdefault(
            "data.path", "scenes" if self.args.data is None else self.args.data
        )
        self.preset = self.args.preset or ("demo" if self.data.partition(":")[0] == "scenes" else "paper")
        self.runs = Path(self.args.runs).expanduser().absolute()
        config = self.config("cosoc", ignore=["pretrain.", "train."])  # All recipes agree on the rest.
        self.protocol, self.seed, self._skip = config.eval, config.seed, config.data.skip_unreadable
        if cache := config.runtime.compilation_cache:
            compiled.keep_in(cache)
        self._load = functools.cache(lambda name: load_backbone(name, self.protocol.image_size))
        self._opened: dict[tuple[str, str], Benchmark] = {}
        self._described: dict[str, None] = {}
        self._used: dict[str, None] = {}

    @property
    def has_boxes(self) -> bool:
        return self.data.partition(":")[0] == "scenes" or (storage.locate(self.data) / BOXES_FILE).exists()

    @property
    def tcpr(self) -> str:
        """The method, with the `--k` of a study that has that flag."""
        return f"tcpr:k={self.args.k}" if self.args.k else "tcpr"

    def config(self, recipe: str, changes: Mapping[str, str] = {}, ignore: Sequence[str] = ()) -> Config:
        """Settings of a stage that the recipe skips are left out, so that they split no run in two."""
        plain = load_config(spec := f"{recipe}:{self.preset}", dict(changes))
        idle = ["pretrain."] * (not plain.pretrain.enabled) + ["cos."] * (plain.train.foreground != "cos")
        kept = {name: text for name, text in self.overrides.items() if not name.startswith((*idle, *ignore))}
        return load_config(spec, kept | dict(changes))

    def folder(self, recipe: str, config: Config) -> Path:
        """Returns a run's folder: that of `fsljax run` for the plain recipe, with a hash for a variant."""
        shipped = load_config(f"{recipe}:{self.preset}", {"seed": str(config.seed)})
        config = dataclasses.replace(config, init=config.init.removeprefix(str(self.runs)))
        old, new = (settings.flatten(settings.to_dict(each)) for each in (shipped, config))
        free = "eval.", "runtime.", "data.path"
        changed = {name: v for name, v in new.items() if old.get(name) != v and not name.startswith(free)}
        digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:6]
        name = f"{config.name}-{config.preset}-{short(self.data)}-seed{config.seed}"
        return self.runs / (f"{name}-{digest}" if changed else name)

    def run(self, recipe: str, changes: Mapping[str, str] = {}) -> Path:
        """Trains or resumes the run unless it is finished. Nothing is written into a finished one."""
        folder = self.folder(recipe, config := self.config(recipe, changes))
        if recipe == "tcpr" and self.preset in PUBLISHED and not folder.exists():
            return self.run("s2m2", changes)  # The same training, which takes days.
        if self.finished(folder, config):
            return folder
        if self.preset in PUBLISHED and not (self._data_is_given or Run(folder).exists()):
            raise data_is_missing(self.preset)
        if self.preset == "paper" and not (self.args.preset or sharding.on_accelerator()):
            raise UserError(
                "With --data the default preset is `paper`, which would take months without an accelerator. "
                "Name one: --preset small, conv4 or finetune suits a laptop, and paper runs it anyway."
            )
        if not folder.name.endswith(f"-seed{config.seed}"):
            config.eval.methods = ("proto",)  # A variant serves only studies, which evaluate it themselves.
        run(config, folder)
        return folder

    def finished(self, folder: Path, config: Config) -> bool:
        if done := (folder / "results.json").exists():
            Run(folder).check_config(config)
            # A folder is named after the data's last part, which two data sets can share.
            data = self._open(self.data, Run(folder).data()["splits"])
            Run(folder).check_data(data.describe(self.protocol.split))
        return done

    def backbone(self, recipe: str) -> str:
        return self.args.backbone or str(self.run(recipe))

    def target(self, backbone: str | Path, methods: Sequence[str] = ("proto",), data: str = "") -> EvalSet:
        """Opens the images or the feature file to evaluate on, with a bank if a method needs one."""
        data = data or self.data
        if not is_feature_file(data):
            return self.images(backbone, methods, data)
        base, run_bank = self._banks(backbone, methods)
        return self._note(set_of_features(data, backbone_name=str(backbone), base=base or run_bank), backbone)

    def images(
        self, backbone: str | Path, methods: Sequence[str] = ("proto",), data: str = ""
    ) -> EvalSet[Extractor]:
        """Opens the images to evaluate on, as `backbone` sees them, with a bank if a method needs one."""
        data = data or self.data
        if is_feature_file(data):
            raise UserError(f"This study needs images, but {data} holds features.")
        model = required(self._load(str(backbone)) if backbone else None, data)
        trained_on = training_splits(backbone)
        base, run_bank = self._banks(backbone, methods)
        opened = set_of_images(
            self._open(data, trained_on),
            self.protocol.split,
            model,
            [parse_method(text) for text in methods],
            backbone_name=str(backbone),
            trained_on=trained_on,
            base=base,
            run_bank=run_bank,
        )
        if self.args.images:
            source = opened.source
            position_in_class = np.arange(len(source.labels)) - np.searchsorted(source.labels, source.labels)
            first = source.take(np.flatnonzero(position_in_class < self.args.images), source.name)
            opened = dataclasses.replace(opened, source=first)
        return self._note(opened, backbone)

    def _banks(
        self, backbone: str | Path, methods: Sequence[str]
    ) -> tuple[FeatureSource | None, Features | None]:
        """Returns the source of `--base`, or else the bank of the backbone's run, if a method uses a bank."""
        if not any(parse_method(text).uses_bank for text in methods):
            return None, None
        model = self._load(str(backbone)) if backbone else None
        if self.args.base:
            trained_on = training_splits(backbone) if backbone else {}
            return open_source(DataConfig(self.args.base), "train", model, trained_on=trained_on), None
        return None, Run(backbone).bank(model) if model else None

    def _note(self, opened: EvalSet, backbone: str | Path) -> EvalSet:
        """Records the data and the backbone for the study's caption, and returns `opened`."""
        source = opened.source
        notes = [f"{len(source.labels):,} images of {len(source.classes)} classes"]
        if opened.columns.get("synthetic"):
            notes.append("synthetic")
        if seen := opened.columns.get("seen_in_training"):
            notes.append(f"{seen} OF THEM SEEN IN TRAINING")
        self._described[f"{source.name} ({', '.join(notes)})"] = None
        self._used[str(backbone).removeprefix(f"{self.runs}/") or "stored features"] = None
        return opened

    def features(self, *further: str) -> tuple[list[Features], Features]:
        """The centre views of `--data` and of further sets, and the bank. They are cached between studies."""
        files = all(map(is_feature_file, [self.data, *further]))
        backbone = self.args.backbone or ("" if files else self.backbone("tcpr"))
        first = self.target(backbone, ["tcpr"])
        if first.base is None:
            raise UserError(f"{self.data} has no train split for TCPR's bank. Give a --base.")
        sources = [first.base, first.source, *(self.target(backbone, data=data).source for data in further)]
        cache = storage.locate(self.runs / "studies" / "features")
        bank, *novel = (source.cached_in(cache).as_bank() for source in sources)
        return novel, bank

    def outcomes(
        self,
        source: FeatureSource,
        methods: Sequence[str],
        base: FeatureSource | None = None,
        **protocol: Any,
    ) -> list[Outcome]:
        """Episodes depend on the labels and the protocol alone, so those of two backbones are paired."""
        return compare(source, dataclasses.replace(self.protocol, methods=tuple(methods), **protocol), base)

    def score(self, on: str | Path | EvalSet, methods: Mapping[str, str], **protocol: Any) -> Scores:
        """`on` is a backbone or an evaluation set, and `methods` gives each row's method."""
        target = on if isinstance(on, EvalSet) else self.target(on, list(methods.values()))
        outcomes = self.outcomes(target.source, list(methods.values()), target.base, **protocol)
        return {
            row: {o.episodes.shot: o.accuracies for o in outcomes if o.method.text == method}
            for row, method in methods.items()
        }

    def record(
        self,
        scores: Scores,
        pairs: Sequence[tuple[str, str]],
        figures: Mapping[str, Mapping[str, float]] = {},
    ) -> None:
        """Stores what `experiments.seeds` joins. `pairs` may name rows that other commands will score."""
        rounded = {row: {s: x.round(3).tolist() for s, x in cells.items()} for row, cells in scores.items()}
        protocol = {k: v for k, v in settings.to_dict(self.protocol).items() if k not in ("methods", "shots")}
        about = {"study": self.name, "data": list(self._described), "protocol": protocol}
        own = {"command": self.command, "devices": sharding.describe(), "seed": self.seed}
        content = {"scores": rounded, "pairs": pairs, "figures": dict(figures)}
        storage.write_json(f"{self._stem}.json", {"about": about, **own, **content})

    @property
    def _stem(self) -> Path:
        name = f"{self.name}-{short(self.args.backbone or self.preset)}-{short(self.data)}-seed{self.seed}"
        return Path(self.args.output or self.runs / "studies" / name).expanduser()

    def write(self, tables: Sequence[str], figure: Figure, episodes: bool = True) -> None:
        stem, p, caption = (
            self._stem,
            self.protocol,
            f"Data: {', '.join(self._described)}. Intervals are 95%.",
        )
        if episodes:
            caption += (
                f" {p.repeats} × {p.episodes:,} episodes, {p.way}-way, with {p.queries} queries a class."
            )
        heading = f"# {self.name}\n\n    {self.command}\n\n{caption}\nBackbones: {', '.join(self._used)}."
        text = "\n\n".join([heading, *tables])
        storage.write_bytes(f"{stem}.md", f"{text}\n\n![The plot](<{stem.name}.png>)\n".encode())
        figure.savefig(f"{stem}.png", dpi=110)
        print(text)
        print(f"Wrote {stem}.md and {stem}.png.", file=sys.stderr)

    def _open(self, data: str, trained_on: TrainingSplits) -> Benchmark:
        key = data, json.dumps({name: split["classes"] for name, split in trained_on.items()})
        if key not in self._opened:
            self._opened[key] = open_benchmark(DataConfig(data, skip_unreadable=self._skip), trained_on)
        return self._opened[key]


def short(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2].replace(":", "-")


def launch(main: Callable[[Argv], None]) -> None:
    process.keep_freed_memory()
    try:
        with process.logging_to_stderr():
            main(None)
    except UserError as error:
        sys.exit(f"fsljax: {error}")

"""The published accuracies of each recipe, which a run on the same benchmark shows beside its own."""

import re
from typing import Any

from fsljax.config import Config, EvalConfig
from fsljax.config_files import load_config
from fsljax.core.errors import UserError
from fsljax.presets import PUBLISHED
from fsljax.report.table.model import Estimate
from fsljax.report.table.published import PublishedRow

_COSOC, _COSOC_CODE = "Luo et al. 2021", "the code of Luo et al. 2021"
_TCPR, _TCPR_CODE = "Xu et al. 2022", "the code of Xu et al. 2022"
# Maps a method to its 1-shot accuracy, its 5-shot accuracy, and their source.
Figures = dict[str, tuple[float | None, float | None, str]]

_S2M2: Figures = {"head@reference": (64.63, 83.50, _TCPR), "tcpr@reference": (68.05, 84.51, _TCPR)}
_S2M2_TIERED: Figures = {"head@reference": (74.87, 87.61, _TCPR), "tcpr@reference": (77.67, 88.89, _TCPR)}
_FIGURES: dict[str, dict[str, Figures]] = {  # The keys are the preset, and then the config's name.
    "paper": {
        "baseline_pp": {"head@reference": (54.23, 76.11, _TCPR), "tcpr@reference": (58.67, 77.31, _TCPR)},
        "cosine": {"proto": (63.89, 80.94, _COSOC_CODE)},
        # The paper does not say which form of SOC gave its figure.
        "cosoc": dict.fromkeys(["soc", "soc@reference", "soc:alpha=0.8@reference"], (69.28, 85.16, _COSOC)),
        "deepemd": {"crops:9+deepemd@reference": (68.77, 84.13, "Zhang et al. 2020")},
        "deepemd_grid": {"grid+deepemd": (67.83, 83.14, "Zhang et al. 2020")},
        # The 5-shot figures of these two came from separately trained models, so they are left out.
        "feat": {"feat": (66.78, None, "Ye et al. 2020")},
        "meta_baseline": {"meta-baseline": (63.17, None, "Chen et al. 2021")},
        "inv_equ": {
            "logistic:c=5": (67.28, 84.78, "Rizve et al. 2021, with an augmented support"),
            "head@reference": (65.57, 84.43, _TCPR),
            "tcpr@reference": (68.92, 85.32, _TCPR),
        },
        "protonet": {"proto": (61.19, 76.50, _COSOC_CODE)},
        "rfs": {"logistic:c=5": (64.82, 82.14, "Tian et al. 2020, with an augmented support")},
        "s2m2": _S2M2,
        "tcpr": _S2M2
        | {
            "tcpr-support@reference": (66.89, 84.06, _TCPR_CODE),
            "tcpr-transductive@reference": (69.57, 84.75, _TCPR_CODE),
        },
    },
    "tiered": {
        "cosoc": dict.fromkeys(["soc", "soc@reference", "soc:alpha=0.8@reference"], (73.57, 87.57, _COSOC)),
        "inv_equ": {"logistic:c=5": (72.21, 87.08, "Rizve et al. 2021, with an augmented support")},
        "s2m2": _S2M2_TIERED,
        "tcpr": _S2M2_TIERED,
    },
}


def add_published(rows: list[dict[str, Any]], config: Config, benchmark: str) -> None:
    """Adds a "published" entry to each row of results that has a published accuracy.

    Nothing is added unless the run has the preset's own benchmark and model, and the standard kind of
    episode.
    """
    # These settings may have any value. The others, such as the way, must have their defaults.
    free = {name: getattr(config.eval, name) for name in ("methods", "shots", "episodes", "repeats", "seed")}
    standard_episodes = config.eval == EvalConfig(**free)
    if not standard_episodes or benchmark != PUBLISHED.get(config.preset):
        return
    figures = _FIGURES.get(config.preset, {}).get(config.name, {})
    if not figures or _model(config) != _model(load_config(f"{config.name}:{config.preset}")):
        return
    for row in rows:
        one_shot, five_shot, source = figures.get(row["method"], (None, None, ""))
        if accuracy := {1: one_shot, 5: five_shot}.get(row["shot"]):
            row["published"] = {"accuracy": accuracy, "source": source}


def benchmark_figures(benchmark: str) -> list[PublishedRow]:
    """Returns the figures that fsljax quotes for a benchmark, such as "miniimagenet", in any letter case."""
    presets = {PUBLISHED[preset].lower(): preset for preset in _FIGURES}
    preset = presets.get(re.sub(r"[\W_]", "", benchmark.lower()))
    if preset is None:
        raise UserError(
            f"There is no file {benchmark}. --published takes a CSV file, or one of: {', '.join(presets)}."
        )
    rows: dict[tuple[object, ...], PublishedRow] = {}  # Several recipes or methods may quote one figure.
    for recipe, figures in _FIGURES[preset].items():
        backbone = load_config(f"{recipe}:{preset}").backbone.name
        for method, (one_shot, five_shot, source) in figures.items():
            by_shot: dict[int | None, float | None] = {1: one_shot, 5: five_shot}
            row = PublishedRow(
                method=" with ".join(dict.fromkeys([recipe, method.removesuffix("@reference")])),
                source=source,
                figures={shot: Estimate(accuracy, None) for shot, accuracy in by_shot.items() if accuracy},
                backbone=backbone,
                data=PUBLISHED[preset],
            )
            rows.setdefault((one_shot, five_shot, source), row)
    return list(rows.values())


def _model(config: Config) -> tuple[Any, ...]:
    """Returns the settings that identify the model that a figure was published for.

    The seed, batch size and schedule are left out, because a run that changes them still aims at that figure.
    """
    stages = [(stage.objective, stage.foreground) for stage in config.stages().values()]
    return config.backbone.name, config.backbone.widths, config.backbone.image_size, config.init, stages

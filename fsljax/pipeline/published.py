"""Each recipe's published figures, which a run on the same benchmark shows beside its own."""

from typing import Any

from fsljax.config import Config, EvalConfig
from fsljax.config_files import load_config
from fsljax.presets import PUBLISHED

_COSOC, _COSOC_CODE = "Luo et al. 2021", "the code of Luo et al. 2021"
_TCPR, _TCPR_CODE = "Xu et al. 2022", "the code of Xu et al. 2022"
Figures = dict[str, tuple[float | None, float | None, str]]  # By method: 1-shot, 5-shot, and the source.

_S2M2: Figures = {"head@reference": (64.63, 83.50, _TCPR), "tcpr@reference": (68.05, 84.51, _TCPR)}
_S2M2_TIERED: Figures = {"head@reference": (74.87, 87.61, _TCPR), "tcpr@reference": (77.67, 88.89, _TCPR)}
_FIGURES: dict[str, dict[str, Figures]] = {
    "paper": {
        "baseline_pp": {"head@reference": (54.23, 76.11, _TCPR), "tcpr@reference": (58.67, 77.31, _TCPR)},
        "cosine": {"proto": (63.89, 80.94, _COSOC_CODE)},
        # The paper does not say which form of SOC gave its figure.
        "cosoc": dict.fromkeys(["soc", "soc@reference", "soc:alpha=0.8@reference"], (69.28, 85.16, _COSOC)),
        "deepemd": {"crops:9+deepemd@reference": (68.77, 84.13, "Zhang et al. 2020")},
        "deepemd_grid": {"grid+deepemd": (67.83, 83.14, "Zhang et al. 2020")},
        "feat": {"feat": (66.78, None, "Ye et al. 2020")},  # Here and below, five shots had their own model.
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
    """Only for the preset's own benchmark and model, and the published kind of episode."""
    free = {name: getattr(config.eval, name) for name in ("methods", "shots", "episodes", "repeats", "seed")}
    usual = config.eval == EvalConfig(**free)
    if not usual or benchmark != PUBLISHED.get(config.preset):
        return
    figures = _FIGURES.get(config.preset, {}).get(config.name, {})
    if not figures or _model(config) != _model(load_config(f"{config.name}:{config.preset}")):
        return
    for row in rows:
        one, five, source = figures.get(row["method"], (None, None, ""))
        if accuracy := {1: one, 5: five}.get(row["shot"]):
            row["published"] = {"accuracy": accuracy, "source": source}


def _model(config: Config) -> tuple[Any, ...]:
    """What a figure belongs to. Another seed, batch size or schedule still aims at it."""
    stages = [(stage.objective, stage.foreground) for stage in config.stages().values()]
    return config.backbone.name, config.backbone.widths, config.backbone.image_size, config.init, stages

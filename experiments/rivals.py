"""Every method on one backbone's features and the same episodes, and our rate beside easyfsl's.

    python -m experiments.rivals test.npz --base train.npz --views test-crops.npz test-grid.npz

The files come from `fsljax features`. A method that none of them can serve is left out, and named.
"""

import argparse
import dataclasses
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence

import numpy as np

from experiments.speed.timing import installed, seconds
from fsljax.config import EvalConfig
from fsljax.core import sharding
from fsljax.core.columns import markdown_table
from fsljax.core.errors import UserError
from fsljax.data.episodes import Episodes
from fsljax.evaluation import evaluate, mean_and_interval
from fsljax.evaluation.compare import Comparison, draw_episodes
from fsljax.evaluation.runner import accuracies
from fsljax.evaluation.sets import EvalSet
from fsljax.features import Features, load_features
from fsljax.learners import Learner
from fsljax.models import Backbone
from fsljax.pipeline.rehearsal.measure import timed
from fsljax.runs import load_backbone

FIRST = ("proto", "multicrop", "simpleshot", "tcpr", "tcpr-support", "tcpr-transductive", "grid+deepemd")
SLOW = ("calibration", "deepemd", "grid+deepemd")
# easyfsl's module and class, at its defaults on unit features, and ours with the same steps and weights.
EASYFSL = {
    "proto": "simple_shot.SimpleShot",
    "bd-cspn:scale=1": "bd_cspn.BDCSPN",
    "laplacianshot:scale=1": "laplacian_shot.LaplacianShot",
    "tim:steps=50:supervised=1": "tim.TIM",
    "pt-map:steps=10": "pt_map.PTMAP",
}


@dataclasses.dataclass(frozen=True)
class Trial:
    accuracies: np.ndarray
    seconds: float  # An episode, once compiled.
    transductive: bool


def run(
    text: str,
    files: Sequence[Features],
    bank: Features | None,
    protocol: EvalConfig,
    trained: Backbone | None = None,
) -> Trial:
    """On the first file that has the method's views. Episodes are always drawn from the first of all."""
    comparison = Comparison.of(dataclasses.replace(protocol, methods=(text,)))
    (method,) = comparison.methods
    for file in files:
        try:
            comparison.check(EvalSet(file, base=bank))
        except UserError:
            if file is files[-1]:
                raise
        else:
            break
    features, (episodes,), answers = file.narrowed(method.asked_views), drawn(files[0], protocol), []

    def work() -> None:
        answers.append(evaluate(method, features, episodes, bank, protocol.seed, trained))

    # The time to compile is known too roughly to be taken from a short run, so that is repeated.
    if (time := timed(work).seconds) < 1 and not protocol.imbalance:
        time = seconds(work)
    return Trial(accuracies(answers[0], episodes), time / len(episodes), method.needs.queries)


def drawn(features: Features, protocol: EvalConfig) -> list[Episodes]:
    return _drawn(features, dataclasses.astuple(protocol))


@functools.cache
def _drawn(features: Features, protocol: tuple) -> list[Episodes]:
    return draw_episodes(features, EvalConfig(*protocol))


def every_method(
    texts: Sequence[str], trial_of: Callable[[str, EvalConfig], Trial], protocol: EvalConfig, slow: int
) -> str:
    lines, notes, baseline = [], [], dict[tuple[int, float], np.ndarray]()
    for text in texts:
        count = min(protocol.episodes, slow) if text in SLOW else protocol.episodes
        try:
            trials = {
                (shot, a): trial_of(
                    text, dataclasses.replace(protocol, shots=(shot,), imbalance=a, episodes=count)
                )
                for shot in protocol.shots
                for a in (0, 2)
            }
        except UserError as error:
            notes.append(f"{text} is left out. {error}")
            continue
        transductive = any(trial.transductive for trial in trials.values())
        lines.append([text + " (transductive)" * transductive, f"{count:,}"])
        for (shot, a), trial in trials.items():
            first = baseline.setdefault((shot, a), trial.accuracies)[:count]
            gap = "({:+z.2f} ± {:.2f})".format(*mean_and_interval(trial.accuracies[: len(first)] - first))
            lines[-1].append(f"{trial.accuracies.mean():.2f} {gap if len(lines) > 1 else ''}".strip())
        lines[-1] += [f"{1000 * trials[shot, 0].seconds:,.3f}" for shot in protocol.shots]
        print(*lines[-1], sep="; ", file=sys.stderr)
    header = [
        "method",
        "episodes",
        *(f"{s}-shot{kind}" for s in protocol.shots for kind in ("", ", imbalanced")),
    ]
    header += [f"ms, {shot}-shot" for shot in protocol.shots]
    lines.sort(key=lambda line: "(transductive)" in line[0])
    return "\n\n".join([markdown_table(header, lines), *notes])


def run_easyfsl(name: str, features: Features, episodes: Episodes) -> Trial:
    import torch

    # Its package of methods imports torchvision for backbones that are not used here, so it is not run.
    if "easyfsl.methods" not in sys.modules:
        sys.modules["easyfsl.methods"] = importlib.util.module_from_spec(
            importlib.util.find_spec("easyfsl.methods")
        )
    module, _, cls = name.partition(".")
    model = getattr(importlib.import_module(f"easyfsl.methods.{module}"), cls)(feature_normalization=2)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, answers = torch.tensor(features.rows.features, device=device), []
    columns = [
        torch.tensor(column, device=device).long()
        for column in (episodes.support, episodes.support_labels, episodes.query)
    ]

    @torch.no_grad()
    def work(count: int) -> None:
        answers.clear()
        for support, labels, query in zip(*(column[:count] for column in columns), strict=True):
            model.process_support_set(x[support], labels)
            answers.append(model(x[query]).argmax(1).cpu().numpy())

    work(2)
    time = seconds(lambda: work(len(episodes)))
    return Trial(accuracies(np.stack(answers), episodes), time / len(episodes), model.is_transductive())


def against_easyfsl(features: Features, protocol: EvalConfig, count: int) -> str:
    """Accuracies are on the first `count` episodes, which are all that easyfsl is given."""
    lines = []
    for text, name in EASYFSL.items():
        for shot in protocol.shots:
            own = dataclasses.replace(protocol, shots=(shot,))
            ours = run(text, [features], None, own)
            theirs = run_easyfsl(name, features, *drawn(features, dataclasses.replace(own, episodes=count)))
            rates = (f"{1 / trial.seconds:,.0f}" for trial in (ours, theirs))
            scores = (f"{trial.accuracies[:count].mean():.2f}" for trial in (ours, theirs))
            lines.append([text, str(shot), *rates, f"{theirs.seconds / ours.seconds:.1f}", *scores])
    return markdown_table(
        ["method", "shot", "episodes/s", "easyfsl's", "ratio", "accuracy", "easyfsl's"], lines
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features", help="the centre views of the classes to test on")
    parser.add_argument("--base", help="the features of the base classes")
    parser.add_argument("--views", nargs="*", default=[], help="other views of the same images")
    parser.add_argument("--trained", help="a run that trained FEAT's attention on this backbone, frozen")
    parser.add_argument("--methods", nargs="*", help="default: all")
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 5])
    parser.add_argument("--episodes", type=int, default=2000)
    parser.add_argument(
        "--slow-episodes", type=int, default=200, help=f"the first ones, for {', '.join(SLOW)}"
    )
    parser.add_argument("--easyfsl-episodes", type=int, default=100, help="0 leaves it out")
    args = parser.parse_args(argv)

    files = [load_features(path) for path in (args.features, *args.views)]
    for file in files[1:]:
        if not np.array_equal(file.labels, files[0].labels) or any(
            file.origin.get(key) != files[0].origin.get(key) for key in ("weights", "data_fingerprint")
        ):
            raise SystemExit(f"{file.name} is not of the same images and backbone as {files[0].name}.")
    bank, protocol = (
        args.base and load_features(args.base),
        EvalConfig(shots=tuple(args.shots), episodes=args.episodes),
    )
    texts = list(dict.fromkeys([*FIRST, *Learner.kinds])) if args.methods is None else args.methods
    if texts:
        print(
            f"{files[0].name}, on {sharding.describe()}: 5-way, 75 queries, balanced or in Dirichlet(2) "
            "shares. Accuracy in %, with the paired difference from the first row and its 95% interval. "
            "Times are for one balanced episode, without compilation.\n"
        )
        trained = args.trained and load_backbone(args.trained)
        table = every_method(
            texts, lambda text, own: run(text, files, bank, own, trained), protocol, args.slow_episodes
        )
        print(table, flush=True)
    if count := min(args.easyfsl_episodes, args.episodes):
        there = installed("easyfsl")
        print("\n" + (against_easyfsl(files[0], protocol, count) if there else "easyfsl is not installed."))


if __name__ == "__main__":
    main()

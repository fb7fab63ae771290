"""Accuracy by class, and which classes are taken for which, from a file of episodes."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath
from jaxtyping import Float, Int

from fsljax.core import storage
from fsljax.report import page
from fsljax.report.page import Html, tag

_WORST = 10  # Pairs listed for each method.
_LARGEST_MATRIX = 32  # Classes. Beyond that a matrix does not fit the page, and the worst pairs must do.


@dataclasses.dataclass(frozen=True)
class Confusions:
    """For each ordered pair of classes that met in an episode, a class and itself included."""

    true: Int[np.ndarray, " pair"]
    answer: Int[np.ndarray, " pair"]
    taken: Int[np.ndarray, " pair"]  # Queries of `true` that were labelled `answer`.
    chances: Int[np.ndarray, " pair"]  # Queries of `true` in episodes that also held `answer`.

    @classmethod
    def count(
        cls, classes: Int[np.ndarray, "episode way"], predictions: Int[np.ndarray, "episode way query"]
    ) -> "Confusions":
        episodes, way, queries = predictions.shape
        total = int(classes.max()) + 1
        pairs, place, met = np.unique(
            classes[:, :, None].astype(np.int64) * total + classes[:, None],
            return_inverse=True,
            return_counts=True,
        )
        chosen = np.take_along_axis(place.reshape(episodes, way, way), predictions, 2)
        taken = np.bincount(chosen.ravel(), minlength=len(pairs))
        return cls(pairs // total, pairs % total, taken, met * queries)

    @property
    def percent(self) -> Float[np.ndarray, " pair"]:
        return 100 * self.taken / self.chances

    def accuracies(self) -> dict[int, float]:
        own = self.true == self.answer
        return dict(zip(self.true[own].tolist(), self.percent[own].tolist(), strict=True))


def by_class(file: epath.Path) -> Iterator[Html]:
    header, arrays = storage.read_arrays(file, "episodes")
    names = header["classes"]
    for shot in dict.fromkeys(row["shot"] for row in header["rows"]):
        classes = arrays["labels"][arrays[f"episodes_{shot}"][..., 0]]
        methods = {
            row["method"]: Confusions.count(classes, arrays[f"predictions_{index}"])
            for index, row in enumerate(header["rows"])
            if row["shot"] == shot
        }
        yield tag("h3", f"By class, {shot}-shot")
        summary = tag("summary", "Accuracy of each class in %, hardest first")
        opened = {"open": ""} if len(names) <= _LARGEST_MATRIX else {}
        yield tag("details", summary, _accuracy_table(methods, names, np.bincount(classes.ravel())), **opened)
        for method, confusions in methods.items():
            yield tag("details", tag("summary", f"Confusions of {method}"), *_mistakes(confusions, names))


def _accuracy_table(
    methods: dict[str, Confusions], names: Sequence[str], episodes: Int[np.ndarray, " label"]
) -> Html:
    columns = [confusions.accuracies() for confusions in methods.values()]
    first, *others = columns
    rows = (
        [names[label], f"{episodes[label]:,}", f"{first[label]:.1f}"]
        + [f"{other[label]:.1f} ({other[label] - first[label]:+z.1f})" for other in others]
        for label in sorted(first, key=lambda label: sum(column[label] for column in columns))
    )
    baseline, *rivals = methods
    return page.table(["class", "episodes", baseline, *(f"{m} (vs {baseline})" for m in rivals)], rows)


def _mistakes(found: Confusions, names: Sequence[str]) -> Iterator[Html]:
    percent, wrong = found.percent, np.flatnonzero((found.true != found.answer) & (found.taken > 0))
    if not len(wrong):
        yield tag("p", "No query was mistaken.")
        return
    yield tag("p", "Each share is of a class's queries in the episodes that also held the other class.")
    worst = wrong[np.lexsort((-found.taken[wrong], -percent[wrong]))[:_WORST]]
    rows = (
        [
            names[found.true[i]],
            names[found.answer[i]],
            f"{percent[i]:.1f}",
            f"{found.taken[i]:,} of {found.chances[i]:,}",
        ]
        for i in worst
    )
    yield page.table(["class", "taken for", "%", "queries"], rows)
    if len(names) <= _LARGEST_MATRIX:
        yield tag("p", "Rows are true classes and columns answers, in %. Blank: the two never met.")
        yield _matrix(found, names)


def _matrix(found: Confusions, names: Sequence[str]) -> Html:
    cells = [[tag("td")] * len(names) for _ in names]
    for true, answer, percent in zip(found.true, found.answer, found.percent, strict=True):
        colour = "46 160 67" if true == answer else "230 80 50"
        style = f"padding:.2rem .4rem;text-align:right;background:rgb({colour}/{percent:.0f}%)"
        cells[true][answer] = tag("td", f"{percent:.0f}", style=style)
    narrow = "padding:.2rem .4rem;text-align:right"
    head = tag("tr", tag("th"), *(tag("th", i, title=name, style=narrow) for i, name in enumerate(names, 1)))
    rows = (tag("tr", tag("th", f"{i + 1}. {name}"), *cells[i]) for i, name in enumerate(names))
    return tag("div", tag("table", head, *rows, style="font-size:12px"), class_="scroll")

"""Reports per-class accuracy and confusions, from a file of saved episodes."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath
from jaxtyping import Float, Int

from fsljax.core import storage
from fsljax.core.text import shot_name
from fsljax.data.episode_files import stored_episodes
from fsljax.report import page
from fsljax.report.page import Html, tag

_WORST = 10  # The number of confused pairs that are listed for each method.
_LARGEST_MATRIX = 32  # With more classes the matrix does not fit the page, so only the worst pairs are shown.


@dataclasses.dataclass(frozen=True)
class Confusions:
    """A sparse confusion matrix, with an entry for each ordered pair of classes that shared an episode.

    The pairs include each class with itself, which counts its correct answers.
    """

    true: Int[np.ndarray, " pair"]
    answer: Int[np.ndarray, " pair"]
    taken: Int[np.ndarray, " pair"]  # The number of queries of `true` that were predicted as `answer`.
    chances: Int[np.ndarray, " pair"]  # The number of queries of `true` in episodes that included `answer`.

    @classmethod
    def count(
        cls,
        classes: Int[np.ndarray, "episode way"],
        labels: Int[np.ndarray, "episode query"],
        predictions: Int[np.ndarray, "episode query"],
    ) -> "Confusions":
        """Counts the confusions. Labels and predictions index an episode's `classes`, and padding is -1."""
        total = int(classes.max()) + 1
        episode, query = np.nonzero(labels >= 0)
        true, answer = labels[episode, query], predictions[episode, query]
        queries = np.bincount(episode * classes.shape[1] + true, minlength=classes.size).reshape(
            classes.shape
        )
        met, own, other = np.nonzero((queries > 0)[:, :, None] & (classes >= 0)[:, None])
        # A pair of classes is encoded as one integer, `true * total + answer`.
        pairs, place = np.unique(
            classes[met, own] * np.int64(total) + classes[met, other], return_inverse=True
        )
        chosen = pairs.searchsorted(classes[episode, true] * np.int64(total) + classes[episode, answer])
        chances = np.bincount(place, queries[met, own]).astype(int)
        taken = np.bincount(chosen, minlength=len(pairs))
        return cls(true=pairs // total, answer=pairs % total, taken=taken, chances=chances)

    @property
    def percent(self) -> Float[np.ndarray, " pair"]:
        return 100 * self.taken / self.chances

    def accuracies(self) -> dict[int, float]:
        """Returns each class's accuracy in percent, by label."""
        own = self.true == self.answer
        return dict(zip(self.true[own].tolist(), self.percent[own].tolist(), strict=True))


def by_class(file: epath.Path) -> Iterator[Html]:
    """Yields, for each shot, a table of per-class accuracy and each method's confusions."""
    header, arrays = storage.read_arrays(file, "episodes")
    names = header["classes"]
    for shot in dict.fromkeys(row["shot"] for row in header["rows"]):
        episodes = stored_episodes(arrays, shot)
        classes = np.full((len(episodes), episodes.way), -1)
        real = episodes.support_labels >= 0
        classes[np.nonzero(real)[0], episodes.support_labels[real]] = arrays["labels"][episodes.support[real]]
        methods = {
            row["method"]: Confusions.count(
                classes, episodes.query_labels, arrays[f"predictions_{index}"].reshape(len(episodes), -1)
            )
            for index, row in enumerate(header["rows"])
            if row["shot"] == shot
        }
        yield tag("h3", f"By class, {shot_name(shot)}")
        summary = tag("summary", "Accuracy of each class in %, hardest first")
        opened = {"open": ""} if len(names) <= _LARGEST_MATRIX else {}
        yield tag(
            "details", summary, _accuracy_table(methods, names, np.bincount(classes[classes >= 0])), **opened
        )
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
    percent = found.percent
    wrong = np.flatnonzero((found.true != found.answer) & (found.taken > 0))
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

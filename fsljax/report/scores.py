"""Lays out the results of `fsljax score` as Markdown."""

from collections.abc import Iterator, Sequence

from fsljax.classifier.comparison import ScoredChoice
from fsljax.classifier.scoring import Score
from fsljax.core.columns import markdown_table
from fsljax.core.text import markdown_text

_CONFUSIONS = 20  # The number of confusions to print. The JSON file has all of them.


def score_text(score: Score) -> str:
    """Returns one classifier's accuracy, its results for each class, and its confusions."""
    right, photos = score.counts
    low, high = score.interval
    weakest = sorted(score.classes.items(), key=lambda item: item[1][0] / item[1][1])
    each_class = [[markdown_text(name), f"{r} of {n}", f"{100 * r / n:.0f}"] for name, (r, n) in weakest]
    confused = [
        [markdown_text(name), "(unknown)" if answer is None else markdown_text(answer), str(count)]
        for name, answer, count in score.confused[:_CONFUSIONS]
    ]
    parts = [
        f"Accuracy {score.accuracy:.1f}%: {right:,} of {photos:,} photos. "
        f"The 95% interval is {low:.1f} to {high:.1f}.",
        markdown_table(["class", "right", "%"], each_class),
    ]
    if confused:
        parts.append(markdown_table(["class", "taken for", "photos"], confused))
    if refused := sum(count for _, answer, count in score.confused if answer is None):
        parts.append(f"An answer of `unknown` counts as wrong, and {refused:,} got it.")
    if score.strangers[1]:
        parts.append("{:,} of {:,} photos of other classes were answered `unknown`.".format(*score.strangers))
    if score.thresholds:
        parts += ["What each threshold does to these photos:", _thresholds(score)]
    return "\n\n".join([*parts, *_copies(score)])


def comparison_text(choices: Sequence[ScoredChoice]) -> str:
    """Returns a row for each choice, in the order given, with its paired gain over the first."""
    first = choices[0]

    def row(choice: ScoredChoice) -> list[str]:
        gain, (low, high) = choice.gain_over(first), choice.score.interval
        gain_text = f"{gain.points:+.1f} ({gain.interval[0]:+.1f} to {gain.interval[1]:+.1f})"
        return [
            *map(markdown_text, choice.settings.values()),
            f"{choice.score.accuracy:.1f} ({low:.1f} to {high:.1f})",
            "" if choice is first else gain_text,
            f"{choice.fit_seconds:.1f}",
            f"{choice.score_seconds:.1f}",
        ]

    titles = [*first.settings, "accuracy, %", "gain over the first", "seconds to fit", "seconds to score"]
    parts = [
        markdown_table(titles, map(row, choices)),
        f"Every row is scored on the same {first.score.counts[1]:,} photos, and the brackets hold 95% "
        "intervals. A gain whose interval includes 0 may be chance. The times include compiling, which "
        "later rows and later runs can partly reuse.",
    ]
    if first.score.thresholds:
        parts.append("An answer of `unknown` counts as wrong.")
        for choice in choices:
            title = markdown_text(", ".join(choice.settings.values()))
            parts += [f"What each threshold does with {title}:", _thresholds(choice.score)]
    return "\n\n".join([*parts, *_copies(first.score)])


def _thresholds(score: Score) -> str:
    photos, strangers = score.counts[1], score.strangers[1]
    titles = ["threshold", "refused", "errors that remain"]
    if strangers:
        titles.append("other classes refused")
    rows = [
        [
            "off" if outcome.threshold is None else str(outcome.threshold),
            _share(outcome.refused, photos),
            _share(outcome.errors, photos - outcome.refused),
            _share(outcome.strangers_refused, strangers),
        ][: len(titles)]
        for outcome in score.thresholds
    ]
    return markdown_table(titles, rows)


def _share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({part / whole:.1%})" if whole else "0 of 0"


def _copies(score: Score) -> Iterator[str]:
    if score.duplicates:
        yield f"WARNING: copies or near copies of support photos: {len(score.duplicates):,}."

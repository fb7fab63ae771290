"""Writes the HTML page of `fsljax predict --report`."""

import contextlib
import dataclasses
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized

from etils import epath
from PIL import ImageDraw

from fsljax.classifier.findings import Prediction, Review, Suggestion, Support
from fsljax.classifier.intervals import accuracy_interval
from fsljax.classifier.previews import jpeg, preview
from fsljax.data.dataset import Records
from fsljax.data.pixels.images import UnreadableImage, read
from fsljax.data.pixels.scale import Scale
from fsljax.data.survey import digest
from fsljax.report.gallery import ShortNames, card, gallery
from fsljax.report.page import Html, check_replaceable, image, table, tag, with_contents, write_page

_SIDE = 320  # The longer side of a picture, in pixels.
_MAX_PICTURES = 1000  # Later predictions show only names, so that a browser can still open the page.
_MAX_LARGE_SUPPORT = 300  # For the same reason, later support photos show only their thumbnails.
_MAX_FINDINGS = 200  # The limit applies to each kind of finding.
_PHOTOS_PER_SIDE = 2  # A confused pair shows this many photos of each class.
_MAX_CLASSES = 10  # The most classes that one sentence names, or that a table shows unfolded.
_LOW_ACCURACY = 90  # Below this percentage, the report suggests other settings.


@dataclasses.dataclass
class _SupportCards:
    """Makes a support photo's card. The picture comes from its file if that is unchanged."""

    photos: Support
    digests: Sequence[int]
    pixel_scale: Scale
    large: int = 0  # The number of pictures that have come from files.

    def __post_init__(self) -> None:
        self.short_name = ShortNames(self.photos.names)

    def __call__(self, row: int, *details: object) -> Html:
        name, class_name, picture = (
            self.photos.names[row],
            self.photos.class_names[row],
            self.photos.thumbnails[row],
        )
        if self.large < _MAX_LARGE_SUPPORT and os.path.isfile(name):
            with contextlib.suppress(UnreadableImage):
                if digest(content := read(name, name)) == self.digests[row]:
                    picture = jpeg(preview(content, name, _SIDE, self.pixel_scale))
                    self.large += 1
        return card(image(picture, class_name, "image/jpeg"), class_name, self.short_name(name), *details)


def write_report(
    path: epath.PathLike,
    settings: Mapping[str, object],
    photos: Support,
    digests: Sequence[int],
    review: Review,
    queries: Records,
    pixel_scale: Scale,
    predictions: Iterable[Prediction],
    suggestions: Sequence[Suggestion],
) -> None:
    """Writes the review of the support and the predictions, one for each query, as one page."""
    check_replaceable(path)
    facts = {**settings, "Classes": f"{len(review.tested):,}", "Support photos": f"{len(photos.names):,}"}
    cards = _SupportCards(photos, digests, pixel_scale)
    answers = sorted(enumerate(predictions), key=lambda item: (item[1].status == "ok", item[1].score))
    sections = [
        tag("h2", "What to do next"),
        tag(
            "ol",
            *(tag("li", step) for step in _steps(review, [answer for _, answer in answers], suggestions)),
        ),
        *_accuracy(photos, review),
        *(() if review.accuracy is None else _mistakes(cards, review)),
        *_findings("Duplicates", _duplicates(cards, review), review.duplicates),
        *(_suggestions(cards, queries, answers, suggestions) if suggestions else ()),
        *(_predictions(cards, queries, answers) if answers else ()),
    ]
    pairs = (tag("div", tag("dt", name), tag("dd", value)) for name, value in facts.items())
    write_page(path, "Classifier report", tag("dl", *pairs, class_="facts"), *with_contents(sections))


def _steps(review: Review, answers: Sequence[Prediction], suggestions: Sequence[Suggestion]) -> Iterator[str]:
    """Yields the advice for the section "What to do next"."""
    if review.suspects:
        yield f"Check the labels under “Likely mislabelled” ({len(review.suspects):,})."
    if review.duplicates:
        yield (
            f"Replace the copies and frames under “Duplicates” ({len(review.duplicates):,}) with new photos. "
            "They teach little, and were held out together with their originals."
        )
    if review.wanting:
        others = len(review.wanting) - _MAX_CLASSES
        names = ", ".join(review.wanting[:_MAX_CLASSES])
        if others > 0:
            names += f" and {others:,} other classes"
        yield f"Add photos of {names}. These have the fewest photos, or the most mistakes."
    if review.accuracy is None:
        yield "With so few photos, --quality best gains most. Try it, if you have not yet."
    elif review.accuracy < _LOW_ACCURACY:
        yield (
            f"The cross-validated accuracy is only {review.accuracy:.0f}%. More photos help most. "
            "If you have not yet, try --quality best, with --descriptions if the class names say little, or "
            "--method tune if the classes look alike or the images are unlike everyday photos. Choose among "
            "them on new photos, with fsljax score --quality fast,best or --method adapt,tune. "
            "Cross-validation on the support can rank them wrongly."
        )
    if review.confused:
        first, second, _ = review.confused[0]
        yield f"Compare {first} with {second} under “Confused pairs”. Add photos that show how they differ."
    if suggestions:
        yield "Label the images under “Label these next”, and add them to the support."
    if wrong := round(sum(1 - answer.score for answer in answers if answer.status == "ok")):
        yield f"Check the labels under “Predictions”. By their scores, expect about {wrong:,} to be wrong."
    yield "Label some photos from another day or place, and run the command fsljax score on them."


def _accuracy(photos: Support, review: Review) -> Iterator[Html]:
    yield tag("h2", "Cross-validated accuracy")
    if review.accuracy is None:
        yield tag(
            "p",
            "Not measured: no class has two different photos. So confusions and wrong labels were not ",
            "looked for, and the scores are rough.",
        )
        return
    correct, tested = map(sum, zip(*review.tested.values(), strict=True))
    low, high = accuracy_interval(correct, tested)
    yield tag(
        "p",
        tag("strong", f"{review.accuracy:.1f}%"),
        f" of {tested:,} support photos were classified correctly while held out. ",
        f"The 95% interval is {low:.1f} to {high:.1f}. ",
        "A class with only one picture is not tested. " if tested < len(photos.names) else "",
        "This holds only for photos like the support's: with ",
        "another camera, light or background, or other specimens, the accuracy may be far lower. ",
        "The figure and its interval are too optimistic if support photos share a scene, because a held-out ",
        "photo then has a close relative among the rest.",
    )
    if review.stand_in:
        yield tag(
            "p",
            f"This figure and the mistakes below are those of the method {review.stand_in} on the same ",
            "views, since yours is too slow to fit for each fold. To measure yours, use the command ",
            "fsljax score.",
        )
    sizes = Counter(photos.class_names)
    ranked = sorted(review.tested.items(), key=lambda item: item[1][0] / item[1][1] if item[1][1] else 2)
    rows = [(name, sizes[name], f"{right} of {count}" if count else "–") for name, (right, count) in ranked]
    each = table(("Class", "Photos", "Right"), rows)
    opened = {"open": ""} if len(rows) <= _MAX_CLASSES else {}
    yield tag("details", tag("summary", "Each class, weakest first"), each, **opened)


def _mistakes(cards: _SupportCards, review: Review) -> Iterator[Html]:
    # The likely mislabelled matter most, so they are the first to get large pictures.
    suspects = gallery(
        cards(row, f"Looks like {other} ({score:.0%}).")
        for row, other, score in review.suspects[:_MAX_FINDINGS]
    )
    yield from _findings("Confused pairs", _confused(cards, review), review.confused)
    yield from _findings("Likely mislabelled", [suspects], review.suspects)


def _confused(cards: _SupportCards, review: Review) -> Iterator[Html]:
    """Yields a heading for each confused pair, and the mistaken photos beside some of the other class."""
    photos, taken_for = cards.photos, dict(review.mistaken)
    rows_of = defaultdict[tuple[str, str], list[int]](list)  # By true class and held-out answer.
    for row, name in enumerate(photos.class_names):
        rows_of[name, taken_for.get(row, name)].append(row)
    for name, other, times in review.confused[:_MAX_FINDINGS]:
        mistaken = [cards(row, f"Taken for {other}.") for row in rows_of[name, other][:_PHOTOS_PER_SIDE]]
        examples = rows_of[other, other][:_PHOTOS_PER_SIDE] or [photos.class_names.index(other)]
        yield tag("h3", f"{name} was taken for {other} {'once' if times == 1 else f'{times:,} times'}")
        yield gallery([*mistaken, *map(cards, examples)])


def _duplicates(cards: _SupportCards, review: Review) -> Iterator[Html]:
    pairs = review.duplicates[:_MAX_FINDINGS]
    yield gallery(
        each for first, copy in pairs for each in (cards(first), cards(copy, "A copy of the one before."))
    )


def _findings(title: str, shown: Iterable[Html], found: Sized) -> Iterator[Html]:
    """Yields a section with `shown`, which shows the first few of the findings in `found`."""
    yield tag("h2", title)
    if len(found) > _MAX_FINDINGS:
        yield tag("p", f"The first {_MAX_FINDINGS} of {len(found):,}.")
    yield from shown if len(found) else [tag("p", "None found.")]


def _suggestions(
    cards: _SupportCards,
    queries: Records,
    answers: Sequence[tuple[int, Prediction]],
    suggestions: Sequence[Suggestion],
) -> Iterator[Html]:
    """Yields the section of the queries that are most worth labelling."""
    short_name = ShortNames(answer.path for _, answer in answers)
    by_path = {answer.path: (index, answer) for index, answer in answers}

    def cards_of(status: str) -> list[Html]:
        chosen = (by_path[each.path] for each in suggestions if each.status == status)
        return [
            card(_query(queries, index, answer, cards.pixel_scale), _verdict(answer), short_name(answer.path))
            for index, answer in chosen
        ]

    yield tag("h2", "Label these next")
    if known := cards_of("ok"):
        yield tag("p", "Each of these stands for other images whose answers are in doubt.")
        yield gallery(known)
    if unknown := cards_of("unknown"):
        yield tag("h3", "These look like none of the classes")
        yield gallery(unknown)


def _predictions(
    cards: _SupportCards, queries: Records, answers: Sequence[tuple[int, Prediction]]
) -> Iterator[Html]:
    """Yields the section of predictions. `answers` pairs each prediction with its query's index."""
    photos, short_name = cards.photos, ShortNames(answer.path for _, answer in answers)
    row_of = {name: row for row, name in enumerate(photos.names)}

    def query_card(index: int, answer: Prediction) -> Html:
        if answer.nearest is None:
            return card("", _verdict(answer), short_name(answer.path))
        row = row_of[answer.nearest]
        nearest = tag(
            "span",
            image(photos.thumbnails[row], photos.class_names[row], "image/jpeg"),
            tag("span", f"Nearest: {photos.class_names[row]}", cards.short_name(answer.nearest)),
            class_="beside",
        )
        picture = _query(queries, index, answer, cards.pixel_scale)
        runner_up = f"Runner-up: {_runner_up(answer)}" if _runner_up(answer) else ""
        return card(picture, _verdict(answer), short_name(answer.path), runner_up, nearest)

    statuses = Counter(answer.status for _, answer in answers)
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    more = ""
    if len(answers) > _MAX_PICTURES:
        more += f" Only the first {_MAX_PICTURES:,} have pictures."
    if "unknown" in statuses:
        more += " A score only compares the classes, so an unknown image may have a high one."
    yield tag("h2", "Predictions")
    yield tag("p", f"{counts}. The least confident come first.{more}")
    yield gallery(query_card(index, answer) for index, answer in answers[:_MAX_PICTURES])
    if rest := [answer for _, answer in answers[_MAX_PICTURES:]]:
        rows = ((short_name(answer.path), _verdict(answer), _runner_up(answer)) for answer in rest)
        yield table(("Query", "Answer", "Runner-up"), rows)


def _verdict(answer: Prediction) -> object:
    if not answer.ranking:
        return tag("em", "blank" if answer.status == "unknown" else "unreadable")
    best = f"{answer.ranking[0][0]} ({answer.score:.0%})"
    return best if answer.label else tag("em", f"unknown, or else {best}")


def _runner_up(answer: Prediction) -> str:
    return "".join(f"{name} ({score:.0%})" for name, score in answer.ranking[1:2])


def _query(queries: Records, index: int, answer: Prediction, pixel_scale: Scale) -> Html | str:
    """Returns a query's picture, with the view that counted most outlined unless that is all of it."""
    try:
        picture = preview(queries[index], answer.path, _SIDE, pixel_scale)
    except UnreadableImage:  # The file has gone since it was classified.
        return ""
    if answer.crop and answer.crop != (0, 0, 1, 1):
        corners = [edge * (side - 1) for edge, side in zip(answer.crop, picture.size * 2, strict=True)]
        for colour, width in ("black", 3), ("yellow", 2):
            ImageDraw.Draw(picture).rectangle(corners, outline=colour, width=width)
    return image(jpeg(picture), "query", "image/jpeg")

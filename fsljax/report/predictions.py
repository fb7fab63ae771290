"""Writes the HTML page of `fsljax predict --report`."""

import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized

from etils import epath
from PIL import Image, ImageDraw

from fsljax.classifier.findings import Prediction, Review, Support
from fsljax.classifier.photos import thumbnail
from fsljax.data.dataset import Records
from fsljax.data.pixels.images import UnreadableImage, decode
from fsljax.data.pixels.scale import Scale
from fsljax.report.page import Html, check_replaceable, image, join, table, tag, write_page

QueryDecoder = Callable[[int, str], Image.Image]  # Decodes the query with this index and name.

_MAX_PICTURES = 1000  # Later predictions show only names, so that a browser can still open the page.
_MAX_FINDINGS = 200  # The limit applies to each kind of finding.
_PHOTOS_PER_SIDE = 3  # A confused pair shows this many photos of each class.
_MAX_CLASSES = 10  # The most classes that one sentence names, or that a table shows unfolded.


def write_report(
    path: epath.PathLike,
    settings: Mapping[str, object],
    photos: Support,
    review: Review,
    queries: Records,
    pixel_scale: Scale,
    predictions: Iterable[Prediction],
) -> None:
    """Writes the review of the support and the predictions, one for each query, as one page."""
    check_replaceable(path)
    facts = {**settings, "Classes": f"{len(review.tested):,}", "Support photos": f"{len(photos.names):,}"}
    duplicates = [
        (_photo(photos, a), _photo(photos, b), " and ".join(sorted({photos.class_names[i] for i in (a, b)})))
        for a, b in review.duplicates[:_MAX_FINDINGS]
    ]
    answers = sorted(enumerate(predictions), key=lambda item: (item[1].status == "ok", item[1].score))
    write_page(
        path,
        "Classifier report",
        table(facts, [facts.values()]),
        tag("h2", "What to do next"),
        tag("ol", *(tag("li", step) for step in _steps(review, [answer for _, answer in answers]))),
        *_accuracy(photos, review),
        *(() if review.accuracy is None else _mistakes(photos, review)),
        *_findings("Duplicates", ("Photo", "Copy", "In"), duplicates, review.duplicates),
        *_predictions(photos, lambda i, name: decode(queries[i], name, 1, pixel_scale), answers),
    )


def _steps(review: Review, answers: Sequence[Prediction]) -> Iterator[str]:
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
    if review.confused:
        first, second, _ = review.confused[0]
        yield f"Compare {first} with {second} under “Confused pairs”. Add photos that show how they differ."
    if wrong := round(sum(1 - answer.score for answer in answers if answer.status == "ok")):
        yield (
            f"Check the labels under “Predictions”, from the top. By their scores, expect about {wrong:,} to "
            "be wrong in all. Add those that you correct to the support."
        )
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
    tested = sum(count for _, count in review.tested.values())
    yield tag(
        "p",
        tag("strong", f"{review.accuracy:.1f}%"),
        f" of {tested:,} support photos were classified correctly while held out. ",
        "A class with only one picture is not tested. " if tested < len(photos.names) else "",
        "This holds only for photos like the support's: with ",
        "another camera, light or background, or other specimens, the accuracy may be far lower.",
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


def _mistakes(photos: Support, review: Review) -> Iterator[Html]:
    header = "Class", "Taken for", "Times", "The photos", "Photos of that other class"
    yield from _findings("Confused pairs", header, list(_confused(photos, review)), review.confused)
    suspects = [
        (_photo(photos, row), photos.class_names[row], other, f"{score:.2f}")
        for row, other, score in review.suspects[:_MAX_FINDINGS]
    ]
    yield from _findings(
        "Likely mislabelled", ("Photo", "Label", "Looks like", "Score"), suspects, review.suspects
    )


def _confused(photos: Support, review: Review) -> Iterator[tuple[object, ...]]:
    """Yields a row for each confused pair, with the misclassified photos beside those of the other class."""
    taken_for = dict(review.mistaken)
    rows_of = defaultdict[tuple[str, str], list[int]](list)  # By true class and held-out answer.
    for row, name in enumerate(photos.class_names):
        rows_of[name, taken_for.get(row, name)].append(row)
    for name, other, times in review.confused[:_MAX_FINDINGS]:
        sides = rows_of[name, other], rows_of[other, other] or [photos.class_names.index(other)]
        pictures = (
            tag("div", *(_photo(photos, row) for row in rows[:_PHOTOS_PER_SIDE]), class_="row")
            for rows in sides
        )
        yield name, other, times, *pictures


def _findings(
    title: str, header: Sequence[str], rows: Sequence[Sequence[object]], found: Sized
) -> Iterator[Html]:
    """Yields a section with a table of `rows`, which show the first few of the findings in `found`."""
    yield tag("h2", title)
    if len(found) > len(rows):
        yield tag("p", f"The first {len(rows)} of {len(found):,}.")
    yield table(header, rows) if rows else tag("p", "None found.")


def _predictions(
    photos: Support, queries: QueryDecoder, answers: Sequence[tuple[int, Prediction]]
) -> Iterator[Html]:
    """Yields the section of predictions. `answers` pairs each prediction with its query's index."""
    row_of = {name: row for row, name in enumerate(photos.names)}

    def cells(index: int, answer: Prediction, pictured: bool) -> tuple[object, ...]:
        if answer.nearest is None:
            return answer.path, tag("em", "blank" if answer.status == "unknown" else "unreadable"), "", "", ""
        (best, _), *others = answer.ranking
        return (
            _query(queries, index, answer) if pictured else answer.path,
            answer.label or tag("em", f"unknown (or else {best})"),
            f"{answer.score:.2f}",
            f"{others[0][0]} ({others[0][1]:.2f})" if others else "",
            _photo(photos, row_of[answer.nearest]) if pictured else answer.nearest,
        )

    if answers:
        statuses = Counter(answer.status for _, answer in answers)
        counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
        more = ""
        if len(answers) > _MAX_PICTURES:
            more += f" Only the first {_MAX_PICTURES:,} have pictures."
        if "unknown" in statuses:
            more += " A score only compares the classes, so an unknown image may have a high one."
        header = "Query, and the part seen", "Answer", "Score", "Runner-up", "Most similar support photo"
        yield join([tag("h2", "Predictions"), tag("p", f"{counts}. The least confident come first.{more}")])
        rows = (cells(index, answer, rank < _MAX_PICTURES) for rank, (index, answer) in enumerate(answers))
        yield table(header, rows)


def _photo(photos: Support, row: int) -> Html:
    picture = image(photos.thumbnails[row], photos.class_names[row], "image/jpeg")
    return tag("figure", picture, tag("figcaption", photos.names[row]))


def _query(queries: QueryDecoder, index: int, answer: Prediction) -> Html:
    """Returns a query's thumbnail, with the view that counted most outlined."""
    try:
        picture = Image.open(io.BytesIO(thumbnail(queries(index, answer.path))))
    except UnreadableImage:  # The file has gone since it was classified.
        return join([answer.path])
    if answer.crop:
        corners = [edge * (side - 1) for edge, side in zip(answer.crop, picture.size * 2, strict=True)]
        for colour, width in ("black", 3), ("yellow", 2):
            ImageDraw.Draw(picture).rectangle(corners, outline=colour, width=width)
    return tag("figure", image(picture, "query"), tag("figcaption", answer.path))

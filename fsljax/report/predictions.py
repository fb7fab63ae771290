"""The page that `fsljax predict --report` writes."""

import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath
from PIL import Image, ImageDraw

from fsljax.data.dataset import Records
from fsljax.data.images import UnreadableImage, decode
from fsljax.report.findings import Prediction, Review, Support
from fsljax.report.page import Html, check_replaceable, image, join, table, tag, write_page

Opener = Callable[[int, str], Image.Image]

THUMBNAIL = 128  # Pixels on the longer side.
_PICTURED = 1000  # Later predictions have names only, so that a browser can still open the page.
_LISTED = 200  # Of each kind of finding.


def write_report(
    path: epath.PathLike,
    settings: Mapping[str, object],
    photos: Support,
    review: Review,
    queries: Records,
    pixel_scale: Mapping[str, Any],
    predictions: Iterable[Prediction],
) -> None:
    check_replaceable(path)
    facts = {**settings, "Classes": f"{len(review.tested):,}", "Support photos": f"{len(photos.names):,}"}
    suspects = [
        (_photo(photos, row), photos.class_names[row], other, f"{score:.2f}")
        for row, other, score in review.suspects[:_LISTED]
    ]
    duplicates = [
        (_photo(photos, a), _photo(photos, b), " and ".join(sorted({photos.class_names[i] for i in (a, b)})))
        for a, b in review.duplicates[:_LISTED]
    ]
    write_page(
        path,
        "Classifier report",
        table(facts, [facts.values()]),
        *_accuracy(photos, review),
        *_findings(
            "Confused pairs", ("Class", "Taken for", "Photos"), review.confused[:_LISTED], review.confused
        ),
        *_findings(
            "Likely mislabelled", ("Photo", "Label", "Looks like", "Score"), suspects, review.suspects
        ),
        *_findings("Duplicates", ("Photo", "Copy", "In"), duplicates, review.duplicates),
        *_predictions(photos, lambda i, name: decode(queries[i], name, 1, pixel_scale), predictions),
    )


def thumbnail(image: Image.Image) -> bytes:
    scale = THUMBNAIL / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    image.resize(size, reducing_gap=3).save(buffer := io.BytesIO(), "JPEG", quality=80)
    return buffer.getvalue()


def _accuracy(photos: Support, review: Review) -> Iterator[Html]:
    yield tag("h2", "Cross-validated accuracy")
    if review.accuracy is None:
        yield tag("p", "Not measured: no class has two different photos.")
        return
    tested = sum(count for _, count in review.tested.values())
    yield tag(
        "p",
        tag("strong", f"{review.accuracy:.1f}%"),
        f" of {tested:,} support photos were classified correctly while held out. ",
        "The only photo of a class is not tested.",
    )
    sizes = Counter(photos.class_names)
    ranked = sorted(review.tested.items(), key=lambda item: item[1][0] / item[1][1] if item[1][1] else 2)
    rows = [(name, sizes[name], f"{right} of {count}" if count else "–") for name, (right, count) in ranked]
    yield tag(
        "details", tag("summary", "Each class, weakest first"), table(("Class", "Photos", "Right"), rows)
    )


def _findings(title: str, header: Sequence[str], rows: Sequence[Any], found: Sequence[Any]) -> Iterator[Html]:
    yield tag("h2", title)
    if len(found) > len(rows):
        yield tag("p", f"The first {len(rows)} of {len(found):,}.")
    yield table(header, rows) if rows else tag("p", "None found.")


def _predictions(photos: Support, queries: Opener, predictions: Iterable[Prediction]) -> Iterator[Html]:
    row_of = {name: row for row, name in enumerate(photos.names)}
    statuses: Counter[str] = Counter()

    def cells(index: int, answer: Prediction) -> tuple[object, ...]:
        statuses[answer.status] += 1
        if answer.nearest is None:
            return answer.path, tag("em", "blank" if answer.status == "unknown" else "unreadable"), "", "", ""
        row, pictured = row_of[answer.nearest], index < _PICTURED
        (best, _), *others = answer.ranking
        return (
            _query(queries, index, answer) if pictured else answer.path,
            answer.label or tag("em", f"none of these (nearest: {best})"),
            f"{answer.score:.2f}",
            f"{others[0][0]} ({others[0][1]:.2f})" if others else "",
            _photo(photos, row) if pictured else answer.nearest,
        )

    header = "Query and deciding crop", "Answer", "Score", "Runner-up", "Nearest support photo"
    listing = table(header, (cells(index, answer) for index, answer in enumerate(predictions)))
    if statuses:
        counts = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
        more = f" Only the first {_PICTURED:,} have pictures." * (statuses.total() > _PICTURED)
        yield join([tag("h2", "Predictions"), tag("p", f"{counts}.{more}"), listing])


def _photo(photos: Support, row: int) -> Html:
    picture = image(photos.thumbnails[row], photos.class_names[row], "image/jpeg")
    return tag("figure", picture, tag("figcaption", photos.names[row]))


def _query(queries: Opener, index: int, answer: Prediction) -> Html:
    try:
        picture = Image.open(io.BytesIO(thumbnail(queries(index, answer.path))))
    except UnreadableImage:  # It has gone since it was answered.
        return join([answer.path])
    if answer.crop:
        corners = [edge * (side - 1) for edge, side in zip(answer.crop, picture.size * 2, strict=True)]
        for colour, width in ("black", 3), ("yellow", 2):
            ImageDraw.Draw(picture).rectangle(corners, outline=colour, width=width)
    return tag("figure", image(picture, "query"), tag("figcaption", answer.path))

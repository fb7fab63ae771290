"""Checks for signs that the classes that were read are not the ones that the user meant."""

import dataclasses
import html
import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from fsljax.core.text import abbreviate, path_key
from fsljax.data.dataset import Dataset, ImageSet
from fsljax.data.labels.cell_table import is_number
from fsljax.data.layout import Layout

logger = logging.getLogger(__name__)

ONE_LABEL = "An image cannot have several labels. Give --skip-multi-label to leave such images out."
_PLACEHOLDER = r"nan|#?n/?a|null|inf(inity)?|\?|-1?|#[a-z/0]+[!?]"
_SAMPLE = 20_000  # This many file names of each split are searched for masks and thumbnails.
_DERIVED = re.compile(
    r"(?<![a-z])(masks?|seg|segmentations?|gt|trimaps?|thumbs?|thumbnails?|previews?)(?![a-z])|-\d+x\d+\.\w+$"
)


def check_labels(labels: Mapping[str, str], layout: Layout) -> None:
    """Raises an error for labels that look mistyped, unless the user has named the label column.

    It looks for placeholders such as `NaN`, a mistyped number, several labels in one cell, and two spellings
    of one label. `labels` maps each label to the location of its first occurrence, for the message.
    """
    several = multi_labels(labels)
    if layout.label_column:
        if several:
            logger.warning("%s: taking %r for one class. %s", labels[several[0]], several[0], ONE_LABEL)
        return
    keep = "If these are the classes that you mean, name their column with --label-column."
    if missing := [label for label in labels if re.fullmatch(_PLACEHOLDER, label.casefold())]:
        where = labels[missing[0]]
        layout.raise_if_ambiguous(
            f"{where}: {missing[0]!r} seems to stand for a missing label. Fix or remove the entry. {keep}"
        )
    if broken := [label for label in labels if re.search(r"[\0-\x1f]", label)]:
        layout.raise_if_ambiguous(
            f"{labels[broken[0]]}: the label {broken[0][:60]!r} holds a line break or another control "
            f"character. Remove it, or close the cell's quotes. {keep}"
        )
    worded = [label for label in labels if not is_number(label)]
    if len(worded) == 1 and len(labels) > 3 and re.search(r"\d", worded[0]):
        layout.raise_if_ambiguous(
            f"{labels[worded[0]]}: {worded[0]!r} is not a number, as the other labels are. {keep}"
        )
    if several:
        layout.raise_if_ambiguous(
            f"{labels[several[0]]}: some images seem to have several labels, such as {several[0]!r}. "
            f"Give --skip-multi-label to leave them out. {keep}"
        )
    if alike := _similar_labels(labels):
        first, second = alike[0][:2]
        layout.raise_if_ambiguous(
            f"{labels[second]}: the labels {first!r} and {second!r} differ only in letter case, spacing, "
            f"markup, a full stop or zeros. Spell each class in one way. {keep}"
        )


def plain_numbers(labels: Collection[str], layout: Layout) -> dict[str, str]:
    """Maps `3.0` or `3E+00` to `3`, if all the labels are different whole numbers that are written so.

    Spreadsheets and pandas write class numbers like that. Labels that a classifier already has are kept.
    """
    if layout.original_rules or set(labels) & set(layout.known_classes or ()):
        return {}
    if not all(re.fullmatch(r"\d{1,9}(\.0{1,2}|\.0{4,}|(\.\d+)?[eE]\+?0?\d)", label) for label in labels):
        return {}
    numbers = {label: float(label) for label in labels}
    if len(set(numbers.values())) < len(numbers) or not all(map(float.is_integer, numbers.values())):
        return {}
    return {label: str(int(number)) for label, number in numbers.items()}


def warn_of_skipped(images: Sequence[str]) -> None:
    """Says which images `--skip-multi-label` has left out."""
    logger.warning(
        "Leaving out %s images with several labels: %s.", f"{len(images):,}", abbreviate(images, 3)
    )


def in_one_spelling(dataset: Dataset) -> Dataset:
    """Merges classes whose names differ only in Unicode normalisation, as between macOS and Linux."""
    spellings = Counter(map(path_key, _classes(dataset)))

    def merged(images: ImageSet) -> ImageSet:
        classes = [path_key(name) if spellings[path_key(name)] > 1 else name for name in images.classes]
        same = classes == list(images.classes)
        return images if same else ImageSet.joined([dataclasses.replace(images, classes=classes)])

    return dataclasses.replace(
        dataset, splits={split: merged(each) for split, each in dataset.splits.items()}
    )


def warn(dataset: Dataset) -> None:
    """Warns of classes with nearly the same name, and of images that seem to be masks or thumbnails."""
    if alike := [" and ".join(map(repr, group)) for group in _similar_labels(_classes(dataset))]:
        message = "Some classes in %s differ only in letter case, spacing, a full stop or zeros: %s."
        logger.warning(message, dataset.path, abbreviate(alike, 3))
    if derived := [name for images in dataset.splits.values() for name in _masks_and_thumbnails(images)]:
        message = (
            "Some images in %s seem to be masks or thumbnails, yet count as examples: %s. Move them out."
        )
        logger.warning(message, dataset.path, abbreviate(derived, 3))


def _classes(dataset: Dataset) -> list[str]:
    return sorted({name for images in dataset.splits.values() for name in images.classes})


def _similar_labels(labels: Collection[str]) -> list[list[str]]:
    """Returns the groups of labels that differ only in letter case, spacing, markup, a full stop or zeros."""
    groups: dict[float | str, list[str]] = defaultdict(list)
    for label in labels:
        plain = unicodedata.normalize("NFKC", html.unescape(re.sub(r"</?[a-z]+>", "", label)))
        if re.fullmatch(r"\d{1,15}([.,]0*)?", plain):
            groups[float(plain.replace(",", "."))].append(label)
        elif len(label) > 1:  # In an alphabet, `a` and `A` are two classes.
            groups[re.sub(r"[\s_\0]+", " ", plain.casefold()).strip(" .*")].append(label)
    return [group for group in groups.values() if len(group) > 1]


def multi_labels(labels: Collection[str]) -> list[str]:
    """Returns the labels that look like lists of several labels.

    A space, comma or slash makes a list only if every part is a label too, so `blue jay` is normally one
    label.
    """

    def is_list(label: str) -> bool:
        cuts = [{part.strip() for part in re.split(gap, label)} for gap in (r"[,/+&]| and ", " ")]
        return bool(re.search(r"[;|].|^[\[(].*,", label)) or any(len(c) > 1 and c <= known for c in cuts)

    known = set(labels)
    return list(filter(is_list, labels))


def _masks_and_thumbnails(images: ImageSet) -> list[str]:
    """Returns the names of images that seem to be derived from other images.

    These are the images with a word such as `mask` in their path. Failing that, they are the images named
    after another image, if those are more than a tenth of the set.
    """
    names = images.names[:_SAMPLE]
    about_masks = {n for n, name in enumerate(images.classes) if _DERIVED.search(name.lower().split("/")[0])}
    by_keyword = [
        name
        for name, label in zip(names, images.labels.tolist(), strict=False)
        if _DERIVED.search(name.lower()) and label not in about_masks
    ]
    if 0 < len(by_keyword) < len(names):
        return by_keyword
    stems = Counter(os.path.splitext(name)[0] for name in names)

    def is_twin(stem: str) -> bool:
        shorter = {re.sub(r"[-_ .][a-z]+$", "", stem), re.sub(r"(?<=/)[a-z]+[-_ .](?=[^/]+$)", "", stem)}
        return stems[stem] > 1 or any(other in stems for other in shorter - {stem})

    twins = [name for name in names if is_twin(os.path.splitext(name)[0])]
    return twins if len(twins) > len(names) / 10 else []

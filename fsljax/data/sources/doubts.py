"""Signs that the classes which were read are not the ones that were meant."""

import dataclasses
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from fsljax.data.dataset import Dataset, ImageSet
from fsljax.data.layout import Layout
from fsljax.data.sources.naming import some
from fsljax.data.tables import path_key

logger = logging.getLogger(__name__)

_PLACEHOLDERS = {"nan", "n/a", "#n/a", "na", "null", "?", "-", "-1"}
_DERIVED = re.compile(
    r"(?<![a-z])(masks?|seg|segmentations?|gt|trimaps?|thumbs?|thumbnails?|previews?)(?![a-z])|-\d+x\d+\.\w+$"
)


def check_labels(labels: Mapping[str, str], layout: Layout) -> None:
    """Stops at what people mistype in a table. `labels` gives the place where each first stands."""
    if layout.label_column:
        return
    keep = "If these are the classes that you mean, name their column with --label-column."
    if missing := [label for label in labels if label.casefold() in _PLACEHOLDERS]:
        where = labels[missing[0]]
        layout.ask(
            f"{where}: {missing[0]!r} seems to stand for a missing label. Fix or remove the entry. {keep}"
        )
    if several := _several(labels):
        layout.ask(
            f"{labels[several[0]]}: some images seem to have several labels, such as {several[0]!r}. "
            f"Each image must have one. {keep}"
        )
    if alike := _alike(labels):
        first, second = alike[0][:2]
        layout.ask(
            f"{labels[second]}: the labels {first!r} and {second!r} differ only in letter case, spacing, "
            f"a full stop or zeros. Spell each class in one way. {keep}"
        )


def in_one_spelling(dataset: Dataset) -> Dataset:
    """Makes one class of those that differ only in how Unicode spells them, as macOS and Linux do."""
    spellings = Counter(map(path_key, _classes(dataset)))

    def merged(images: ImageSet) -> ImageSet:
        classes = [path_key(name) if spellings[path_key(name)] > 1 else name for name in images.classes]
        same = classes == list(images.classes)
        return images if same else ImageSet.joined([dataclasses.replace(images, classes=classes)])

    return dataclasses.replace(
        dataset, splits={split: merged(each) for split, each in dataset.splits.items()}
    )


def warn(dataset: Dataset) -> None:
    if alike := [" and ".join(map(repr, group)) for group in _alike(_classes(dataset))]:
        message = "Some classes in %s differ only in letter case, spacing, a full stop or zeros: %s."
        logger.warning(message, dataset.path, some(alike, 3))
    if derived := [name for images in dataset.splits.values() for name in _derived(images)]:
        message = (
            "Some images in %s seem to be masks or thumbnails, yet count as examples: %s. Move them out."
        )
        logger.warning(message, dataset.path, some(derived, 3))


def _classes(dataset: Dataset) -> list[str]:
    return sorted({name for images in dataset.splits.values() for name in images.classes})


def _alike(labels: Collection[str]) -> list[list[str]]:
    groups = defaultdict(list)
    for label in labels:
        if number := re.fullmatch(r"0*(\d+)([.,]0*)?", label):
            groups[number[1]].append(label)
        elif len(label) > 1:  # In an alphabet, `a` and `A` are two classes.
            groups[re.sub(r"[\s_]+", " ", label.casefold()).strip(" .")].append(label)
    return [group for group in groups.values() if len(group) > 1]


def _several(labels: Collection[str]) -> list[str]:
    """Labels that are lists of others. A space, comma or slash alone proves nothing, as in `blue jay`."""

    def parts(label: str, separators: str) -> list[str]:
        return [part for cut in re.split(separators, label) if (part := cut.strip(" []()'\""))]

    def is_list(label: str) -> bool:
        if len(listed := parts(label, "[;|,]" if label.startswith("[") else "[;|]")) > 1:
            return label.startswith("[") or not alone.isdisjoint(listed)
        splits = parts(label, r"[,/+&]| and "), parts(label, " ")
        return any(len(set(listed)) > 1 and alone.issuperset(listed) for listed in splits)

    alone = {label.strip(" []()'\"") for label in labels}
    return list(filter(is_list, labels))


def _derived(images: ImageSet) -> list[str]:
    """Not where the word is in the class's own name, or in every image's."""
    found = [
        name
        for name, label in zip(images.names, images.labels.tolist(), strict=True)
        if _DERIVED.search(name.lower())
        and not _DERIVED.search(images.classes[label].lower().partition("/")[0])
    ]
    return found if len(found) < len(images) else []

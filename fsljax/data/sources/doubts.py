"""Signs that the classes which were read are not the ones that were meant."""

import dataclasses
import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from fsljax.data.dataset import Dataset, ImageSet
from fsljax.data.layout import Layout
from fsljax.data.sources.columns import is_number
from fsljax.data.sources.naming import some
from fsljax.data.tables import path_key

logger = logging.getLogger(__name__)

_PLACEHOLDER = r"nan|#?n/?a|null|inf(inity)?|\?|-1?|#[a-z/0]+[!?]"
_SAMPLE = 20_000  # Names of a split that are searched for masks and thumbnails.
_DERIVED = re.compile(
    r"(?<![a-z])(masks?|seg|segmentations?|gt|trimaps?|thumbs?|thumbnails?|previews?)(?![a-z])|-\d+x\d+\.\w+$"
)


def check_labels(labels: Mapping[str, str], layout: Layout) -> None:
    """Stops at what people mistype in a table. `labels` gives the place where each first stands."""
    if layout.label_column:
        return
    keep = "If these are the classes that you mean, name their column with --label-column."
    if missing := [label for label in labels if re.fullmatch(_PLACEHOLDER, label.casefold())]:
        where = labels[missing[0]]
        layout.ask(
            f"{where}: {missing[0]!r} seems to stand for a missing label. Fix or remove the entry. {keep}"
        )
    worded = [label for label in labels if not is_number(label)]
    if len(worded) == 1 and len(labels) > 3 and re.search(r"\d", worded[0]):
        layout.ask(f"{labels[worded[0]]}: {worded[0]!r} is not a number, as the other labels are. {keep}")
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
    groups: dict[float | str, list[str]] = defaultdict(list)
    for label in labels:
        plain = unicodedata.normalize("NFKC", label)
        if re.fullmatch(r"\d{1,15}([.,]0*)?", plain):
            groups[float(plain.replace(",", "."))].append(label)
        elif len(label) > 1:  # In an alphabet, `a` and `A` are two classes.
            groups[re.sub(r"[\s_\0]+", " ", plain.casefold()).strip(" .*")].append(label)
    return [group for group in groups.values() if len(group) > 1]


def _several(labels: Collection[str]) -> list[str]:
    """A space, comma or slash makes a list only between other labels: `blue jay` is one."""

    def is_list(label: str) -> bool:
        cuts = [{part.strip() for part in re.split(gap, label)} for gap in (r"[,/+&]| and ", " ")]
        return bool(re.search(r"[;|].|^[\[(].*,", label)) or any(len(c) > 1 and c <= alone for c in cuts)

    alone = set(labels)
    return list(filter(is_list, labels))


def _derived(images: ImageSet) -> list[str]:
    """Those that say so in their names, or that are many and each named after another image."""
    names = images.names[:_SAMPLE]
    about_masks = {n for n, name in enumerate(images.classes) if _DERIVED.search(name.lower().split("/")[0])}
    said = [
        name
        for name, label in zip(names, images.labels.tolist(), strict=False)
        if _DERIVED.search(name.lower()) and label not in about_masks
    ]
    if 0 < len(said) < len(names):
        return said
    stems = Counter(os.path.splitext(name)[0] for name in names)

    def is_twin(stem: str) -> bool:
        shorter = {re.sub(r"[-_ .][a-z]+$", "", stem), re.sub(r"(?<=/)[a-z]+[-_ .](?=[^/]+$)", "", stem)}
        return stems[stem] > 1 or any(other in stems for other in shorter - {stem})

    twins = [name for name in names if is_twin(os.path.splitext(name)[0])]
    return twins if len(twins) > len(names) / 10 else []

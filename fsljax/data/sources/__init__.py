"""Opens a data set by trying the reader of each storage format in turn."""

import dataclasses
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.data.boxes import BOXES_FILE
from fsljax.data.dataset import WHOLE, Dataset, ImageSet
from fsljax.data.layout import NONE, Layout
from fsljax.data.pixels.images import SUFFIXES
from fsljax.data.sources import arrays, cub, doubts, filenames, folders, lists, packed, parquet, tfds, unused
from fsljax.data.sources.naming import are_containers, split_named

logger = logging.getLogger(__name__)

# A reader takes the root folder, and also `layout` if it has such a parameter. It returns None if the folder
# is not in its format. The first result is used, and a folder that no reader accepts goes to `_read_any`.
READERS: Sequence[Callable[..., Dataset | None]] = (packed.read, tfds.read, arrays.read, lists.read, cub.read)


def open_dataset(data: str, layout: Layout | None = None) -> Dataset:
    """Lists a data set's images and classes, without decoding the images.

    `data` is a folder, a Parquet file, `tfds:NAME` or `scenes`. `layout` says where the labels are, if that
    cannot be inferred from the files.
    """
    layout = layout or Layout()
    dataset = doubts.in_one_spelling(_read(data, layout))
    if layout.pool_splits and WHOLE not in dataset.splits:
        whole = ImageSet.joined(list(dataset.splits.values()))
        dataset = dataclasses.replace(dataset, layout=f"{dataset.layout}, pooled", splits={WHOLE: whole})
    doubts.warn(dataset)
    return dataset


def _read(data: str, layout: Layout) -> Dataset:
    if data.partition(":")[0] == "scenes":
        from fsljax.data.sources import scenes

        return scenes.read(data)
    if data.startswith("tfds:"):
        return tfds.read_named(data.removeprefix("tfds:"))
    if not data or not storage.exists(given := storage.locate(data)):
        raise UserError(f"There is no folder {data!r}. Give a data set's folder, tfds:NAME or scenes.")
    if not storage.is_dir(given):
        if given.suffix.lower() == ".parquet":
            dataset = parquet.read(given.parent, [given.name], layout)
            if dataset:
                return dataset
        raise UserError(f"{data} is a file. Give the data set's folder. {unused.advice(given)}".strip())
    if layout.class_pattern:
        return filenames.read(folders.scan(given), layout.class_pattern)
    if layout.labels not in ("", NONE):
        return lists.read_named(folders.scan(given), layout)
    for root in _unwrap(given):
        for reader in READERS if layout.labels != NONE else ():
            options = {"layout": layout} if "layout" in inspect.signature(reader).parameters else {}
            if dataset := reader(root, **options):
                return dataset
    return _read_any(folders.scan(given), root, layout)


def _read_any(tree: folders.Tree, root: epath.Path, layout: Layout) -> Dataset:
    """Reads the class folders under `root` if there are any, and otherwise any table that holds labels."""
    reasons: dict[str, str] = {}  # Why each table that was opened is not used.
    if layout.labels != NONE:
        if not tree.names_classes() and (dataset := parquet.read_among(tree, layout)):
            return dataset
        if any(tree.values()) and (dataset := lists.read_any(tree, layout, reasons)):
            return dataset
    unread = "".join(f"\n{note}" for note in unused.notes(tree, reasons))
    if not any(tree.values()):
        raise UserError(
            f"Found no images in {tree.root}. Expected a folder of images for each class.{unread}"
        )
    if not tree.names_classes() and not layout.class_level:
        _ask_for_classes(tree, layout, unread)
    if layout.image_column or layout.label_column not in ("", NONE):
        logger.warning("Ignoring the columns that were named, since no table in %s is read.", tree.root)
    dataset = folders.read(tree.below(root), layout)
    unused.warn(tree, reasons)
    return dataset


def _ask_for_classes(tree: folders.Tree, layout: Layout, unread: str) -> None:
    """Asks where the labels are, for images whose folders do not name classes.

    Images in a single folder are accepted as one class only if nothing suggests another labelling.
    """
    patterns = "".join(f"\n{advice}" for advice in filenames.suggestions(tree))
    first, *others = (parts for parts, files in tree.items() if files)
    one_class = not others and not are_containers(first[-1:])
    if patterns or unused.may_hold_labels(tree) or not one_class:
        possible = (one_class or others) and not any(map(split_named, first))
        as_they_are = " If the folders are the classes, give --class-level 1." if possible else ""
        layout.raise_if_ambiguous(
            f"{tree.root} has images but no class folders.{unread}{patterns}\nGive each class a folder, or "
            f"name a table of file names and labels with --labels FILE.{as_they_are}"
        )


def _unwrap(root: epath.Path) -> Iterator[epath.Path]:
    """Yields `root`, then each of the single nested folders that unpacking an archive leaves inside it."""
    for _ in range(4):
        yield root
        inside, files = folders.entries(root)
        if len(inside) != 1 or split_named(inside[0]) or BOXES_FILE in files:
            return
        root /= inside[0]
        if any(file.lower().endswith(SUFFIXES) for file in folders.entries(root)[1]):
            return

"""Opens a data set by trying the reader of each storage format in turn."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.data import published, unlabelled
from fsljax.data.dataset import WHOLE, Dataset, ImageSet
from fsljax.data.labels import ignored_files, label_checks, label_files
from fsljax.data.layout import NONE, Layout
from fsljax.data.naming import are_containers, split_named
from fsljax.data.sources import arrays, cifar, cub, filenames, folders, nesting, packed, parquet, tfds
from fsljax.data.tree import Tree, scan

logger = logging.getLogger(__name__)

# The readers of formats that describe themselves. Each takes the root folder, and returns None if the folder
# is not in its format. They are tried first, in order. To add a format, append its reader.
READERS: list[Callable[[epath.Path], Dataset | None]] = [packed.read, tfds.read]
# The readers that are tried next. They share one scan of the folder, and follow the user's `Layout`.
_TREE_READERS: Sequence[Callable[[Tree, Layout], Dataset | None]] = (
    arrays.read,
    label_files.read_splits,
    cub.read,
    cifar.read,
)


def open_dataset(data: str, layout: Layout | None = None) -> Dataset:
    """Lists a data set's images and classes, without decoding the images.

    `data` is a folder, a Parquet file, `tfds:NAME` or `scenes`. `layout` says where the labels are, if that
    cannot be inferred from the files.
    """
    layout = layout or Layout()
    dataset = label_checks.in_one_spelling(cub.with_species_names(_read(data, layout), layout))
    if layout.pool_splits and WHOLE not in dataset.splits:
        whole = ImageSet.joined(list(dataset.splits.values()))
        dataset = dataclasses.replace(dataset, layout=f"{dataset.layout}, pooled", splits={WHOLE: whole})
    label_checks.warn(dataset)
    return dataset


def _read(data: str, layout: Layout) -> Dataset:
    if data.partition(":")[0] == "scenes":
        from fsljax.data.sources import scenes

        return scenes.read(data)
    if data.startswith("tfds:"):
        return tfds.read_named(data.removeprefix("tfds:"))
    if not data or not storage.exists(given := storage.locate(data)):
        advice = published.how_to_get(data) or "Give a data set's folder, tfds:NAME or scenes."
        raise UserError(f"There is no folder {data!r}. {advice}")
    if not storage.is_dir(given):
        if given.suffix.lower() == ".parquet":
            dataset = parquet.read(given.parent, [given.name], layout)
            if dataset:
                return dataset
        raise UserError(
            f"{data} is a file. Give the data set's folder. {ignored_files.advice(given)}".strip()
        )
    if layout.class_pattern:
        return filenames.read(scan(given), layout)
    if layout.levels == [0]:
        return folders.read_as_one_class(folders.without_unlabelled(scan(given), layout), layout)
    if layout.labels not in ("", NONE):
        return label_files.read_named(scan(given), layout)
    tree = None
    for root in folders.nested_roots(given):
        if layout.labels == NONE:
            continue
        for read_format in READERS:
            if dataset := read_format(root):
                return dataset
        tree = tree or scan(given)
        for read_tree in _TREE_READERS:
            if dataset := read_tree(tree.below(root), layout):
                return dataset
    return _read_any(tree or scan(given), root, layout)


def _read_any(tree: Tree, root: epath.Path, layout: Layout) -> Dataset:
    """Reads the class folders under `root` if there are any, and otherwise any table that holds labels."""
    if layout.labels != NONE:
        if not tree.without(unlabelled.folders(tree, layout)).names_classes() and (
            dataset := parquet.read_among(tree, layout)
        ):
            return dataset
        if any(tree.values()) and (dataset := label_files.read_any(tree, layout)):
            return dataset
    unread = "".join(f"\n{note}" for note in ignored_files.notes(tree))
    if not any(tree.values()):
        raise UserError(
            f"Found no images in {tree.root}. Expected a folder of images for each class.{unread}"
        )
    labelled = folders.without_unlabelled(tree, layout)
    if not labelled.names_classes() and not layout.class_level:
        _ask_for_classes(labelled, layout, unread, may_have_labels=ignored_files.may_hold_labels(tree))
    if layout.image_column or layout.label_column not in ("", NONE):
        logger.warning("Ignoring the columns that were named, since no table in %s is read.", tree.root)
    dataset = folders.read(labelled.below(root), layout)
    ignored_files.warn(tree)
    return dataset


def _ask_for_classes(tree: Tree, layout: Layout, unread: str, may_have_labels: bool) -> None:
    """Asks where the labels are, for images whose folders do not name classes.

    Images in a single folder are accepted as one class only if nothing suggests another labelling.
    """
    patterns = "".join(f"\n{advice}" for advice in filenames.suggestions(tree))
    first, *others = (parts for parts, files in tree.items() if files)
    one_class = not others and not are_containers(first[-1:])
    if patterns or may_have_labels or not one_class:
        possible = (one_class or others) and not any(map(split_named, first))
        as_they_are = " If the folders are the classes, give --class-level 1." if possible else ""
        if layout.top_folders and nesting.enclosing_names(tree):
            name = nesting.one_class_name(tree, layout)
            as_they_are += f" If they are all one class, {name}, give --class-level 0."
        layout.raise_if_ambiguous(
            f"{tree.root} has images but no class folders.{unread}{patterns}\nGive each class a folder, or "
            f"name a table of file names and labels with --labels FILE.{as_they_are}"
        )

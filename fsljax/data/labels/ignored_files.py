"""Reports which files beside the images were not used, and why."""

import logging
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Collection

from etils import epath

from fsljax.core.text import abbreviate
from fsljax.data.boxes import BOXES_FILE
from fsljax.data.labels import excel
from fsljax.data.layout import Layout
from fsljax.data.naming import split_in, split_named
from fsljax.data.tree import NOTES, Tree

logger = logging.getLogger(__name__)

_PLAIN_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".txt", ".parquet")
TABLES = (*_PLAIN_TABLES, *excel.SUFFIXES, ".xml")
_AS_CSV = "as a CSV file of file names and labels, such as train.csv, or give one with --labels."
_SHEET = f"Of spreadsheets, only .xlsx files are read. Save the sheet {_AS_CSV}"
OTHER_ANNOTATIONS = f"Annotations in this form are not read. Write them {_AS_CSV}"
_TABLE = "To take the labels from a table, name it with --labels."
_ARCHIVE = "Archives are not read. Unpack each into a folder of its own name."
_ARRAYS = "Arrays are read from train.npz, val.npz and test.npz, with the entries images and labels."
_ADVICE = {
    **dict.fromkeys(TABLES, _TABLE),
    **dict.fromkeys((".xls", ".ods", ".numbers"), _SHEET),
    **dict.fromkeys((".xml", ".mat", ".yaml", ".yml", ".lst", ".db", ".sqlite"), OTHER_ANNOTATIONS),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar"), _ARCHIVE),
    **dict.fromkeys((".npz", ".npy", ".pkl", ".pickle", ".h5", ".hdf5", ".pt", ".pth"), _ARRAYS),
    **dict.fromkeys((".arrow", ".tfrecord", ".tfrecords", ".mdb"), "Save the images in class folders."),
}


def warn(tree: Tree, used: Collection[str] = ()) -> None:
    """Logs each of the `notes` as a warning."""
    for note in notes(tree, used):
        logger.warning("%s", note)


def notes(tree: Tree, used: Collection[str] = ()) -> list[str]:
    """Returns a message for each group of files that went unused for the same reason.

    The files in `used` are not reported.
    """
    by_reason: dict[str, list[str]] = defaultdict(list)
    sidecar_files = sidecars(tree)
    unknown = []
    sheets = [name for name in (*used, *tree.rejected) if excel.file_and_sheet(name)[1]]
    workbooks = {excel.file_and_sheet(name)[0] for name in sheets}
    for file in (*tree.others, *dict.fromkeys(sheets)):
        if file in used or file in workbooks or _holds_boxes(file):
            continue
        if why := tree.rejected.get(file) or (OTHER_ANNOTATIONS if file in sidecar_files else _advice(file)):
            by_reason[why].append(file)
        elif "/" in file and not file.lower().endswith(NOTES):
            unknown.append(file)

    def listed(files: list[str]) -> str:
        return abbreviate([*(file + _entries(tree.root / file) for file in files[:3]), *files[3:]], 3)

    found = [f"Not using {listed(files)} in {tree.root}. {why}" for why, files in by_reason.items()]
    if unknown:
        found.append(f"Ignoring files in {tree.root} that have no image suffix: {abbreviate(unknown)}.")
    return found


def advice(file: epath.Path) -> str:
    """Returns advice on how to make a file of this type usable, or an empty string for an unknown type."""
    return _TABLE if file.name == "annotations.xml" else _ADVICE.get(file.suffix.lower(), "")


def about_archives(tree: Tree) -> str:
    """Returns text to append to a message about missing images, if archives might hold those images."""
    archives = [file for file in tree.others if _advice(file) == _ARCHIVE]
    return f" Are they in {abbreviate(archives)}? {_ARCHIVE}" if archives else ""


def may_hold_labels(tree: Tree) -> bool:
    """Returns whether the tree has a table, a spreadsheet or annotations that might label the images."""
    return bool(sidecars(tree)) or any(
        _advice(f) in (_SHEET, OTHER_ANNOTATIONS, _TABLE) for f in _others(tree)
    )


def tables(tree: Tree, layout: Layout) -> list[str]:
    """Returns the files that may be lists of images, with those nearest the root first."""
    sidecar_files = sidecars(tree)
    suffixes = _PLAIN_TABLES if layout.original_rules else TABLES
    found = [file for file in _others(tree) if file.lower().endswith(suffixes) and file not in sidecar_files]
    # An XML file with another name than CVAT gives it is seldom a list, and there may be thousands.
    found = [
        file
        for file in found
        if not file.lower().endswith(".xml") or "/" not in file or sounds_like_labels(file)
    ]
    return sorted(found, key=lambda file: file.count("/"))


def sidecars(tree: Tree) -> set[str]:
    """Returns the annotation files that are each named after one image, as in Pascal VOC and YOLO."""
    files = [file for file in tree.others if file.lower().endswith((".xml", ".json", ".txt", ".cls"))]
    names = {name for each in tree.values() for file in each for name in (file, _stem(file))} if files else ()
    return {file for file in files if _stem(file) in names and not split_named(_stem(file))}


def sounds_like_labels(file: str) -> bool:
    """Returns whether a file's name suggests labels or a split."""
    name = _stem(file)
    return bool(re.search("label|annot|class|truth|meta", name.lower()) or split_in(name))


def _holds_boxes(file: str) -> bool:
    """Returns whether a file is a set's boxes, which may lie in the folder that an archive unpacked to."""
    return file.rpartition("/")[2] == BOXES_FILE


def _others(tree: Tree) -> list[str]:
    """Returns the files that are not images, except boxes, prose, sample submissions and Excel's locks."""
    prose = re.compile("readme|licen[cs]e|sample.?submission|~[$]", re.IGNORECASE)
    return [file for file in tree.others if not _holds_boxes(file) and not prose.match(_stem(file))]


def _advice(file: str) -> str:
    suffix = os.path.splitext(file)[1].lower()
    return "" if suffix == ".txt" and not sounds_like_labels(file) else _ADVICE.get(suffix, "")


def _stem(file: str) -> str:
    return os.path.splitext(os.path.basename(file))[0]


def _entries(path: epath.Path) -> str:
    """Describes the entries of an npz file for a message. Any other file gets an empty string."""
    if path.suffix.lower() != ".npz":
        return ""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as stored:
            return f" (entries: {abbreviate([name.removesuffix('.npy') for name in stored.namelist()], 10)})"
    except (OSError, zipfile.BadZipFile):
        return " (damaged)"

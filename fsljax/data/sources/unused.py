"""Says which of the files that lie with the images were not used, and why."""

import logging
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Collection, Mapping

from etils import epath

from fsljax.data.boxes import BOXES_FILE
from fsljax.data.sources.folders import NOTES, Tree
from fsljax.data.sources.naming import some, split_in, split_named

logger = logging.getLogger(__name__)

TABLES = (".csv", ".tsv", ".json", ".jsonl", ".txt", ".parquet")
_AS_CSV = "as a CSV file of file names and labels, such as train.csv, or give one with --labels."
_SHEET = f"Spreadsheets are not read. Save the sheet {_AS_CSV}"
_ANNOTATIONS = f"Annotations in this form are not read. Write them {_AS_CSV}"
_TABLE = "To take the labels from a table, name it with --labels."
_ARCHIVE = "Archives are not read. Unpack each into a folder of its own name."
_ARRAYS = "Arrays are read from train.npz, val.npz and test.npz, with the entries images and labels."
_ADVICE = {
    **dict.fromkeys(TABLES, _TABLE),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), _SHEET),
    **dict.fromkeys((".xml", ".mat", ".yaml", ".yml", ".lst", ".db", ".sqlite"), _ANNOTATIONS),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar"), _ARCHIVE),
    **dict.fromkeys((".npz", ".npy", ".pkl", ".pickle", ".h5", ".hdf5", ".pt", ".pth"), _ARRAYS),
    **dict.fromkeys((".arrow", ".tfrecord", ".tfrecords", ".mdb"), "Save the images in class folders."),
}


def warn(tree: Tree, reasons: Mapping[str, str] | None = None, used: Collection[str] = ()) -> None:
    for note in notes(tree, reasons or {}, used):
        logger.warning("%s", note)


def notes(tree: Tree, reasons: Mapping[str, str], used: Collection[str] = ()) -> list[str]:
    """A sentence for each kind of file. `reasons` are those of the files that were opened and turned down."""
    kinds, beside, strange = defaultdict(list), sidecars(tree), []
    for file in tree.others:
        if file in used or file == BOXES_FILE:
            continue
        if why := reasons.get(file) or (_ANNOTATIONS if file in beside else _advice(file)):
            kinds[why].append(file)
        elif "/" in file and not file.lower().endswith(NOTES):
            strange.append(file)
    found = [
        f"Not using {some([*(file + _entries(tree.root / file) for file in files[:3]), *files[3:]], 3)} "
        f"in {tree.root}. {why}"
        for why, files in kinds.items()
    ]
    return found + [f"Ignoring files in {tree.root} that have no image suffix: {some(strange)}."] * bool(
        strange
    )


def advice(file: epath.Path) -> str:
    return _ADVICE.get(file.suffix.lower(), "")


def about_archives(tree: Tree) -> str:
    """To follow a message that images are missing."""
    archives = [file for file in tree.others if _advice(file) == _ARCHIVE]
    return f" Are they in {some(archives)}? {_ARCHIVE}" if archives else ""


def may_hold_labels(tree: Tree) -> bool:
    return bool(sidecars(tree)) or any(_advice(f) in (_SHEET, _ANNOTATIONS, _TABLE) for f in _others(tree))


def tables(tree: Tree) -> list[str]:
    """The files that may be lists of images, nearest the root first."""
    beside = sidecars(tree)
    found = [file for file in _others(tree) if file.lower().endswith(TABLES) and file not in beside]
    return sorted(found, key=lambda file: file.count("/"))


def sidecars(tree: Tree) -> set[str]:
    """Files that describe the one image that they are named after, as in Pascal VOC and YOLO."""
    files = [file for file in tree.others if file.lower().endswith((".xml", ".json", ".txt", ".cls"))]
    names = {name for each in tree.values() for file in each for name in (file, _stem(file))} if files else ()
    return {file for file in files if _stem(file) in names and not split_named(_stem(file))}


def sounds_like_labels(file: str) -> bool:
    name = _stem(file)
    return bool(re.search("label|annot|class|truth|meta", name.lower()) or split_in(name))


def _others(tree: Tree) -> list[str]:
    prose = re.compile("readme|licen[cs]e|sample.?submission", re.IGNORECASE)
    return [file for file in tree.others if file != BOXES_FILE and not prose.match(_stem(file))]


def _advice(file: str) -> str:
    suffix = os.path.splitext(file)[1].lower()
    return "" if suffix == ".txt" and not sounds_like_labels(file) else _ADVICE.get(suffix, "")


def _stem(file: str) -> str:
    return os.path.splitext(os.path.basename(file))[0]


def _entries(path: epath.Path) -> str:
    if path.suffix.lower() != ".npz":
        return ""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as stored:
            return f" (entries: {some([name.removesuffix('.npy') for name in stored.namelist()], 10)})"
    except (OSError, zipfile.BadZipFile):
        return " (damaged)"

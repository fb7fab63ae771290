"""Reads CVAT's exports: the XML of "CVAT for images", and the lists of its ImageNet format.

With images, the ImageNet format is class folders, and needs no reader of its own.
"""

import re
from collections import defaultdict
from xml.etree import ElementTree

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.data.labels.cell_table import cell_text, read_text
from fsljax.data.labels.errors import NoLabels
from fsljax.data.labels.export import Annotation, Export
from fsljax.data.labels.finder import Finder, is_image
from fsljax.data.labels.ignored_files import OTHER_ANNOTATIONS
from fsljax.data.layout import Layout
from fsljax.data.naming import split_in

_TOOL = "CVAT"
_CLASS_NAMES = "synsets.txt"


def read_xml(path: epath.Path, finder: Finder) -> Export:
    """Reads `annotations.xml`. Its fields are "label" for the tags, their attributes, and "shapes"."""
    try:
        root = ElementTree.fromstring(storage.read_bytes(path))
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UserError(f"{path} is not valid XML ({error}). Export it again.") from error
    images = [image for image in root.findall("image") if image.get("name")]
    if root.tag != "annotations" or not images:
        raise NoLabels(f'{path} is not in the format "CVAT for images". {OTHER_ANNOTATIONS}')
    # The export of a project has a folder of images for each subset.
    splits = {subset: split_in(subset) for subset in {image.get("subset", "") for image in images}}
    has_splits = len(splits) > 1 and all(splits.values())
    annotations = []
    for number, image in enumerate(images, start=1):
        labels: dict[str, list[str]] = defaultdict(list)
        for element in image:
            if label := cell_text(element.get("label")):
                labels["label" if element.tag == "tag" else "shapes"].append(label)
        for attribute in image.findall("tag/attribute"):
            if value := cell_text(attribute.text):
                labels[attribute.get("name", "")].append(value)
        subset, name = image.get("subset", ""), cell_text(image.get("name"))
        in_subset = f"{subset}/{name}" if finder.has_class(subset) else name
        file = f"images/{in_subset}" if finder.has_image(f"images/{in_subset}") else in_subset
        split = splits[subset] if has_splits else None
        annotations.append(Annotation(file, f"{path}, image {number}", labels, split))
    return Export(str(path), _TOOL, annotations, frozenset({"shapes"}))


def read_list(path: epath.Path, finder: Finder, layout: Layout) -> Export | None:
    """Reads a list of images with their class numbers, which count the lines of `synsets.txt` from 0.

    Returns None if there is no such file beside the list, or if the list has another form.
    """
    beside = [name for name in storage.entries(path.parent)[1] if name.lower() == _CLASS_NAMES]
    if not beside or path.name in beside:
        return None
    names_file = path.with_name(beside[0])
    classes = [line.strip() for line in read_text(names_file).strip().splitlines()]
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        words = re.findall(r"\s*\S+", line)
        numbers: list[int] = []
        while len(words) > 1 and words[-1].strip().isdecimal():
            numbers.append(int(words.pop()))
        if not (image := "".join(words).replace('"', "").strip()):
            continue
        if not (is_image(image) or finder.has_image(image)):
            return None
        rows.append((image, f"{path}, line {number}", numbers))
    if not any(numbers for _, _, numbers in rows):
        return None
    for _, where, numbers in rows:
        if max(numbers, default=-1) >= len(classes):
            layout.raise_if_ambiguous(
                f"{where}: {names_file.name} has no name for class {max(numbers)}, since it lists "
                f"{len(classes):,}, counted from 0. Export it again, or keep the numbers with "
                "--label-column 2."
            )
            return None
    annotations = [
        Annotation(image, where, {"label": [classes[n] for n in numbers]}) for image, where, numbers in rows
    ]
    return Export(str(path), _TOOL, annotations, also_read=(names_file,))

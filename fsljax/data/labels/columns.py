"""Works out which columns of a table hold the image, its class and its split."""

import functools
import shlex
from collections.abc import Sequence

from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate
from fsljax.data.labels.cell_table import CellTable, is_number, title_key
from fsljax.data.labels.errors import EmptyLabelColumn
from fsljax.data.labels.finder import Finder, is_image
from fsljax.data.labels.label_checks import ONE_LABEL, multi_labels
from fsljax.data.layout import NONE, Layout
from fsljax.data.naming import are_containers, grouping, split_in, words_in

# The usual column titles, normalised by `title_key`, with the likeliest first.
IMAGE = ("filename", "imagename", "path", "filepath", "imagepath", "file", "image", "imageid", "img", "id")
CLASS = ("classname", "label", "class", "wnid", "category", "synset", "species", "classes", "labels")
LIKE_CLASS = ("labelname", "target", "breed", "diagnosis", "dx", "classid", "labelid", "categoryid")
_FLAG_WORDS = {"true": 1, "yes": 1, "x": 1, "false": 0, "no": 0, "": 0}  # Words in one-hot columns.
_SAMPLE = 200  # This many rows are examined to find the column of images.


def image_place(table: CellTable, finder: Finder, layout: Layout) -> int | None:
    """Returns the index of the column of images, or None if no cell names an image.

    Unless the user chose one, it is among the columns that name the most images, and a usual title is
    preferred.
    """
    if layout.image_column:
        return table.place(layout.image_column)
    samples = [set(table.column(place)[:_SAMPLE]) for place in range(len(table.titles))]
    scores = [sum(2 * finder.has_image(cell) + is_image(cell) for cell in sample) for sample in samples]
    if not any(scores):
        return None
    best = [place for place, score in enumerate(scores) if score >= 0.7 * max(scores)]
    if titled := [place for place in table.titled(IMAGE) if place in best]:
        return titled[0]
    best = [place for place in best if title_key(table.titles[place]) not in ("", "unnamed0")] or best
    if len(best) > 1 and any(table.titles):
        choices = " or ".join(f"--image-column {shlex.quote(table.name(place))}" for place in best)
        raise UserError(f"Several columns of {table.path} name images. Say which to use: {choices}.")
    return max(best, key=scores.__getitem__)


def split_place(table: CellTable, image: int, layout: Layout) -> int | None:
    """Returns the index of the column of splits, or None if there is none.

    Such a column is recognised by the title `split`, or by cells that all name train, val or test.
    """
    if layout.split_column:
        return None if layout.split_column == NONE else table.place(layout.split_column)
    titled = [place for place in table.titled(["split"]) if any(table.column(place))]
    if titled and not layout.assume_defaults:
        return titled[0]
    others = [place for place in range(len(table.titles)) if place not in (image, *table.titled(CLASS))]
    for place in titled or (others if len(table.titles) > 2 else ()):
        values = {cell.casefold() for cell in table.column(place)} - {""}
        if values and len(values) == len(set(map(split_in, values)) - {None}):
            return place
    return None


def splits(table: CellTable, place: int) -> list[str]:
    """Returns each row's split as "train", "val" or "test", read from the column at `place`."""
    cells = [cell.casefold() for cell in table.column(place)]
    meant: dict[str, str] = {}
    for index, cell in enumerate(cells):
        if cell not in meant:
            split = split_in(cell)
            other = next((name for name in meant if meant[name] == split), None)
            if other or not split:
                fault = f"cannot tell which split {cell!r} is" if cell else "the split is missing"
                fault = f"{other!r} and {cell!r} would both be the {split} split" if other else fault
                raise UserError(
                    f"{table.where(index)}: {fault}. Write train, val or test, or ignore the column with "
                    "--split-column none."
                )
            meant[cell] = split
    return [meant[cell] for cell in cells]


def titled_as_classes(table: CellTable, layout: Layout) -> list[int]:
    """Returns the indices of the columns whose titles suggest classes, with the likeliest first.

    If no title is a usual one, these are the titles that end in "label", such as `Finding Labels`.
    """
    usual = table.titled(CLASS + LIKE_CLASS)
    if usual or layout.original_rules:
        return usual
    return [p for p, title in enumerate(table.titles) if words_in(title)[-1:] in (["label"], ["labels"])]


def classes(
    table: CellTable, taken: Sequence[int | None], folders: list[str], layout: Layout, notes: list[str]
) -> list[str] | None:
    """Returns each row's class, or None if the classes must come from the folders in the listed paths.

    `taken` holds the indices of the columns that are already used, with the column of images first if there
    is one. `folders` has each row's folder name. Warnings are appended to `notes`.
    """
    if layout.label_column:
        if layout.label_column == NONE:
            return None
        names = (
            [layout.label_column] if layout.label_column in table.titles else layout.label_column.split(",")
        )
        places = [table.place(name.strip()) for name in names]
        return (
            table.column(places[0]) if len(places) == 1 else _one_hot(table, places, layout.skip_multi_label)
        )

    others = [p for p in range(len(table.titles)) if p not in taken and any(table.column(p))]
    if not any(table.titles):  # The label is likelier after the image than before it.
        others.sort(key=lambda place: place < (taken[0] or 0))
    titled = [place for place in titled_as_classes(table, layout) if place not in taken]
    known = [place for place in titled if place in others]
    choices = _choices(table, others, known, layout.skip_multi_label)
    folders_name_classes = all(folders) and not are_containers(set(folders))
    if titled and titled[0] not in others and table.rows and not layout.original_rules:
        empty = f"{table.path} has no labels, since its column {table.name(titled[0])} is empty."
        if known or not folders_name_classes:
            alternatives = f", or take the classes from another column:{_offers(choices)}" if choices else "."
            raise EmptyLabelColumn(f"{empty} Fill it in{alternatives}")
        notes.append(empty)
    if not choices:
        return None
    name, labels = next(iter(choices.items()))
    if folders_name_classes and any(table.titles) and not set(table.titled(CLASS)) & set(others):
        if grouping(folders) in map(grouping, choices.values()):
            return None
        if not known and len(set(folders)) > 1:
            layout.raise_if_ambiguous(_question(table, {**choices, NONE: folders}))
            return None
    rivals = {name: each for name, each in choices.items() if not known or name in map(table.name, known)}
    if len(rivals) > 1 and any(table.titles):
        layout.raise_if_ambiguous(_question(table, rivals))
    if len(choices) > 1 or (len(others) > 1 and not known and "," not in name):
        rest = abbreviate([table.name(place) for place in others if table.name(place) != name])
        notes.append(
            f"Taking the classes of {table.path} from column {name}, not {rest}. See --label-column."
        )
    return labels


def _choices(
    table: CellTable, others: list[int], known: list[int], allow_several: bool
) -> dict[str, list[str]]:
    """Returns the distinct labellings that the columns could give, by column name, with the likeliest first.

    `others` are the candidate columns, and `known` are those among them that have a usual title for classes.
    """
    columns = {place: table.column(place) for place in others}
    choices: dict[str, list[str]] = {}
    binary = [place for place in others if set(map(_flag_value, set(columns[place]))) <= {0, 1}]
    if not known and len(binary) > 1:
        try:
            choices[",".join(map(table.name, binary))] = _one_hot(table, binary, allow_several)
            others = [place for place in others if place not in binary]
        except UserError:
            if binary == others and any(table.titles):
                raise
    repeating = [place for place in others if 1 < len(set(columns[place])) < len(table.rows)]
    if any(table.titles):  # Columns of names are preferred to columns of numbers.
        repeating.sort(key=lambda place: is_number(columns[place][0]))
        lone = len(others) == 1 and not (choices or _identifies_rows(columns[others[0]]))
    else:
        lone = not choices
    seen = set(map(grouping, choices.values()))
    fallback = others[:1] if lone else []
    for place in [*known, *fallback, *repeating]:
        if (groups := grouping(columns[place])) not in seen:
            seen.add(groups)
            choices[table.name(place)] = columns[place]
    return choices


def _identifies_rows(cells: list[str]) -> bool:
    """Returns whether a column looks like row numbers or captions, because all its cells differ.

    Up to ten different words do not count, since they may be classes with one image each.
    """
    return len(set(cells)) == len(cells) and (len(cells) > 10 or all(map(is_number, cells)))


@functools.lru_cache
def _flag_value(cell: str) -> float | None:
    """Returns the number that a cell of a one-hot column stands for, or None for any other text."""
    return float(cell.replace(",", ".")) if is_number(cell) else _FLAG_WORDS.get(cell.casefold())


def _one_hot(table: CellTable, places: list[int], allow_several: bool) -> list[str]:
    """Returns each row's class, which is the name of the only column in `places` that holds a 1.

    With `allow_several`, the names of several such columns are joined by semicolons.
    """
    labels, names = [], [table.name(place) for place in places]
    for index, cells in enumerate(zip(*map(table.column, places), strict=True)):
        marked = [name for name, cell in zip(names, cells, strict=True) if _flag_value(cell) != 0]
        if (len(marked) > 1 and not allow_several) or 1 not in map(_flag_value, cells):
            found = f"several labels ({abbreviate(marked)})" if len(marked) > 1 else "no label"
            raise UserError(
                f"{table.where(index)}: the image seems to have {found}. Each must have a 1 in one of the "
                f"columns {abbreviate(names)}, and 0 in the others. "
                "--label-column A,B,C takes only some columns." + (f" {ONE_LABEL}" if len(marked) > 1 else "")
            )
        labels.append(";".join(marked))
    return labels


def _question(table: CellTable, choices: dict[str, list[str]]) -> str:
    about = table.about_columns()
    return f"Cannot tell which column of {table.path} holds the classes. {about}{_offers(choices)}"


def _offers(choices: dict[str, list[str]]) -> str:
    """Returns a line for each choice of column, with its flags and the classes that they give."""
    lines = []
    for name, labels in list(choices.items())[:20]:
        lists = set(multi_labels(set(labels)))
        flags = f"--label-column {shlex.quote(name)}" + (" --skip-multi-label" if lists else "")
        classes = sorted(set(labels) - lists)
        lines.append(f"\n  {flags} gives {len(classes):,}: {abbreviate(classes, 3)}")
    return "".join(lines)

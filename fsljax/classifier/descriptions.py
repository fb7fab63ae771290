"""Reads the user's descriptions of classes, and turns a class's name into a text for the model."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.core.text import path_key
from fsljax.data.labels import delimited
from fsljax.data.labels.columns import CLASS

Descriptions: TypeAlias = Mapping[str, str] | epath.PathLike

_CLASS_TITLES = (*CLASS, "name", "folder")
_DESCRIPTION_TITLES = ("description", "descriptions", "prompt", "text")


def prompt(name: str, description: str = "") -> str:
    """Returns the text that stands for a class: its description, or else its name as words."""
    # A leading number such as that of "004.Blue_Jay" or "01_cat" only sorts the folders, unlike "10_euro".
    words = re.sub(r"^(\d+\.|0\d+[_\- ])[_\- ]*(?=[^\W\d_])", "", name)
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", words)
    # SigLIP was trained without punctuation. To delete these separators would run the words together.
    words = " ".join(re.sub(r"[_\-/<>]", " ", description or words).split())
    is_caption = re.search(r"(?i)\b(photo|photograph|image|picture) of\b", words)
    return words if is_caption else f"a photo of {words}"


def class_key(name: str) -> str:
    """Returns a key that is equal for two ways of typing a class's name, such as Blue_Jay and blue-jay."""
    key = " ".join(re.sub(r"_|(?<=\w)-(?=\w)", " ", path_key(name).casefold()).split())
    return str(int(key)) if key.isdecimal() else key  # A spreadsheet turns 007 into 7.


def spelt_like(names: Iterable[str], known: Iterable[str]) -> list[str]:
    """Returns each name as it is spelt among the `known` classes, or unchanged if it is none of them."""
    exact = {name: name for name in known}
    alike = {class_key(name): name for name in exact}
    return [exact.get(name) or alike.get(class_key(name), name) for name in names]


def read_descriptions(source: Descriptions) -> dict[str, str]:
    """Returns each class's description, from a mapping or a table with `class` and `description`."""
    if isinstance(source, Mapping):
        # A missing description is None, or NaN if it comes from pandas.
        return {str(name): text if isinstance(text, str) else "" for name, text in source.items()}
    if not os.fspath(source) or not storage.exists(path := storage.locate(source)):
        raise UserError(f"There is no file {source}. --descriptions needs a CSV file.")
    table = delimited.read_titled(path, _DESCRIPTION_TITLES)
    classes, descriptions = table.titled(_CLASS_TITLES), table.titled(_DESCRIPTION_TITLES)
    if not (classes and descriptions and table.rows):
        raise UserError(f"{source} needs the header `class,description`, and below it a row for each class.")
    found: dict[str, str] = {}
    columns = zip(table.column(classes[0]), table.column(descriptions[0]), strict=True)
    for index, (name, description) in enumerate(columns):
        if name.startswith("```"):  # The end of a code block, as a chatbot writes a table.
            break
        if any(table.rows[index][1][len(table.titles) :]):
            raise UserError(f"{table.where(index)} has more cells than the header. Quote its description.")
        if not name:
            raise UserError(f"{table.where(index)} has no class. Fill it in, or delete the row.")
        if found.setdefault(name, description) != description:
            raise UserError(f"{table.where(index)} describes {name} a second time. Keep one description.")
    return found

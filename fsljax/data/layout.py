"""The options with which a user says where a data set keeps its labels."""

import dataclasses
import re
from typing import Any

from fsljax.core.errors import UserError

NONE = "none"  # As the value of `labels`, `label_column` or `split_column`, it means "do not use one".
# Each is a flag of every command that takes data, and a field of `DataConfig`.
SETTINGS = (
    *("labels", "image_column", "label_column", "split_column"),
    *("class_pattern", "class_level", "pool_splits", "skip_multi_label", "keep_unlabelled"),
)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Says how to read a data set's classes and splits.

    A field that is left empty is inferred from the files. If they are ambiguous, an error asks for the field.
    """

    labels: str = ""  # The file that holds the labels, or several files separated by commas.
    image_column: str = ""  # A column is given by its title, or by its position, counted from 1.
    label_column: str = ""  # Several columns, separated by commas, are read as one-hot labels.
    split_column: str = ""
    class_pattern: str = ""  # A regular expression, whose first group is the class in a file's name.
    # The folder levels that name the class, below any split folder: "1", "2" or "1,2". With "0", all the
    # images are one class, which is named after the folder around them.
    class_level: str = ""
    pool_splits: bool = False  # Merges all splits into one unsplit set.
    top_folders: bool = False  # The outermost of nested folders is the class, unless `class_level` is given.
    # Ambiguities raise no error. A resumed run sets this, because its stored fingerprint will show whether
    # the files were read as before.
    assume_defaults: bool = False
    skip_multi_label: bool = False  # Leaves out images that have several labels, instead of stopping.
    keep_unlabelled: bool = False  # Takes a folder such as `no_label` for a class, instead of leaving it out.
    # The classes of the classifier that the images are added to, or None if they make a new one.
    known_classes: tuple[str, ...] | None = None
    # Reads the files as a run did whose `data.json` names no version of the rules, so that it can resume.
    # Exports of labelling tools are then plain tables, and a folder such as `no_label` is a class.
    original_rules: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(0|[1-9]([,/][1-9])*)?", str(self.class_level)):
            raise UserError(f"--class-level must be like 1, 2 or 1,2, not {self.class_level!r}.")
        try:
            groups = re.compile(self.class_pattern).groups
        except re.error as error:
            raise UserError(f"--class-pattern is not a regular expression: {error}.") from error
        if self.class_pattern and not groups:
            raise UserError(r"--class-pattern needs parentheses around the class, as in '(.+)_\d+$'.")
        if self.class_pattern and (self.class_level or self.labels not in ("", NONE)):
            raise UserError("Give --class-pattern without --labels and --class-level.")
        if self.levels == [0] and self.labels not in ("", NONE):
            raise UserError("Give --class-level 0 without --labels.")

    @classmethod
    def of(cls, holder: Any) -> "Layout":
        """Builds a layout from parsed command-line flags or from a `DataConfig`."""
        return cls(**{name: getattr(holder, name) for name in SETTINGS})

    def settings(self) -> dict[str, Any]:
        """Returns the settings that are not empty, as keyword arguments for `DataConfig`."""
        return {name: value for name in SETTINGS if (value := getattr(self, name))}

    def raise_if_ambiguous(self, question: str) -> None:
        """Raises `question` as a `UserError`, to report that the files can be read in several ways.

        If `assume_defaults` is true, nothing is raised, and the caller takes the simplest reading.
        """
        if not self.assume_defaults:
            raise UserError(question)

    @property
    def levels(self) -> list[int]:
        """The numbers in `class_level`."""
        return [int(level) for level in re.findall(r"\d", str(self.class_level))]

"""What a user can say about where a data set keeps its classes."""

import dataclasses
import re
from typing import Any

from fsljax.core.errors import UserError

NONE = "none"  # For `labels` or a column: do without one.
# Each is a flag of every command that takes data, and a field of `DataConfig`.
SETTINGS = (
    *("labels", "image_column", "label_column", "split_column"),
    *("class_pattern", "class_level", "pool_splits"),
)


@dataclasses.dataclass(frozen=True)
class Layout:
    """What is left empty is worked out from the files, or asked for if they do not settle it."""

    labels: str = ""  # The file that holds them, or several with commas between.
    image_column: str = ""  # A column is given by its title, or by its place from 1.
    label_column: str = ""  # Several, with commas between, are one-hot.
    split_column: str = ""
    class_pattern: str = ""  # A regular expression, whose first group is the class in a file's name.
    class_level: str = ""  # The folders that name the class, counted below any split's: "1", "2" or "1,2".
    pool_splits: bool = False
    top_folders: bool = False  # Nested folders belong to the top one, unless `class_level` says otherwise.
    settled: bool = False  # Asks nothing, since a stored fingerprint will tell whether the reading is right.

    def __post_init__(self) -> None:
        if not re.fullmatch(r"([1-9]([,/][1-9])*)?", str(self.class_level)):
            raise UserError(f"--class-level must be like 1, 2 or 1,2, not {self.class_level!r}.")
        try:
            groups = re.compile(self.class_pattern).groups
        except re.error as error:
            raise UserError(f"--class-pattern is not a regular expression: {error}.") from error
        if self.class_pattern and not groups:
            raise UserError(r"--class-pattern needs parentheses around the class, as in '(.+)_\d+$'.")
        if self.class_pattern and (self.class_level or self.labels not in ("", NONE)):
            raise UserError("Give --class-pattern without --labels and --class-level.")

    @classmethod
    def of(cls, holder: Any) -> "Layout":
        """From parsed flags, or from a `DataConfig`."""
        return cls(**{name: getattr(holder, name) for name in SETTINGS})

    def settings(self) -> dict[str, Any]:
        """Those that were given, as keywords of `DataConfig`."""
        return {name: value for name in SETTINGS if (value := getattr(self, name))}

    def ask(self, question: str) -> None:
        """Stops where the files can be read in several ways. If settled, the caller takes the plainest."""
        if not self.settled:
            raise UserError(question)

    @property
    def levels(self) -> list[int]:
        return [int(level) for level in re.findall(r"\d", str(self.class_level))]
